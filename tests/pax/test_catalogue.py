"""Pax's own experiments have Pax's knobs and figures, and files in their style work at their own scale."""

import importlib
import json
import math
from pathlib import Path

import jax
import numpy as np
import pytest

import rebec
from rebec.core.mesh import Devices
from rebec.experiments import registry
from rebec.experiments.knobs import is_knob
from rebec.pax import params
from rebec.pax.params import c4, gpu_configs, lm_cloud
from rebec.resolving import own_devices
from rebec.resolving.overrides import Overrides
from rebec.resolving.resolve import resolve
from rebec.resolving.user_code import lookup
from rebec.runs import settings
from support import REFERENCE, command, experiment, rows

RECORDED = json.loads((REFERENCE / "catalogue.json").read_text())
CLASSES = RECORDED["classes"]
AT_SCALE = Path(__file__).parent / "pax_files" / "at_scale.py"
SHRUNK = {"NUM_LAYERS": 1, "MODEL_DIMS": 16, "HIDDEN_DIMS": 32, "NUM_HEADS": 2, "VOCAB_SIZE": 260, "MAX_SEQ_LEN": 16}
ON_TWO = {"PERCORE_BATCH_SIZE": 2, "ICI_MESH_SHAPE": [1, 2, 1], "DCN_MESH_SHAPE": [1, 1, 1], "DIMS_PER_HEAD": 8}


def imported(name):
    rebec.pax.install()
    return getattr(importlib.import_module(CLASSES[name]["module"]), name)


def job_of(cls, **knobs):
    own = experiment(cls, **knobs)
    return resolve(own, devices=own_devices.of(own, Overrides()) or Devices(1)).job


def flags(**knobs):
    return [f"--fdl.{name}={value}" for name, value in knobs.items()]


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_has_paxs_bases_and_knobs(name):
    cls, recorded = imported(name), CLASSES[name]
    assert [base.__name__ for base in cls.__bases__] == recorded["bases"]
    own = {knob: value for knob, value in vars(cls).items() if is_knob(knob) and not isinstance(value, property)}
    own.pop("NUM_TRAIN_STEPS", None)  # Pax sets the field in `task()`.
    assert {knob: settings.flatten(value)[""] for knob, value in own.items()} == recorded["knobs"]
    if recorded["registered"]:
        spec = f"{recorded['module']}.{name}"
        assert lookup.find(spec) is lookup.find(spec.removeprefix("paxml.")) is lookup.find(name) is cls


@pytest.mark.parametrize("name", [name for name in CLASSES if "parameters" in CLASSES[name]])
def test_a_class_has_paxs_parameters_mesh_and_rates(name):
    recorded = CLASSES[name]
    job = job_of(imported(name))
    assert list(job.mesh_shape) == (recorded["mesh"] or [1, 1, 1])
    optimizer = job.task_config.train.learner.optimizer
    rates = optimizer.learning_rate * rebec.instantiate(optimizer.lr_schedule).value_at(np.array(RECORDED["steps"]))
    np.testing.assert_allclose(rates, recorded["rates"], rtol=2e-5)

    # Tracing every layer of an unrolled stack would be slow, so one stands for all.
    stack = job.task_config.model.lm_tpl.stacked_transformer_tpl
    depth = getattr(stack, "num_layers", 1)
    if depth > 1:
        stack.num_layers = 1
    batch = jax.tree.map(lambda entry: entry[:1], job.sample_batch())
    weights = job.task.bind(job.abstract_mesh, batch).weights
    assert sum(w.size * (depth if "x_layers_0" in path else 1) for path, w in weights.items()) == recorded["parameters"]


