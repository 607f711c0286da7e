"""What would leave a model untrained, or trained on nothing, stops the run."""

import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import rebec
from rebec import Config, ConfigError, layers, trainer
from rebec.experiments import set_default_adam
from rebec.layers.pipeline import Pipeline
from rebec.resolving.resolve import resolve
from rebec.trainer.program import Program
from support import rows


class Points(rebec.BaseInput):
    odd_batch: int = 0
    odd_label: int = 0
    odd_weight: float = 1.0

    def __post_init__(self):
        self.reset()

    def reset(self):
        self.served = 0

    def get_next(self):
        self.served += 1
        labels, weights = np.arange(8, dtype=np.int32) % 3, np.ones(8, np.float32)
        if self.served == self.odd_batch and not MENDED:
            labels[5], weights[5] = self.odd_label, self.odd_weight
        return {"x": np.eye(8, 4, dtype=np.float32) * self.served, "labels": labels, "weights": weights}


MENDED = False


class Classifier(rebec.BaseModel):
    body_tpl: Config = layers.template_field(layers.Identity)

    def setup(self):
        self.create_child("body", self.body_tpl)
        self.create_child("softmax", Config(layers.FullSoftmax, input_dims=4, num_classes=3))

    def compute_predictions(self, batch):
        return self.softmax(self.body(batch.x), batch.weights[:, None], batch.labels[:, None])

    def compute_loss(self, predictions, batch):
        return {"total_loss": (predictions.avg_xent, predictions.total_weight)}, {}


def lab(body=None, evaluation=None, **points):
    class Lab(rebec.BaseExperiment):
        NUM_TRAIN_STEPS, WARMUP_STEPS = 6, 0

        def task(self):
            model = Config(Classifier, ici_mesh_shape=[1, 1, 1], body_tpl=body or Config(layers.Identity))
            set_default_adam(task := Config(trainer.SingleTask, model=model), 0.1, 0.0)
            return task

        def datasets(self):
            return [Config(Points, is_training=True, **points), *([Config(Points, **evaluation)] if evaluation else [])]

    return Lab()


@pytest.mark.parametrize(("step", "label"), [(3, 3), (6, -1)])
def test_a_label_out_of_range_stops_the_run_at_its_step_and_loses_nothing(step, label, monkeypatch):
    with pytest.raises(ConfigError, match=f"step {step} has a label out of range"):
        rebec.train(lab(odd_batch=step, odd_label=label), "run")
    assert [row["step"] for row in rows("run")] == [1]
    before = rebec.train(lab(), "straight", stop_after=step - 1)
    chex.assert_trees_all_equal(rebec.load("run", step=step - 1)[1], before.state.params)
    monkeypatch.setitem(globals(), "MENDED", True)
    resumed = rebec.train(lab(odd_batch=step, odd_label=label), "run")
    chex.assert_trees_all_equal(resumed.state, rebec.train(lab(), "straight").state)


def test_such_a_label_is_refused_in_evaluation_unless_it_has_no_weight():
    odd = {"odd_batch": 1, "odd_label": -100}
    with pytest.raises(ConfigError, match="The evaluation data has a label out of range"):
        rebec.train(lab(evaluation=odd), "refused")
    unweighted = odd | {"odd_weight": 0.0}
    assert math.isfinite(rebec.train(lab(evaluation=unweighted, **unweighted), "run").metrics["eval_loss"])


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(use_running_average=False)(x)


class InSetup(nn.Module):
    def setup(self):
        self.linears = [nnx.Linear(4, 4, rngs=nnx.Rngs(0))]

    def __call__(self, x):
        return self.linears[0](x)


class InCall(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nnx.Linear(4, 4, rngs=nnx.Rngs(0))(x)


class Bridged(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nnx.bridge.to_linen(nnx.Linear, 4, 4, name="linear")(x)


def gradient_shapes(body):
    job = resolve(lab(body)).job
    program = Program(job.task, job.abstract_mesh, job.sample_batch())
    grads, _, _ = jax.eval_shape(program.gradients, program.abstract_state, program.abstract_batch)
    return jax.tree.map(jnp.shape, grads)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (Config(Pipeline, stage_tpl=Config(Normed), num_stages=2, num_microbatches=2), "have some in 'batch_stats'"),
        (Config(InSetup), "InSetup uses an NNX module"),
        (Config(InCall), "InCall uses an NNX module"),
    ],
)
def test_variables_that_would_never_change_are_refused(body, message):
    with pytest.raises(ConfigError, match=message):
        gradient_shapes(body)


def test_a_bridged_nnx_module_is_trained():
    assert gradient_shapes(Config(Bridged))["body/linear/kernel"] == (4, 4)
