import runpy

from support import ROOT


def test_golden_configs_and_generated_docs_are_current():
    for path, text in runpy.run_path(str(ROOT / "tools" / "refresh.py"))["generated"]().items():
        assert (ROOT / path).read_text(encoding="utf-8") == text, f"If {path} should change, run tools/refresh.py."
