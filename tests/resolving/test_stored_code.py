"""Which of the user's code a run or a job keeps, who may execute it, and which edits of it need consent."""

import base64
import io
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml
from stored_runs import edit

import rebec
from rebec.resolving.overrides import Overrides
from rebec.resolving.resolve import resolve
from rebec.resolving.user_code import definitions, kept_code, lookup
from support import SMALL, command, process, small, small_flags

KNOBS = "".join(f"    {name} = {value}\n" for name, value in SMALL.items())
PROJECT = {
    ".gitignore": "keys.py\nscratch/\n",
    "keys.py": "VALUE = 's3cr3t-of-an-ignored-file'\n",
    "shared/far/__init__.py": "",
    "shared/far/scales.py": "SCALE = 1.0\nUNUSED = 1\n",
    "shared/late.py": "def squash(x):\n    return x + 0.0\n",
    "lab/__init__.py": "",
    "lab/spare.py": "",
    "lab/scratch/notes.py": "s3cr3t = 1",
    "lab/.hidden/notes.py": "s3cr3t = 1",
    "lab/parts.py": """
import jax, optax, rebec
from far import scales

class Mine(rebec.layers.BaseActivation):
    def __call__(self, x):
        from late import squash
        value = jax.nn.relu(x)  # A remark.
        return squash(value) * scales.SCALE

def decay():
    return 0.9

def adam(learning_rate):
    return optax.adam(learning_rate, b1=decay())

def make(base):
    class Made(base):
        ACTIVATION_CLS = Mine
        OPTIMIZER = rebec.Config(adam)

        def task(self):
            assert self.HF_TOKEN is not None
            return super().task()
    return Made
""",
    "lab/lm.py": f"""
import os, sys
sys.path.insert(0, os.path.join(os.path.dirname(__file__), "..", "shared"))
import keys, rebec
from . import parts
open("executed", "w").close()

class Base(rebec.experiments.TinyLm):
{KNOBS}    HF_TOKEN = ("s3cr3t-in-"
        "the-file")

Lm = parts.make(Base)
""",
}
KEPT = ["far/__init__.py", "far/scales.py", "lab/__init__.py", "lab/lm.py", "lab/parts.py", "late.py"]
EXP = "--exp=lab/lm.py:Lm"


def forget():
    for name in [name for name in sys.modules if name.split(".")[0] in ("lab", "far", "late", "keys")]:
        del sys.modules[name]


def fresh(*arguments):
    """As in a new process."""
    forget()
    return command(*arguments)


