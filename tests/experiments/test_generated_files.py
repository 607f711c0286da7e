import runpy

from support import ROOT, command


def test_generated_docs_are_current():
    for path, text in runpy.run_path(str(ROOT / "tools" / "refresh.py"))["generated"]().items():
        assert (ROOT / path).read_text(encoding="utf-8") == text, f"If {path} should change, run tools/refresh.py."


def test_golden_configs_are_current():
    outcome = command("golden", ROOT / "tests/experiments/golden", "--module=rebec.experiments")
    assert outcome.status == 0, f"If these should change, run tools/refresh.py:\n{outcome.out}{outcome.err}"
