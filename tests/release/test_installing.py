"""The package, installed as users install it."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

import rebec
from support import ROOT, rows, small_flags

pytestmark = pytest.mark.slow

PIP = [sys.executable, "-m", "pip", "-q"]
FOLDERS = ("experiments", "layers", "trainer")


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
def without_links(checkout, tmp_path_factory):
    """A clone as Git makes it on Windows, where each link is a text file. It has a subpackage that no list names."""
    folder = tmp_path_factory.mktemp("without_links")
    subprocess.run(["git", "clone", "-q", "-c", "core.symlinks=false", checkout, folder], check=True)
    assert (folder / "rebec/layers").is_file()
    (folder / "layers/newest").mkdir()
    (folder / "layers/newest/__init__.py").touch()
    return folder


@pytest.fixture(scope="module")
def wheel(without_links, tmp_path_factory):
    """It is built from a zip of the source."""
    folder = tmp_path_factory.mktemp("wheel")
    archive = shutil.make_archive(folder / "source", "zip", without_links.parent, without_links.name)
    subprocess.run([*PIP, "wheel", "--no-deps", archive], cwd=folder, check=True)
    return folder / f"rebec-{rebec.__version__}-py3-none-any.whl"


def files_of_the_package(source):
    """The path that each file of the source must have once it is installed."""
    paths = [file.relative_to(source) for name in ("rebec", *FOLDERS) for file in (source / name).rglob("*")]
    files = {str(path) for path in paths if (source / path).is_file() and path.suffix not in ("", ".pyc")}
    return {file if file.startswith("rebec/") else f"rebec/{file}" for file in files}


def test_a_zip_of_the_source_installs_whole(wheel, without_links):
    installed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert installed == files_of_the_package(without_links)
    assert "rebec/layers/newest/__init__.py" in installed


def test_a_clone_without_links_installs_in_editable_mode(without_links):
    subprocess.run([*PIP, "install", "--no-deps", "--target=site", "--editable", without_links], check=True)
    program = (
        "import importlib.util, site, sys\n"
        "site.addsitedir('site')\n"
        "for name in sys.argv[1:]: print(importlib.util.find_spec(f'rebec.{name}').origin)"
    )
    found = subprocess.check_output([sys.executable, "-I", "-S", "-c", program, "core", *FOLDERS], text=True)
    assert found.splitlines() == [str(without_links / name / "__init__.py") for name in ("rebec/core", *FOLDERS)]


def test_main_runs_in_a_clone_without_links(without_links):
    """Rebec's own edits of a config must not be taken for the user's, which would be checked and refused."""
    program = (
        "import main, rebec.experiments\n"
        "from rebec.resolving.overrides import Overrides\n"
        "from rebec.resolving.resolve import resolve\n"
        "print(rebec.experiments.__file__, resolve(rebec.experiments.TinyLm(), Overrides(mesh='1,1,1')).job.edits)\n"
        "main.main(['list'])"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=without_links, text=True)
    assert printed.startswith(f"{without_links}/experiments/__init__.py []\n") and "TinyLm" in printed


def test_the_docker_image_is_given_all_that_the_build_reads():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = [project["project"]["readme"], *project["project"]["license-files"], "pyproject.toml"]
    needed += project["tool"]["setuptools"]["package-dir"].values()
    assert {f"!{name}" for name in needed} <= set((ROOT / ".dockerignore").read_text().split())


@pytest.mark.skipif(not shutil.which("uv"), reason="It needs uv, which the dev extra brings.")
@pytest.mark.parametrize(("python", "versions"), [("3.11", "lowest-direct"), ("3.12", "highest")])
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
    installed = {str(file.relative_to("site")) for file in Path("site/rebec").rglob("*.*") if file.suffix != ".pyc"}
    assert installed == files_of_the_package(checkout)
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
