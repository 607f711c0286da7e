"""Files written for Pax run unedited."""

import functools
import importlib
import shutil
import sys
from pathlib import Path

import chex
import jax
import pytest

import rebec
from rebec.core import mesh as meshes
from rebec.data.reader import Reader
from rebec.resolving.overrides import Overrides
from rebec.resolving.resolve import resolve
from rebec.resolving.user_code import lookup
from support import REFERENCE, Case, command, experiment, flat, mesh, nested, rows, weights_in

FILES = Path(__file__).parent / "pax_files"


def find(spec):
    rebec.pax.install()
    return lookup.find(spec, FILES)


def test_each_process_gives_its_share_of_a_synthetic_batch():
    synthetic, devices = find("subclasses.py:Synthetic")(), meshes.Devices(8, nodes=2, processes=2)
    job = resolve(synthetic, Overrides(mesh="2,4,1"), devices=devices).job
    assert len(job.sample_batch().ids) == 8 * synthetic.PERCORE_BATCH_SIZE


def test_a_subclass_with_a_data_mix_in_and_its_own_attention():
    outcome = command(f"--exp={FILES}/subclasses.py:Synthetic", "--json")
    assert (outcome.json["step"], outcome.json["tokens"]) == (2, 2 * (2 * 2) * 8)
    assert outcome.json["eval/input/num_predictions"] == 32
    assert "Synthetic sets MICROBATCH_SIAZE, but nothing reads it" in outcome.err
    assert outcome.err.count("reads it") == 1
    assert (
        command("show", "--job_log_dir=runs/Synthetic", "--fdl.NUM_TRAIN_STEPS=9", "--json").json["config"][
            "train.num_train_steps"
        ]
        == 9
    )


def test_paxs_flags_are_honoured_or_noted(monkeypatch):
    monkeypatch.syspath_prepend(FILES)
    flags = ["--fdl_config=subclasses.OwnModel", "--mode=train", "--tfds_data_dir=x", "--num_hosts=1", "--json"]
    outcome = command(*flags, "--noeval_on_test", "--enable_checkpoint_saving=false", "--noenable_summary_writer")
    assert outcome.json["step"] == 8 and "eval_loss" not in outcome.json
    assert "--tfds_data_dir has nothing to do" in outcome.err
    assert not {"checkpoints", "summaries"} & {path.name for path in Path("runs/OwnModel").iterdir()}


def test_c4s_adam_base_class():
    config = command("show", f"--exp={FILES}/subclasses.py:C4Style", "--json").json["config"]
    optimizer = {path.removeprefix("train.learner.optimizer"): value for path, value in config.items()}
    assert (optimizer[""], optimizer[".beta2"], optimizer[".clip_gradient_norm_to_value"]) == ("Adam", 0.999, 5)
    assert (optimizer[".lr_schedule"], optimizer[".lr_schedule.warmup_steps"]) == ("LinearRampupCosineDecay", 7)
    assert config["model.fprop_dtype"] == "float32"


def test_a_task_built_from_pieces_gives_paxs_loss():
    case, own = Case("models/pipeline_default"), find("from_pieces.py:OwnPipeline")
    task = rebec.instantiate(experiment(own, ICI_MESH_SHAPE=[2, 1, 1, 1], FPROP_DTYPE=jax.numpy.float32).task())
    metrics, _ = jax.jit(task.model.apply)({"params": nested(case.under("params"))}, dict(case.batch()))
    assert metrics["total_loss"][0] == pytest.approx(case.arrays["out/total_loss"], abs=1e-5)


def test_added_knobs_and_named_values_reach_a_file_that_never_reads_them():
    knobs = ["SEED=5", "WARMUP_STEPS=10", "SHARDING=1d", "VOCAB_SIZE=300", "BATCH_SIZE=4", "FPROP_DTYPE=float32"]
    knobs += ["ACTIVATION_CLS=GELU", "CHECKPOINT_POLICY=SAVE_CONTEXT", "ICI_MESH_SHAPE=[2,1,2,2]"]
    shown = command("show", f"--exp={FILES}/from_pieces.py:OwnPipeline", *(f"--fdl.{k}" for k in knobs), "--json").json
    config, stack = shown["config"], "model.lm_tpl.stacked_transformer_tpl"
    assert (config["train.random_seed"], config["train.learner.optimizer.lr_schedule.decay_start"]) == (5, 11)
    assert (config["model.fprop_dtype"], config[f"{stack}.checkpoint_policy"]) == ("float32", "SAVE_CONTEXT")
    assert config[f"{stack}.pipeline_stage.transformer_layer_params_tpl.tr_fflayer_tpl.activation_tpl"] == "GELU"
    assert shown["mesh"] == {"stage": 2, "replica": 1, "data": 2, "mdl": 2}
    assert shown["weights"][-1]["spec"] == ["stage", None, "mdl", None]