def test_what_the_tasks_add_to_their_parents():
    lengths = {"LmCloudTransformerAdamLimitSteps": 2000, "LmCloudSpmd2BLimitSteps": 300, "Pile5B": 75000, "LLaMA7B": 0}
    assert {name: imported(name)().task().train.num_train_steps for name in lengths} == lengths
    gpt = gpu_configs.GPT5B().task().model
    block = gpt.lm_tpl.stacked_transformer_tpl.block
    norm = block.transformer_layer_params_tpl.tr_fflayer_tpl.ln_tpl
    assert (gpt.params_init.scale, gpt.decoder_tpl.eos_id, block.input_dropout_prob) == (0.01, 1, 0.1)
    assert (norm.epsilon, norm.reductions_in_fp32, gpt.lm_tpl.softmax_tpl.soft_cap_logits) == (1e-5, True, None)
    assert gpu_configs.LLaMA7B().task().model.boolq_yn_tokens == list(rebec.data.tokenizers.load("bytes").encode("yn"))
    stops = rebec.instantiate(c4.C4SpmdGpt3AdamOrgHP().task().early_stopping_fn)
    assert [stops({"eval_test_a/metrics/log_pplx": loss}) for loss in (2.7, 2.69)] == [False, True]
    assert not stops({"log_pplx": 0.0})


@pytest.mark.parametrize(("devices", "rate", "warm_up", "end"), [(448, 2e-5, 114, 46543), (512, 3e-5, 100, 40725)])
def test_none_takes_gpt3s_rate_and_steps_for_the_batch(devices, rate, warm_up, end):
    nones = dict.fromkeys(["LEARNING_RATE", "LR_COS_WARMUP", "LR_COS_DECAY_START", "LR_COS_DECAY_END"])
    job = job_of(c4.C4SpmdGpt3AdamOrgHP, PERCORE_BATCH_SIZE=8, ICI_MESH_SHAPE=[1, devices, 1], **nones)
    optimizer = job.task_config.train.learner.optimizer
    steps = [getattr(optimizer.lr_schedule, field) for field in ("warmup_steps", "decay_start", "decay_end")]
    assert (optimizer.learning_rate, steps) == (rate, [warm_up, warm_up + 1, end])


@pytest.mark.parametrize(
    ("cls", "knobs"),
    [
        (lm_cloud.LmCloudSpmd2B, {"DECAY_END": 9000}),
        (lm_cloud.LmCloudSpmd2B, {"LEARNING_RATE": None}),
        (gpu_configs.Pile126M, {"SOFTMAX_CAP_LOGITS": 10.0}),
        (gpu_configs.LLaMA7B, {"USE_REPEATED_LAYER": True}),
        (gpu_configs.LLaMA7B, {"EOS_ID": 5}),
    ],
)
def test_a_knob_that_these_classes_would_lose_is_refused(cls, knobs):
    with pytest.raises(rebec.ConfigError, match=f"(?i){next(iter(knobs))}"):
        job_of(cls, **knobs)


def test_they_are_listed_on_request_and_leave_short_names_to_the_user(monkeypatch):
    plain = command("list").out
    assert "--tag=pax" in plain and "Pile126M" not in plain
    listed = {row["name"] for row in command("list", "--tag=pax", "--json").json}
    assert {f"{each['module'][6:]}.{name}" for name, each in CLASSES.items() if each["registered"]} <= listed
    monkeypatch.setattr(registry, "_tags", {})
    own = rebec.register(type("Pile126M", (gpu_configs.Pile126M,), {}))
    assert params.get("Pile126M") is own


def test_without_data_a_class_plans_for_its_own_mesh_and_nothing_reads_the_stand_in_text():
    name = "--exp=tasks.lm.params.c4.C4Spmd16BAdam32Replicas"
    plan = command("plan", name, "--json").json
    assert (plan["devices"], plan["batch"]) == (32, [512, 1024])
    assert "--nodes=4 --gpus_per_node=8" in command("launch", name, "--cluster=slurm", "--dry_run").err
    for words in (["train"], ["prepare"], ["launch", "--cluster=slurm", "--nodes=4", "--gpus_per_node=8", "--dry_run"]):
        outcome = command(*words, name)
        assert outcome.status == 2 and "c4_lm_v301_gpt" in outcome.err and "--fdl.TRAIN_DATA=" in outcome.err


