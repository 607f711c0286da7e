"""The experiment files in a user's checkout of Pax are the ones that run, and no file hides NVIDIA's package."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

import rebec
from rebec.experiments import registry
from rebec.resolving.user_code import importer, lookup, snapshot
from support import ROOT, command

PARAMS = "paxml/tasks/lm/params"
FILES = {
    "paxml/tasks/lm/model_params.py": "raise RuntimeError('The framework has run.')",
    f"{PARAMS}/c4.py": """
from paxml.tasks.lm import model_params
from rebec import experiments
class C4SpmdAdam(experiments.TinyMlp):
    SEED = 7
""",
    f"{PARAMS}/nvidia.py": """
from paxml.tasks.lm.params import c4
from paxml.contrib.gpu.scripts_gpu import tasks, tfds_pile
class Own(c4.C4SpmdAdam):
    pass
""",
    "paxml/contrib/gpu/scripts_gpu/tasks.py": "assert False, 'Name a vocabulary.'",
    "paxml/contrib/gpu/scripts_gpu/tfds_pile.py": "raise RuntimeError('A TFDS builder has run.')",
}


def unload():
    names = [name for name in sys.modules if name.partition(".")[0] == "paxml"]
    registry.forget(names)
    return {name: sys.modules.pop(name) for name in names}


@pytest.fixture(autouse=True)
def _checkout(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    rebec.pax.install()
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    before = unload()
    assert lookup.find("paxml.tasks.lm.params.c4.C4SpmdAdam", Path("elsewhere")).SEED == 1234
    for path, text in FILES.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)
    yield
    unload()
    sys.modules.update(before)


@pytest.mark.parametrize("has_inits", [False, True])
@pytest.mark.parametrize(
    ("folder", "spec"),
    [
        (".", f"{PARAMS}/c4.py:C4SpmdAdam"),
        (".", f"{PARAMS}/nvidia.py:Own"),
        (".", "paxml.tasks.lm.params.c4.C4SpmdAdam"),
        (".", "tasks.lm.params.nvidia.Own"),
        (".", "C4SpmdAdam"),
        ("paxml", "tasks.lm.params.nvidia.Own"),
        (PARAMS, "nvidia.py:Own"),
    ],
)
def test_the_local_file_wins_under_every_name(folder, spec, has_inits):
    for package in Path(PARAMS, "c4.py").parents[:-1] if has_inits else ():
        (package / "__init__.py").write_text("raise RuntimeError('The framework has run.')")
    os.chdir(folder)
    assert lookup.find(spec).SEED == 7


def test_a_path_runs_even_a_file_whose_name_is_an_alias():
    with pytest.raises(rebec.ConfigError, match="The framework has run"):
        lookup.find("paxml/tasks/lm/model_params.py:TransformerLmPmapAdam")


def test_a_run_keeps_the_local_file():
    assert command(f"--exp={PARAMS}/c4.py:C4SpmdAdam", "--job_log_dir=run", "--fdl.NUM_TRAIN_STEPS=1").status == 0
    Path("paxml").rename("moved")
    unload()
    assert command("show", "--job_log_dir=run", "--json").json["config"]["train.random_seed"] == 7


def test_a_class_does_not_train_with_mix_ins_that_replace_the_users(text_file):
    Path("own.py").write_text(
        "from paxml.contrib.gpu.scripts_gpu import configs, tasks\n"
        "class Own(configs.GPT126MBase, tasks.PileUnsupervisedDataset): pass\n"
    )
    outcome = command("--exp=own.py:Own", f"--fdl.TRAIN_DATA={text_file}", "--mesh=1,1,1")
    assert outcome.status == 2 and "its knobs would not reach the run" in outcome.err and not Path("runs").exists()


def test_a_job_carries_the_local_files_and_not_the_framework(monkeypatch):
    outcome = command("show", f"--exp={PARAMS}/nvidia.py:Own")
    assert outcome.status == 0 and "tasks.py cannot be imported" in outcome.err
    own = lookup.find(f"{PARAMS}/nvidia.py:Own")
    name = lookup.name_in_a_job(own)
    for variable, text in snapshot.pack(own).code.items():
        monkeypatch.setenv(variable, text)
    monkeypatch.setattr(snapshot, "folder", functools.cache(snapshot.folder.__wrapped__))
    Path(PARAMS, "c4.py").write_text("")
    unload()
    assert lookup.find(name, snapshot.folder()).SEED == 7
    assert importer.file_in(snapshot.folder(), "paxml.tasks.lm.model_params") is None


def test_jax_gets_nvidias_package_or_none_beside_a_file_of_that_name():
    Path("nvidia.py").write_text("raise SystemExit('The file has run.')")
    Path("site/nvidia/cu13").mkdir(parents=True)
    as_jax = "import rebec; __name__ = 'jax.lib'; import nvidia.cu13"

    def run(*folders):
        paths = os.pathsep.join(map(str, [ROOT, *folders]))
        line = [sys.executable, "-S", "-c", as_jax]
        return subprocess.run(line, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)

    assert "No module named 'nvidia'" in run().stderr
    assert run("site").returncode == 0


def test_exp_finds_the_file_although_a_library_has_its_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia", library := type(sys)("nvidia"))
    Path("nvidia.py").write_text("from paxml.tasks.lm.params.c4 import C4SpmdAdam")
    assert lookup.find("nvidia.C4SpmdAdam").SEED == 7 and sys.modules["nvidia"] is library
