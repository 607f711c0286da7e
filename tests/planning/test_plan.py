import math
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from rebec.core import hardware, memory
from rebec.core.mesh import Devices
from rebec.experiments import TinyLm, TinyPipelineLm
from rebec.planning import search, tracing
from rebec.resolving.resolve import resolve
from support import ROOT, SMALL, command, experiment, small, small_flags

BENCHMARK = ROOT / "benchmarks" / "planner.py"
PLANNER = runpy.run_path(BENCHMARK)
PAX_FILE = """
import jax, numpy, rebec

class Rows(rebec.BaseInput):
    def get_next(self):
        ids = numpy.ones((self.batch_size, 4), numpy.int32)
        return rebec.NestedMap(ids=ids, labels=ids, weights=numpy.ones(ids.shape))

class Mlp(rebec.experiments.TinyMlp):
    def datasets(self):
        return [rebec.Config(Rows, batch_size=3 * jax.local_device_count(), is_training=True)]
"""


def plan(*flags):
    return command("plan", *flags, "--json").json


@pytest.mark.parametrize("run", PLANNER["RUNS"], ids=lambda run: run.name)
def test_estimates_stay_near_the_runs_that_they_were_fitted_to(run):
    """This catches a change to the planner. It says nothing about other runs, which the next test does."""
    estimate = PLANNER["estimate"](run)
    assert estimate.fits and estimate.step_s == pytest.approx(run.step_s, rel=0.25)
    assert run.gib is None or estimate.total_bytes / 2**30 == pytest.approx(run.gib, rel=0.25)


@pytest.mark.slow
def test_a_planner_that_is_fitted_to_the_other_models_predicts_each_run():
    measured = {run.name: run.step_s for run in PLANNER["RUNS"]}
    predicted = {run.name: PLANNER["held_out_estimate"](run).step_s for run in PLANNER["RUNS"]}
    assert predicted == pytest.approx(measured, rel=0.2)
    with PLANNER["constants"]([0.5] * len(PLANNER["FITTED"])):  # Where each fit starts, so the fit is what passes.
        unfitted = {run.name: PLANNER["estimate"](run).step_s for run in PLANNER["RUNS"]}
    assert unfitted != pytest.approx(measured, rel=0.2)


def test_175b_parameters_are_ranked_and_the_model_axis_stays_within_a_node():
    found = plan("--exp=Gpt3_175B", "--devices=1024", "--device=H100")
    candidates = found["candidates"]
    fitting = [each for each in candidates if each["total_bytes"] <= found["usable_bytes"]]
    assert candidates[: len(fitting)] == sorted(fitting, key=lambda each: each["step_s"]) != candidates
    assert [each["fits"] for each in candidates] == [each in fitting for each in candidates]
    assert {math.prod(each["mesh"]) for each in candidates} == {1024} and candidates[0]["mesh"][-1] <= 8


@pytest.mark.slow
def test_the_first_choice_for_175b_parameters_compiles():
    script = f"import runpy; runpy.run_path({str(BENCHMARK)!r})['plan_and_compile_175b']()"
    assert "is 1.0000x" in subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)


@pytest.mark.parametrize(
    ("mesh", "knobs"),
    [
        ([1, 2, 4], {"VOCAB_SIZE": 259}),
        pytest.param([2, 1, 4], {"SHARDING": "1d", "OPTIMIZER": "adam"}, marks=pytest.mark.slow),
        pytest.param([2, 2, 2], {"SHARDING": "3d", "MODEL_DIMS": 128, "HIDDEN_DIMS": 256}, marks=pytest.mark.slow),
        pytest.param([2, 1, 2, 2], {"NUM_LAYERS": 4, "USE_REPEATED_LAYER": True}, marks=pytest.mark.slow),
    ],
)
def test_state_bytes_are_those_of_the_compiled_step(mesh, knobs):
    base = TinyPipelineLm if len(mesh) == 4 else TinyLm
    job = resolve(experiment(base, **SMALL | knobs | {"ICI_MESH_SHAPE": mesh})).job
    program = job.program(batch := job.sample_batch())
    (estimate,) = search.rank(tracing.measure(job, batch), hardware.DEFAULT, Devices(8), only=mesh)
    usage = program.train_step.lower(program.abstract_state, program.abstract_batch).compile().memory_analysis()
    arguments = usage.argument_size_in_bytes - memory.bytes_per_device(program.abstract_batch)
    assert estimate.state_bytes == pytest.approx(arguments, rel=0.01)


