"""Accumulating gradients never changes the run."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rebec
from rebec import experiments, layers
from rebec.resolving.resolve import resolve
from rebec.trainer import SingleTask
from rebec.trainer.program import Program
from support import SMALL, assert_close, command, experiment, mesh, restack, rows, small_flags

LENGTH = 100


def job_of(base, shape, **knobs):
    knobs = SMALL | {"MAX_SEQ_LEN": LENGTH, "DROPOUT_PROB": 0.1, "ACTIVATION_CLS": "GELU"} | knobs
    knobs = {name: x for name, x in knobs.items() if hasattr(base, name) and name != "ICI_MESH_SHAPE"}
    return resolve(experiment(base, **knobs)).job.on_mesh(shape)


def uneven_batch():
    """Rows with 1 and with 100 scored tokens. Split four ways, one microbatch holds only padding."""
    ids = np.random.default_rng(0).integers(1, 256, (8, LENGTH + 1), np.int32)
    is_real = np.arange(LENGTH) < np.array([1, 100, 1, 0, 1, 100, 1, 0])[:, None]
    return rebec.NestedMap(
        ids=ids[:, :-1],
        labels=ids[:, 1:],
        weights=np.float32(is_real),
        paddings=np.float32(~is_real),
        segment_ids=np.int32(is_real),
        segment_pos=np.int32(is_real * np.arange(LENGTH)),
    )


def gradients_and_metrics(job):
    program = job.program(batch := uneven_batch())
    grads, _, metrics = jax.jit(program.gradients)(program.initial_state(), program.model.put(batch))
    return program, jax.device_get(grads), jax.device_get(metrics)


def assert_same_step(job, reference):
    (_, grads, metrics), (program, expected_grads, expected_metrics) = gradients_and_metrics(job), reference
    assert np.isfinite(metrics["loss"]) and metrics["num_predictions"] > 10
    chex.assert_trees_all_close(metrics, expected_metrics, rtol=1e-5)
    assert_close(restack(grads, program.weights), expected_grads, atol=2e-6)


def test_no_mean_of_means():
    whole = gradients_and_metrics(job_of(experiments.TinyLm, (1, 1, 1)))
    for count in (2, 4):
        assert_same_step(job_of(experiments.TinyLm, (1, 1, 1), GRAD_ACCUM_STEPS=count), whole)


@pytest.mark.slow
def test_no_mean_of_means_on_meshes_and_in_pipelines():
    whole = gradients_and_metrics(job_of(experiments.TinyLm, (1, 1, 1), NUM_LAYERS=2))
    for base, shape, knobs in [
        (experiments.TinyLm, (1, 4, 2), {"GRAD_ACCUM_STEPS": 4}),  # Fewer rows in a microbatch than devices.
        (experiments.TinyLm, (2, 2, 2), {"GRAD_ACCUM_STEPS": 2, "SHARDING": "3d", "USE_REPEATED_LAYER": True}),
        (experiments.TinyPipelineLm, (2, 1, 2, 2), {"GRAD_ACCUM_STEPS": 2}),
    ]:
        assert_same_step(job_of(base, shape, NUM_LAYERS=2, **knobs), whole)


@pytest.mark.slow
def test_bert_masks_the_same_tokens():
    whole = gradients_and_metrics(job_of(experiments.TinyBert, (1, 1, 1)))
    assert_same_step(job_of(experiments.TinyBert, (1, 2, 1), GRAD_ACCUM_STEPS=4), whole)


class Counting(layers.BaseModel):
    """Its loss is NaN where nothing is scored, and it counts its steps."""

    def setup(self):
        self.create_variable("w", layers.WeightHParams((), layers.WeightInit.Constant(1.0)))
        self.create_variable("steps", layers.WeightHParams((), layers.WeightInit.Constant(0.0)), trainable=False)

    def __call__(self, batch):
        self.update_var("steps", self.get_var("steps") + 1)
        weight = batch.weights.sum()
        return {"total_loss": (jnp.sum(self.theta.w * batch.ids * batch.weights) / weight, weight)}, {}


def test_a_users_model_with_a_variable_and_an_empty_microbatch():
    task, batch = SingleTask.config(model=Counting.config()), uneven_batch()
    experiments.set_default_adam(task, 1e-3, 0.0)
    task.train.grad_accum_steps = 4
    program = Program(rebec.instantiate(task), mesh(1, 1, 1), batch)
    grads, updated, _ = jax.jit(program.gradients)(program.initial_state(), batch)
    assert grads["w"] == pytest.approx(batch.ids[batch.weights > 0].mean()) and updated == {"steps": 1}


@pytest.mark.slow
def test_activations_shrink_in_training_and_in_evaluation():
    def temporaries(count):
        job = job_of(experiments.TinyLm, (1, 1, 1), BATCH_SIZE=64, DROPOUT_PROB=0, GRAD_ACCUM_STEPS=count)
        program = job.program(job.sample_batch())
        state, batch = program.abstract_state, program.abstract_batch
        steps = program.train_step.lower(state, batch), program.scorer.eval_step.lower(state.weights, batch)
        return np.array([step.compile().memory_analysis().temp_size_in_bytes for step in steps])

    assert (temporaries(1) / temporaries(8) > 3).all()


@pytest.mark.slow
def test_a_run_resumes_with_another_count(text_file):
    command(*small_flags(text_file), "--job_log_dir=whole")
    command(*small_flags(text_file, NUM_TRAIN_STEPS=3), "--job_log_dir=split")
    assert command(*small_flags(text_file, GRAD_ACCUM_STEPS=4), "--job_log_dir=split").status == 0
    for name in ("loss", "grad_norm", "tokens", "num_predictions"):
        assert [row[name] for row in rows("split")] == pytest.approx([row[name] for row in rows("whole")], rel=1e-4)
    assert rows("split")[-1]["eval_loss"] == pytest.approx(rows("whole")[-1]["eval_loss"], rel=1e-4)


def test_a_count_that_does_not_divide_the_batch_is_refused(text_file, tmp_path):
    status, _, err = command(*small_flags(text_file, GRAD_ACCUM_STEPS=3))
    assert status == 2 and "Set GRAD_ACCUM_STEPS=2, or BATCH_SIZE=9" in err and not (tmp_path / "runs").exists()
