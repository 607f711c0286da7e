"""A model on a mesh, without a learner: the roles of its weights, and plain Linen modules as models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import rebec
from rebec.experiments import TinyLm, TinyMlp
from rebec.layers.weights import Role
from rebec.resolving.resolve import resolve
from rebec.trainer import Learner
from support import SMALL, command, experiment, small_flags


class Plain(nn.Module):
    @nn.compact
    def __call__(self, batch):
        calls = self.variable("counters", "calls", jnp.zeros, ())
        if self.is_mutable_collection("counters") and not self.is_initializing():
            calls.value += 1
        outputs = nn.Dense(1, name="head")(nn.Embed(512, 4, name="table")(batch["ids"]))
        return {"total_loss": (jnp.mean((outputs - 1) ** 2), 1.0)}, {}


class PlainExperiment(TinyMlp):
    FREEZE = "table"

    def task(self):
        return super().task().set(model=rebec.Config(Plain))


def test_a_plain_linen_module_keeps_its_paths_and_trains_by_role():
    job = resolve(PlainExperiment()).job
    program = job.program(batch := job.sample_batch())
    assert {path: weight.role for path, weight in program.weights.items()} == {
        "head/bias": Role.TRAINED,
        "head/kernel": Role.TRAINED,
        "table/embedding": Role.FROZEN,
        "calls": Role.STATE,
    }
    assert isinstance(job.task.model, Plain) and job.model.vocab_limit is job.model.decoding_task is None
    before = jax.device_get(program.initial_state())
    after, _ = program.train_step(before._replace(step=np.int32(0)), program.model.put(batch))
    assert after.weights["calls"] == 1
    np.testing.assert_array_equal(after.weights["table/embedding"], before.weights["table/embedding"])
    assert set(jax.eval_shape(program.gradients, before, batch)[0]) == {"head/bias", "head/kernel"}


def test_a_bound_model_builds_no_optimizer_state(monkeypatch):
    job = resolve(experiment(TinyLm, **SMALL)).job
    monkeypatch.setattr(Learner, "transformation", lambda *_: pytest.fail("The optimizer was built."))
    assert "lm/final_ln/scale" in job.bound_model(job.sample_batch()).abstract_weights


def test_show_gives_the_role_of_each_weight(text_file):
    shown = command("show", *small_flags(text_file, FREEZE="softmax"), "--json").json["weights"]
    assert {("softmax" in weight["path"], weight["role"]) for weight in shown} == {(True, "frozen"), (False, "trained")}