def test_train_data_replaces_an_input_without_calling_it_and_marks_the_rows_that_fill_a_batch(text_file):
    class Unreadable(lm_cloud.LmCloudSpmd2B):
        TRAIN_DATA = str(text_file)

        def datasets(self):
            raise AssertionError("This would open a bucket.")

    job = job_of(Unreadable, **SHRUNK | ON_TWO | {"PERCORE_BATCH_SIZE": 50})
    assert job.sample_batch().ids.shape == (100, 16)
    *_, last = job.open_input(job.eval_inputs[0])
    assert 0 < last.eval_sample_weights.sum() < 100 and last.eval_sample_weights.dtype == np.float32
    np.testing.assert_array_equal(last.eval_sample_weights, last.weights.max(axis=1))


def own_inputs(experiment):
    return [rebec.trainer.TextInput.config(paths=experiment.TRAIN_DATA, batch_size=6, is_training=True)]


def test_a_datasets_that_reads_train_data_through_a_function_is_kept(text_file):
    reads = experiment(TRAIN_DATA=str(text_file), datasets=lambda self: own_inputs(self))
    assert resolve(reads, devices=Devices(1)).job.train_input.batch_size == 6


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "devices", "batch"),
    [
        ("Pipelined", 256, 128),
        ("OwnAdamOn1024", 1024, 4096),
        ("Experts", 512, 2048),
        slow("Circular", 256, 32),
        slow("WithoutMesh", 8, 32),
        slow("Grouped", 16, 64),
        slow("Widened", 4, 32),
        slow("YesOrNo", 16, 128),
        slow("OwnLength", 64, 64),
        slow("Bert", 512, 4096),
    ],
)
def test_a_file_in_paxs_styles_shows_on_the_devices_of_its_own_mesh(name, devices, batch):
    shown = command("show", f"--exp={AT_SCALE}:{name}", "--json").json
    config = shown["config"]
    assert math.prod(shown["mesh"].values()) == devices
    assert (config.get("train_input.batch_size") or config["train_input.input.batch_size"]) == batch
    assert jax.device_count() == len(jax.devices()) == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "--exp=tasks.lm.params.lm_cloud.LmCloudSpmd2BLimitSteps",
        "--exp=tasks.lm.params.c4.C4SpmdGpt3AdamOrgHP",
        "--exp=tasks.lm.params.c4_multislice.C4Spmd22BAdam2xv4_128",
        "--fdl_config=paxml.contrib.gpu.scripts_gpu.configs.Pile126M",
        "--fdl_config=paxml.contrib.gpu.scripts_gpu.llama_utils.BaseLLaMA",
    ],
)
def test_a_shrunk_class_of_each_file_learns_real_text(name, text_file):
    knobs = SHRUNK | ON_TWO | {"LEARNING_RATE": 0.03, "WARMUP_STEPS": 2, "SUMMARY_INTERVAL_STEPS": 1}
    knobs |= {"FPROP_DTYPE": '"float32"', "TRAIN_DATA": text_file, "NUM_TRAIN_STEPS": 20}
    paxs = ["--pmap_use_tensorstore=True", "--tfds_data_dir=none", "--alsologtostderr", "--noeval_on_test"]
    assert command(name, "--job_log_dir=run", *flags(**knobs), *paxs, "--json").json["step"] == 20
    losses = [row["loss"] for row in rows("run")]
    assert losses[-1] < 0.7 * losses[0]
    if "Pile" in name:
        assert command("--job_log_dir=run", "--fdl.NUM_TRAIN_STEPS=22", "--json").json["step"] == 22
        launched = command("launch", "--job_log_dir=run", "--cluster=slurm", "--gpus_per_node=2", "--dry_run")
        assert launched.status == 0, launched.err
        assert rebec.load("run")[0].model.apply_eval_sample_weights
