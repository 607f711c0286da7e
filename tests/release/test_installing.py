"""The package, installed as users install it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rebec
from support import ROOT, rows, small_flags

pytestmark = pytest.mark.slow

PIP = [sys.executable, "-m", "pip", "-q"]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    files = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    for file in (file for file in files if not file.startswith("tests/")):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / file, folder / file, follow_symlinks=False)
    for step in ("init -q", "add .", "-c user.name=a -c user.email=a@example.com commit -qm a"):
        subprocess.run(["git", *step.split()], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    subprocess.run([*PIP, "wheel", "--no-deps", checkout], cwd=(folder := tmp_path_factory.mktemp("wheel")), check=True)
    return folder / f"rebec-{rebec.__version__}-py3-none-any.whl"


@pytest.mark.skipif(not shutil.which("uv"), reason="It needs uv, which the dev extra brings.")
@pytest.mark.parametrize("python", ["3.11", "3.12"])
@pytest.mark.parametrize("versions", ["lowest-direct", "highest"])
def test_the_wheel_trains_saves_and_resumes_in_an_empty_environment(wheel, text_file, python, versions, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")  # The tests' others suit only their own JAX.
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        monkeypatch.delenv(name, raising=False)
    if subprocess.run(["uv", "venv", "-q", "--no-python-downloads", f"--python={python}", "env"]).returncode:
        pytest.skip(f"There is no Python {python}.")
    install = ["uv", "pip", "install", "-q", "--python=env", f"--resolution={versions}"]
    subprocess.run([*install, "-r", ROOT / "pyproject.toml", wheel], check=True)
    subprocess.run(["env/bin/rebec", *small_flags(text_file, NUM_TRAIN_STEPS=3, EVAL_INTERVAL_STEPS=0)], check=True)
    subprocess.run(["env/bin/rebec", "--job_log_dir=runs/TinyLm", "--fdl.NUM_TRAIN_STEPS=6"], check=True)
    assert "Resuming from step 3" in Path("runs/TinyLm/logs/process_0.log").read_text()
    assert [row["step"] for row in rows("runs/TinyLm")] == [1, 2, 3, 4, 5, 6]
    shutil.rmtree("env")


def test_a_copy_from_git_leaves_a_users_own_experiments_module_alone(checkout):
    subprocess.run([*PIP, "install", "--no-deps", "--target=site", f"git+{checkout.as_uri()}"], check=True)
    assert {path.name for path in Path("site").iterdir() if "dist-info" not in path.name} == {"bin", "rebec"}
    assert {path.name for path in Path("site").glob("*.dist-info/licenses/*")} == {"LICENSE", "NOTICE"}
    Path("experiments.py").write_text(
        "import rebec.experiments\n"
        "assert '/site/' in rebec.experiments.__file__\n"
        "class Mine(rebec.experiments.TinyMlp): pass\n"
    )

    def printed(*arguments):
        env = os.environ | {"PYTHONPATH": str(Path("site").absolute())}
        return subprocess.check_output(["site/bin/rebec", *arguments], env=env, text=True)

    assert "mlp_layers" in printed("show", "--exp=experiments.Mine")
    assert printed("--version") == f"rebec {rebec.__version__}\n"