@pytest.fixture
def project(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name, content in PROJECT.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    forget()
    yield
    forget()


def test_a_run_keeps_all_of_its_modules_and_notices_what_an_edit_computes(project, text_file):
    subprocess.run(["git", "init", "-q"], check=True)
    flags = [EXP, "--job_log_dir=run", f"--fdl.TRAIN_DATA={text_file}"]
    assert "keys.py is not copied" in fresh(*flags).err
    source = Path("run/experiment/source")
    assert sorted(str(file.relative_to(source)) for file in source.rglob("*.py")) == KEPT
    assert not any(b"s3cr3t" in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())

    edit(Path("lab/parts.py"), "value", "renamed")
    assert "already finished" in fresh(*flags).err
    edit(Path("shared/late.py"), "0.0", "0.5")
    assert fresh("export", "--job_log_dir=run", "--to=out").status == 0
    tuning = [EXP, flags[2], "--fdl.MAX_SEQ_LEN=8"]
    for use in (["eval", *flags], [*tuning, "--fdl.INIT_FROM=run"], [*tuning, "--fdl.INIT_FROM=out/model.safetensors"]):
        assert (refusal := fresh(*use)).status == 2 and "squash has changed" in refusal.err, refusal.err
    edited = fresh("eval", *flags, "--allow_config_change", "--json").json["loss"]
    shutil.rmtree("lab")
    assert fresh("eval", "--job_log_dir=run", "--json").json["loss"] != edited


@pytest.mark.slow
@pytest.mark.parametrize("is_of_1_0_0", [False, True])
def test_resuming_and_launching_ask_for_consent_once(project, text_file, is_of_1_0_0):
    flags = [EXP, "--job_log_dir=run", f"--fdl.TRAIN_DATA={text_file}"]
    assert fresh(*flags).status == 0
    if is_of_1_0_0:  # Which recorded nothing of the code.
        record = json.loads((file := Path("run/experiment/run.json")).read_text())
        record["starts"][0] |= {"code": None, "account": None}
        file.write_text(json.dumps(record))
    edit(Path("lab/parts.py"), "# A remark.", "# Another.")
    edit(Path("lab/lm.py"), "NUM_TRAIN_STEPS = 6", "NUM_TRAIN_STEPS = 7")
    assert fresh("launch", "--cluster=slurm", "--dry_run", *flags).status == 0
    edit(Path("shared/far/scales.py"), "1.0", "2.0")
    for use in (["launch", "--cluster=slurm", "--dry_run"], ["train"], ["decode"]):
        assert (refusal := fresh(*use, *flags)).status == 2 and "SCALE has changed" in refusal.err, refusal.err
    assert fresh(*flags, "--allow_config_change", "--json").json["step"] == 7
    assert fresh("eval", *flags).status == 0


@pytest.mark.slow
def test_a_sweep_does_not_rank_trials_of_other_code(project, text_file):
    sweep = ["sweep", EXP, f"--fdl.TRAIN_DATA={text_file}", "--vary=SEED=1", "--cpu_devices=8"]
    assert process(*sweep, "--trial=0").status == 0
    edit(Path("lab/parts.py"), "return 0.9", "return 0.5")
    assert "decay has changed" in fresh(*sweep[:-1], "--dry_run").err


@pytest.mark.slow
def test_a_notebooks_layer_that_is_defined_again_needs_consent(text_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", notebook := type(sys)("__main__"))
    cell = "import rebec\nclass Typed(rebec.layers.BaseActivation):\n    def __call__(self, x):\n        return x * {}"
    for factor, step in (("2", 1), ("2  # Twice.", 2)):
        exec(cell.format(factor), vars(notebook))
        assert rebec.train(small(text_file, ACTIVATION_CLS=notebook.Typed), "run", stop_after=step).step == step
    exec(cell.format(3), vars(notebook))
    with pytest.raises(rebec.ConfigError, match="trained with other code"):
        rebec.train(small(text_file, ACTIVATION_CLS=notebook.Typed), "run")


@pytest.mark.parametrize(
    ("file", "old", "new", "changed"),
    [
        ("lab/parts.py", "# A remark.", "# Another.\n\n        'And a docstring.'", []),
        ("lab/parts.py", "optax, rebec", "optax, os, rebec\ndef unrelated(): ...", []),
        ("lab/lm.py", "NUM_TRAIN_STEPS = 6", "NUM_TRAIN_STEPS = 60", []),
        ("shared/far/scales.py", "UNUSED = 1", "UNUSED = 2", []),
        ("lab/parts.py", "relu", "gelu", ["Mine", "Mine.__call__"]),
        ("lab/parts.py", "return 0.9", "return 0.5", ["decay"]),
        ("shared/far/scales.py", "UNUSED = 1", "SCALE *= 2", ["SCALE"]),
        ("shared/late.py", "0.0", "1.0", ["squash"]),
    ],
)
def test_only_an_edit_of_what_the_config_leads_to_counts(project, file, old, new, changed):
    job = resolve(lookup.find("lab/lm.py:Lm")(), Overrides(mesh="1,1,1")).job
    before = definitions.checksums(roots := definitions.roots(job.task_config))
    edit(Path(file), old, new)
    assert [name for name, checksum in definitions.checksums(roots).items() if before[name] != checksum] == changed


@pytest.mark.parametrize("has_repository", [True, False])
def test_a_job_carries_no_ignored_file_and_no_credential(project, text_file, has_repository):
    if has_repository:
        subprocess.run(["git", "init", "-q"], check=True)
    launch = ["launch", EXP, f"--fdl.TRAIN_DATA={text_file}", "--cluster=kubernetes", "--image=x", "--dry_run"]
    outcome = fresh(*launch)
    resources = {each["kind"]: each for each in yaml.safe_load_all(outcome.out)}
    (name, packed), *others = resources["Secret"]["data"].items()
    archive = zipfile.ZipFile(io.BytesIO(base64.b64decode(text := base64.b64decode(packed))))
    listed = re.search("travel with the job: (.*)", outcome.err)[1].split(", ")
    assert sorted(listed) == sorted([*KEPT, "lab/spare.py"]) == [x for x in archive.namelist() if x.endswith(".py")]
    assert not others and not any(b"s3cr3t" in archive.read(file) for file in archive.namelist())
    assert name in str(resources["Job"]) and text.decode() not in outcome.out
    refusal = fresh(*launch, "--fdl.HF_TOKEN=s3cr3t")
    assert refusal.status == 2 and "HF_TOKEN holds a credential" in refusal.err


def test_a_copy_reads_its_credentials_from_the_environment(monkeypatch):
    code = "é = dict(api_key='s3cr3t', eos_token='endoftext', password=('s3cr3t'\n '2'))\nurl = 'ftp://a:s3cr3t@b'\n"
    code += "# TOKEN = 'hf_s3cr3t" + "a" * 30 + "'"
    copy, variables = kept_code.without_credentials(code.encode())
    assert (
        b"s3cr3t" not in copy and copy.count(b"\n") == 3 and set(variables) == {"API_KEY", "PASSWORD", "URL_CREDENTIAL"}
    )
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    exec(code, original := {})
    exec(copy, copied := {})
    assert copied == original


@pytest.mark.parametrize(
    "code",
    [
        'x = "curl https://bob:s3cr3t@h.invalid/ -d done"',
        'x = "Server=x;User Id=bob;Password=s3cr3t 2;"',
        'x = f"curl https://bob:s3cr3t@h.invalid/{1 + 1:03} {{a}}"',
        'x = b"https://bob:s3cr3t@h.invalid/".upper()',
        'PASSWORD = b"s3cr3t"',
        r'SECRET_KEY = b"s3cr3t\0\xff"',
        'DB_PASS = "s3cr3t"',
        'AUTH = "bob", "s3cr3t"',
    ],
)
def test_a_copy_computes_the_same_from_a_credential_in_any_kind_of_text(code, monkeypatch):
    copy, variables = kept_code.without_credentials(code.encode())
    assert b"s3cr3t" not in copy and kept_code.without_credentials(copy) == (copy, {})
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    exec(code, original := {})
    exec(copy, copied := {})
    assert copied == original


def test_a_copy_keeps_its_docstrings_and_templates():
    code = b'"""Posts to\nhttps://bob:s3cr3t@h.invalid."""\nurl = "https://{user}:{password}@h.invalid"'
    copy, variables = kept_code.without_credentials(code)
    exec(copy, copied := {})
    assert copied["__doc__"] == "Posts to\nhttps://bob:<hidden>@h.invalid." and not variables
    assert copy.splitlines()[2] == code.splitlines()[2]


def test_another_accounts_code_runs_only_with_consent(project, text_file, monkeypatch):
    with monkeypatch.context() as stranger:
        stranger.setenv("XDG_CONFIG_HOME", os.path.abspath("elsewhere"))
        assert fresh(EXP, "--job_log_dir=run", f"--fdl.TRAIN_DATA={text_file}").status == 0
        assert command(*small_flags(text_file), "--job_log_dir=shipped").status == 0
        stranger.setattr(os, "geteuid", lambda: 12345)
        assert "--trust_remote_code" in fresh("show", "--job_log_dir=run").err  # The files are another user's.
    os.remove("executed")
    uses = ["train", "eval", "decode", "show", "prepare", "check", "doctor", "plan --devices=2"]
    for use in [*uses, "export --format=hf --to=out", "launch --cluster=slurm --dry_run"]:
        assert (refusal := fresh(*use.split(), "--job_log_dir=run")).status == 2, use
        assert "--trust_remote_code" in refusal.err, use
    with pytest.raises(rebec.ConfigError, match="trust_remote_code=True"):
        rebec.load("run")
    assert fresh("export", "--job_log_dir=run", "--to=out").status == fresh("report", "run", "--to=a.html").status == 0

    # A shipped class needs no consent, so nothing that is put beside it may be imported.
    Path("shipped/experiment/source").mkdir()
    Path("shipped/experiment/source/graphviz.py").write_text("open('executed', 'w').close()")
    assert fresh("show", "--job_log_dir=shipped", "--graph=a.dot").status == 0 and not Path("executed").exists()
    assert fresh("show", "--job_log_dir=run", "--trust_remote_code").status == 0 and Path("executed").exists()