@pytest.mark.parametrize(
    ("mesh", "sharding", "elements"),
    [
        ("8,1,1", "2d", lambda weights, tokens: 2 * weights * 7 / 8),  # One all-reduce of the gradients.
        ("1,8,1", "2d", lambda weights, tokens: 3 * weights * 7 / 8),  # Two all-gathers and a reduce-scatter.
        ("1,1,8", "1d", lambda weights, tokens: 4 * 2 * tokens * 128 * 7 / 8),  # Two all-reduces, each way.
    ],
)
def test_a_layers_traffic_follows_the_formulas(mesh, sharding, elements):
    def sent(layers):
        knobs = [f"--fdl.NUM_LAYERS={layers}", f"--fdl.SHARDING={sharding}", "--fdl.DIMS_PER_HEAD=16"]
        (estimate,) = plan("--exp=TinyLm", "--devices=8", f"--mesh={mesh}", *knobs)["candidates"]
        return estimate["bytes_within_nodes"], estimate["bytes_between_nodes"]

    (one, _), (two, between) = sent(1), sent(2)
    assert two - one == 4 * elements(weights=12 * 128**2, tokens=16 * 64) and between == 0


@pytest.mark.slow
def test_the_flags_to_paste_save_memory_and_leave_the_run_as_it_was(text_file):
    flags = small_flags(text_file, NUM_LAYERS=4, MAX_SEQ_LEN=128, NUM_TRAIN_STEPS=1, EVAL_INTERVAL_STEPS=0)
    pasted = shlex.split(command("plan", *flags, "--devices=2", "--device=1.5MiB").out.splitlines()[-1])
    assert {"GRAD_ACCUM_STEPS", "remat"} <= {flag.partition("=")[0].rpartition(".")[2] for flag in pasted}
    planned, plain = (command(*flags, *more, f"--job_log_dir={len(more)}", "--json").json for more in (pasted, []))
    assert [planned["loss"], planned["grad_norm"]] == pytest.approx([plain["loss"], plain["grad_norm"]], rel=1e-5)


def test_what_a_flag_has_set_is_not_chosen_again():
    flags = ["--exp=Gpt3_1p3B", "--devices=8", "--mesh=1,8,1"]
    assert len(plan(*flags)["candidates"][0]["flags"]) == 3
    (estimate,) = plan(*flags, "--fdl.GRAD_ACCUM_STEPS=2", "--fdl.CHECKPOINT_POLICY=SAVE_CONTEXT")["candidates"]
    assert (estimate["grad_accum_steps"], estimate["checkpoint_policy"]) == (2, "SAVE_CONTEXT")
    assert estimate["flags"] == ["--mesh=1,8,1"]


def test_if_nothing_fits_it_gives_the_fewest_devices_that_would():
    def on(devices):
        return plan("--exp=Gpt3_6p7B", "--device=a100-40gb", f"--devices={devices}")

    fewest = on(1)["fewest_devices"]
    assert on(fewest)["candidates"][0]["fits"] and on(fewest - 1)["fewest_devices"] == fewest
    assert "Nothing fits, even on" in command("plan", "--exp=TinyMlp", "--devices=1", "--device=0.1MiB").out


def test_an_open_mesh_is_the_planners_choice_and_one_device_needs_no_plan(text_file, monkeypatch):
    flags = [*small_flags(text_file, BATCH_SIZE=4), "--mesh=auto"]
    chosen = list(command("show", *flags, "--json").json["mesh"].values())
    assert chosen == plan(*flags, "--devices=8")["candidates"][0]["mesh"]
    monkeypatch.delattr(tracing, "measure")
    assert resolve(small(text_file, ICI_MESH_SHAPE=None), devices=Devices(1)).job.mesh_shape == [1, 1, 1]


def test_an_open_mesh_splits_the_weights_that_one_device_cannot_hold(monkeypatch):
    monkeypatch.setattr(hardware, "for_planning", lambda: hardware.named("16GiB"))
    meshes = [command("show", f"--exp={name}", "--json").json["mesh"] for name in ("BertBase", "Gpt3_1p3B")]
    assert meshes[0]["replica"] == 8 and meshes[1]["replica"] == 1


def test_a_users_input_sees_the_devices_of_the_plan():
    Path("mine.py").write_text(PAX_FILE)
    found = plan("--exp=mine.py:Mlp", "--devices=16", "--gpus_per_node=4")
    assert (found["batch"], found["nodes"]) == ([48, 4], 4) and found["candidates"][0]["bytes_between_nodes"] > 0


def test_a_mesh_that_would_not_run_is_a_note():
    found = plan("--exp=TinyMlp", "--devices=6", "--mesh=1,6,1")
    assert found["candidates"] == [] and "8 rows cannot be split 6 ways" in found["notes"][0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs the number of devices"),
        (["--devices=8", "--device=h10"], "Did you mean h"),
        (["--devices=8", "--device=0GiB"], "must be a memory size"),
        (["--devices=12", "--gpus_per_node=8"], "must divide the 12 devices"),
        (["--devices=8", "--mesh=1,2,2"], "has 4 devices, not 8"),
    ],
)
def test_mistakes(flags, message):
    outcome = command("plan", "--exp=TinyMlp", *flags)
    assert outcome.status == 2 and message in outcome.err
