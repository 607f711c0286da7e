"""Open models and Rebec's own BERTs leave their dtype, and what they recompute, to the device."""

import jax.numpy as jnp
import pytest

import rebec
from rebec import experiments
from rebec.core import hardware, memory
from rebec.core.hardware import Hardware
from rebec.experiments.families.llama import OpenLlama
from rebec.resolving import resolve as resolving
from rebec.resolving.overrides import Overrides
from rebec.runs.directory import RunDirectory
from support import command, experiment

CPU, T4, L4, TPU = Hardware("cpu", ""), Hardware("gpu", "7.5"), Hardware("gpu", "8.9"), Hardware("tpu", "")
POLICY = "model.lm_tpl.stacked_transformer_tpl.checkpoint_policy"
TOY = {"NUM_LAYERS": 1, "VOCAB_SIZE": 288, "MODEL_DIMS": 16, "HIDDEN_DIMS": 32, "NUM_HEADS": 2, "MAX_SEQ_LEN": 16}


def settings_of(given, **flags):
    return resolving.resolve(given, Overrides(flags, mesh="1,1,1")).job.settings()


def use(monkeypatch, device):
    monkeypatch.setattr(hardware, "current", lambda: device)


@pytest.mark.parametrize("base", [OpenLlama, experiments.TinyBert, experiments.BertClassifier, experiments.BertBase])
def test_the_dtype_suits_the_device(base, monkeypatch):
    for device, is_narrow in {CPU: False, T4: False, L4: True, TPU: True}.items():
        use(monkeypatch, device)
        dtype = settings_of(experiment(base, **TOY, USE_REPEATED_LAYER=False))["model.fprop_dtype"]
        assert (dtype or "float32") == ("bfloat16" if is_narrow else "float32")


def test_the_classes_of_pax_keep_their_dtype(monkeypatch):
    assert settings_of(experiments.TransformerBertPmapAdam())["model.fprop_dtype"] == "bfloat16"
    use(monkeypatch, L4)
    assert settings_of(experiments.TransformerBertSpmdAdafactor())["model.fprop_dtype"] is None


def test_a_knob_a_flag_and_an_edit_in_task_all_win(monkeypatch):
    def task(self):
        task = OpenLlama.task(self)
        task.model.fprop_dtype = jnp.float32
        task.model.lm_tpl.stacked_transformer_tpl.checkpoint_policy = "save_nothing"
        return task

    use(monkeypatch, L4)
    ways = [
        settings_of(experiment(OpenLlama, **TOY, FPROP_DTYPE=jnp.float32, CHECKPOINT_POLICY="SAVE_NOTHING")),
        settings_of(experiment(OpenLlama, **TOY), **{"model.fprop_dtype": "float32", POLICY: "SAVE_NOTHING"}),
        settings_of(experiment(OpenLlama, **TOY, task=task)),
    ]
    assert [(each["model.fprop_dtype"], each[POLICY].upper()) for each in ways] == [("float32", "SAVE_NOTHING")] * 3


@pytest.mark.parametrize(
    ("gib", "policy"), [(64, "SAVE_DOT_EXCEPT_LOGITS"), (28, "SAVE_DOT_EXCEPT_LOGITS_FFN1"), (8, "SAVE_NOTHING")]
)
def test_only_what_memory_needs_is_recomputed(gib, policy, monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda _: gib * 2**30)
    assert settings_of(experiment(OpenLlama, BATCH_SIZE=16, MAX_SEQ_LEN=2048))[POLICY] == policy


def test_the_limit_of_a_container_or_a_slurm_job_counts(tmp_path, monkeypatch):
    (tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "job" / "memory.max").write_text(f"{2**30}\n")
    (tmp_path / "job" / "step" / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text("0::/job/step\n")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_GROUP", tmp_path / "own")
    assert memory.capacity(2) == 2**29


@pytest.mark.slow
def test_a_run_records_its_choices_and_keeps_its_dtype_on_another_device(text_file, monkeypatch):
    knobs = TOY | {"USE_REPEATED_LAYER": True, "TRAIN_DATA": text_file, "BATCH_SIZE": 8, "NUM_TRAIN_STEPS": 2}
    flags = ["--exp=TinyBert", "--job_log_dir=run", "--mesh=1,1,1", *(f"--fdl.{k}={x}" for k, x in knobs.items())]
    use(monkeypatch, L4)
    assert "ENABLE_BFLOAT16=True, CHECKPOINT_POLICY=SAVE_DOT_EXCEPT_LOGITS" in command(*flags).err
    use(monkeypatch, CPU)
    assert command(*flags, "--fdl.NUM_TRAIN_STEPS=3").status == 0
    assert command("--job_log_dir=run", "--fdl.NUM_TRAIN_STEPS=4").status == 0
    run = RunDirectory("run")
    assert [start["chosen"]["knobs"]["ENABLE_BFLOAT16"] for start in run.starts] == [True] * 3
    assert run.settings["model.fprop_dtype"] == "bfloat16"
    assert rebec.load("run")[0].model.fprop_dtype == jnp.bfloat16


def test_a_plan_is_for_the_device_that_it_names():
    def activations(device):
        flags = ["--exp=BertBase", "--devices=1", "--mesh=auto", "--fdl.CHECKPOINT_POLICY=SAVE_NOTHING", "--json"]
        return command("plan", *flags, f"--device={device}").json["candidates"][0]["activation_bytes"]

    assert activations("t4") > 1.5 * activations("l4")
