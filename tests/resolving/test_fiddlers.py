"""A config transform edits the task, and travels with its run and its jobs."""

import functools
import os
import shutil
import sys

import pytest

from rebec import ConfigError, experiments
from rebec.cluster import launch
from rebec.core.mesh import Devices
from rebec.resolving.overrides import Overrides
from rebec.resolving.resolve import resolve
from rebec.resolving.target import Request
from rebec.resolving.user_code import snapshot, trust
from rebec.runs.directory import RunDirectory
from support import ROOT, SMALL, command, experiment, small_flags

STACK = "model.lm_tpl.stacked_transformer_tpl"
CAP = f"{STACK}.transformer_layer_params_tpl.tr_atten_tpl.atten_logit_cap"
SOURCE = """
import jax.numpy as jnp
from fiddle import selectors
from rebec import layers

def deepen(task, by=1):
    task.model.lm_tpl.stacked_transformer_tpl.num_layers += by

def double(task):
    task = task.clone()
    task.model.lm_tpl.stacked_transformer_tpl.num_layers *= 2
    return task

def fix(task):
    task.model.lm_tpl.stacked_transformer_tpl.num_layers = 5
    task.model.fprop_dtype = jnp.float16

def idle(task):
    selectors.select(task, layers.PipelinedTransformer).set(circular_repeat=2)

def lost(task):
    selectors.select(task, layers.TransformerFeedForward).set(hidden_dims=7)

def fails(task):
    task.modle = 1

def part(task):
    return task.model
"""


@pytest.fixture(autouse=True)
def lab(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "lab_edits.py").write_text(SOURCE)
    yield
    for name in ("lab_edits", "config_transform"):
        sys.modules.pop(name, None)


def job_of(*fiddlers, **flags):
    return resolve(experiment(**SMALL), Overrides(flags, fiddlers=fiddlers), devices=Devices(1)).job


def test_fiddlers_come_in_order_after_knobs_and_before_paths():
    depth = f"{STACK}.num_layers"
    assert job_of("lab_edits.deepen(by=2)", "lab_edits.py:double", NUM_LAYERS="3").settings()[depth] == 10
    assert job_of("lab_edits.double", "lab_edits.py:deepen(2)").settings()[depth] == 4
    assert job_of("lab_edits.double", **{depth: "7"}).settings()[depth] == 7
    fixed = job_of("lab_edits.fix").settings()
    assert (fixed[depth], fixed["model.fprop_dtype"]) == (5, "float16")
    with pytest.raises(ConfigError, match="NUM_LAYERS has no effect"):
        job_of("lab_edits.fix", NUM_LAYERS="3")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("deepen", "Write module.function or file.py:function"),
        ("lab_edits.py", "Write module.function or file.py:function"),
        ("no_lab.deepen", "no module no_lab"),
        ("lab_edits.depen", "Did you mean deepen"),
        ("lab_edits.deepen(by=two)", "must be literals"),
        ("lab_edits.deepen(bye=2)", "unexpected keyword argument 'bye'"),
        ("lab_edits.idle", "edits nothing"),
        ("lab_edits.lost", r"hidden_dims=7 \(lab_edits.py, line \d+\) has no effect"),
        ("lab_edits.fails", r"no field 'modle'.*lab_edits.py, line \d+"),
        ("lab_edits.part", "must return None or a config of SingleTask"),
    ],
)
def test_a_wrong_fiddler_is_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        job_of(text).check(Devices(1))


@pytest.mark.slow
def test_a_run_of_the_example_resumes_with_its_own_copy(text_file, monkeypatch):
    os.mkdir("code")
    shutil.copy(ROOT / "examples" / "config_transform.py", "code")
    flags = [*small_flags(text_file, NUM_TRAIN_STEPS=1), "--job_log_dir=run"]
    assert command(*flags, "--fiddler=code/config_transform.py:modernize(logit_cap=30)").status == 0
    shutil.rmtree("code")
    del sys.modules["config_transform"]
    assert command("--job_log_dir=run", "--fdl.NUM_TRAIN_STEPS=2").status == 0
    run = RunDirectory("run")
    assert [start["fiddlers"] for start in run.starts] == [["config_transform.py:modernize(logit_cap=30)"]] * 2
    assert run.settings[CAP] == 30
    assert "Give its fiddlers again" in command("eval", *flags).err
    monkeypatch.setenv(trust.ACCOUNT_VARIABLE, "another")
    assert "--trust_remote_code" in command("show", "--job_log_dir=run").err
    assert command("show", "--job_log_dir=run", "--trust_remote_code").status == 0


def test_a_sweep_passes_its_fiddlers_on(text_file):
    flags = ["sweep", *small_flags(text_file), "--vary=SEED=1,2", "--cluster=slurm", "--dry_run", "--job_log_dir=run"]
    script = command(*flags, f"--fiddler={os.getcwd()}/lab_edits.py:double").out
    assert script.count("--fiddler=") == 1 and "--fiddler=lab_edits.py:double" in script
    assert "REBEC_SOURCE_0" in script


def test_a_job_carries_the_code_of_its_fiddlers(tmp_path, monkeypatch):
    request = Request("TinyLm", overrides=Overrides(fiddlers=[f"{tmp_path}/lab_edits.py:deepen(by=3)"]))
    cluster = launch.Cluster("local")
    submission = launch.describe(request, cluster, ["show"], experiments.TinyLm, "run", {})
    os.remove("lab_edits.py")
    del sys.modules["lab_edits"]
    for name, value in submission.code.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(snapshot, "folder", functools.cache(snapshot.folder.__wrapped__))
    flags = [argument for argument in submission.arguments if "job_log_dir" not in argument]
    shown = command(*flags, "--mesh=1,1,1", "--json")
    assert shown.json["config"][f"{STACK}.num_layers"] == 5