@pytest.mark.parametrize("kind", ["Counter", "SeekableCounter"])
def test_an_own_model_and_input_resume_to_the_same_bits(kind):
    own = experiment(find("subclasses.py:OwnModel"), INPUT=kind)
    straight = rebec.train(own, "straight")
    rebec.train(own, "stopped", stop_after=3)
    chex.assert_trees_all_equal(rebec.train(own, "stopped").state, straight.state)
    assert [row["first_x"] for row in rows("stopped")] == [1, 2, 3, 4, 5, 6, 7, 8]  # The first batch too.
    assert straight.state.weights["body/mean"][0] > 0.1 and straight.metrics["summaries/body/size"] > 0
    assert straight.metrics["eval/test/first_x"] == 1.5
    task, params = rebec.load("straight")
    with rebec.layers.evaluating():
        at_the_mean = task.model.apply({"params": params}, {"x": params["body"]["mean"][None]})[0]["total_loss"][0]
    assert float(at_the_mean) == pytest.approx(float(params["body"]["mean"].sum()) ** 2)


def test_a_finite_evaluation_input_starts_again_at_its_end():
    source = sys.modules[find("subclasses.py:OwnModel").__module__].Counter(batch_size=1, length=2)
    reader = Reader(source, functools.partial(meshes.batch_placement, mesh(1, 1, 1), None))
    assert [[batch.x[0, 0] for batch in reader.one_pass()] for _ in range(4)] == [[1], [2], [1], [2]]


def test_a_non_finite_step_is_skipped_and_named_and_many_end_the_run():
    flags = [
        f"--exp={FILES}/subclasses.py:OwnModel",
        "--fdl.SUMMARY_INTERVAL_STEPS=6",
        "--fdl.CHECKPOINT_EVERY_N_STEPS=6",
    ]
    outcome = command(*flags, "--fdl.POISONED=(5,)")
    assert outcome.status == 0 and "Skipped step 5" in outcome.err
    assert [(row["skipped_steps"], row["max_loss"] is None) for row in rows("runs/OwnModel")] == [
        (0, 0),
        (1, 1),
        (0, 0),
    ]
    chex.assert_tree_all_finite(rebec.load("runs/OwnModel", step=6)[1])
    outcome = command(*flags, f"--fdl.POISONED={tuple(range(4, 99))}", "--fdl.NUM_TRAIN_STEPS=99", "--job_log_dir=b")
    assert outcome.status == 1 and "not been finite since step 4" in outcome.err


@pytest.mark.parametrize("in_training", [True, False])
def test_a_fault_in_an_input_saves_the_steps_before_it(monkeypatch, in_training):
    own = find("subclasses.py:OwnModel")
    counter = sys.modules[own.__module__].Counter
    get_next = counter.get_next

    def failing(self):
        if self._step == 3 if in_training else not self.is_training:
            raise OSError("The disk is gone.")
        return get_next(self)

    monkeypatch.setattr(counter, "get_next", failing)
    with pytest.raises(OSError, match="disk is gone"):
        rebec.train(experiment(own, EVAL_INTERVAL_STEPS=3), "run")
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["checkpoint_00000003"]


def test_early_stopping_sees_paxs_metric_names():
    class Stops(find("subclasses.py:OwnModel")):
        EVAL_INTERVAL_STEPS = 2

        def task(self):
            def stops(metrics, mode, step, is_last, path):
                return mode.has_eval and metrics["eval_test_test/metrics/first_x"] == 1.5 and step >= 4

            return super().task().set(early_stopping_fn=stops)

    assert rebec.train(Stops(), "run").step == 4
    assert flat(rebec.load("run")[1]).keys() == {"body/gain", "body/linear/w", "body/mean"}


def test_both_spellings_of_a_name_are_one_object():
    rebec.pax.install()
    modules = {name: importlib.import_module(name) for name in rebec.pax.ALIASES}
    assert modules["praxis.layers"].ReLU is modules["praxis.layers.activations"].ReLU is rebec.layers.ReLU
    assert modules["praxis.pax_fiddle"].Config is rebec.Config


def test_a_pax_run_is_refused_as_a_run_directory_and_taken_as_initial_weights():
    case = Case("checkpoint")
    folder = Path(shutil.copytree(REFERENCE / "checkpoint", "pax run"))
    before = sorted(folder.rglob("*"))
    refused = command("--exp=TinyLm", f"--job_log_dir={folder}")
    assert refused.status == 2 and "INIT_FROM" in refused.err and sorted(folder.rglob("*")) == before

    knobs = [f"--fdl.{name}={value}" for name, value in case.description["knobs"].items()]
    export = ["export", "--exp=TransformerLmSpmdAdafactor", *knobs, f"--fdl.INIT_FROM={folder}", "--to=out"]
    assert command(*export).status == 0
    chex.assert_trees_all_equal(weights_in("out"), case.under("params"))
    next(folder.rglob("*logits_ffn.linear.w/0.1")).unlink()
    assert "is damaged" in command(*export).err


def test_a_checkpoint_cannot_run_code():
    from flax import serialization

    Path("pmap/state").mkdir(parents=True)
    tree = "PyTreeDef([*, {'params': {'w': __import__('os').mkdir('made')}}])"
    Path("pmap/state/checkpoint").write_bytes(serialization.msgpack_serialize({"str_pytree_state": tree}))
    outcome = command("export", "--exp=TinyMlp", "--fdl.INIT_FROM=pmap", "--to=out")
    assert outcome.status == 2 and "damaged" in outcome.err and not Path("made").exists()
