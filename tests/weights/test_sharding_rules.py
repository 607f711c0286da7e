"""Weights without annotations are sharded by default, logical axes follow rules, and any experiment takes a mesh."""

import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import rebec
from rebec import Config, ConfigError
from rebec.experiments import FlaxExperiment, TinyBert, TinyMlp
from rebec.resolving.resolve import resolve
from support import command, experiment

DATA = Config(rebec.ArrayInput, arrays={"inputs": np.zeros((8, 6), np.float32), "labels": np.zeros(8, int)})
INIT = nn.initializers.lecun_normal()
PLAIN = Config(nn.Dense, 16)
LOGICAL = Config(nn.Dense, 16, kernel_init=nn.with_logical_partitioning(INIT, ("embed", "mlp")))


def named(*axes):
    return Config(nn.Dense, 16, kernel_init=nn.with_partitioning(INIT, axes))


def in_nnx(*axes):
    return Config(nnx.Linear, 6, 16, kernel_init=nnx.with_partitioning(INIT, axes))


def shard_of_kernel(model, **knobs):
    job = resolve(FlaxExperiment(MODEL=model, TRAIN_DATA=DATA, **{"ICI_MESH_SHAPE": [2, 2, 2]} | knobs)).job
    program = job.built_on(job.abstract_mesh, job.sample_batch())
    jax.eval_shape(program.model.init, jax.random.key(0))
    return program.model.abstract_weights["kernel"].sharding.shard_shape((6, 16))


@pytest.mark.parametrize(
    ("model", "knobs", "shard"),
    [
        (PLAIN, {}, (6, 4)),
        (PLAIN, {"ICI_MESH_SHAPE": [1, 3, 1]}, (2, 16)),
        (PLAIN, {"WEIGHT_SHARDING": "replicated"}, (6, 16)),
        (PLAIN, {"WEIGHT_SHARDING": {"kern": ["mdl", "data"]}}, (3, 8)),
        (LOGICAL, {}, (6, 4)),
        (LOGICAL, {"AXIS_RULES": {"embed": "data", "batch": "data"}}, (3, 16)),
        (LOGICAL, {"AXIS_RULES": [("mlp", ["data", "mdl"]), ("embed", "data"), ("embed", "replica")]}, (3, 4)),
        (named("mdl", None), {}, (3, 16)),
        (named("model", None), {"AXIS_RULES": {"model": "mdl"}}, (3, 16)),
        (Config(nnx.Linear, 6, 16), {}, (6, 4)),
        (in_nnx(None, "mdl"), {}, (6, 8)),
        (in_nnx("embed", "mlp"), {"AXIS_RULES": {"embed": "data", "mlp": None}}, (3, 16)),
    ],
)
def test_what_each_device_holds(model, knobs, shard):
    assert shard_of_kernel(model, **knobs) == shard


@pytest.mark.parametrize(
    ("model", "knobs", "message"),
    [
        (PLAIN, {"WEIGHT_SHARDING": "fdsp"}, "Did you mean fsdp"),
        (PLAIN, {"WEIGHT_SHARDING": {"kernal": None}}, "'kernal' in WEIGHT_SHARDING is found in no path"),
        (PLAIN, {"WEIGHT_SHARDING": {"kernel": ["mdl"]}}, "one entry for each of its 2 dimensions"),
        (PLAIN, {"AXIS_RULES": {"embed": "data"}}, "names embed, which no weight has"),
        (LOGICAL, {"AXIS_RULES": {"embd": "data", "mlp": "mdl"}}, "Did you mean embed"),
        (LOGICAL, {"AXIS_RULES": {"embed": "model"}}, "the mesh's axes are replica, data, mdl"),
        (in_nnx("embed", None), {}, "no axis 'embed'.*AXIS_RULES maps"),
    ],
)
def test_a_rule_that_would_not_hold_is_refused(model, knobs, message):
    with pytest.raises(ConfigError, match=message):
        shard_of_kernel(model, **knobs)


@pytest.mark.parametrize("base", [TinyBert, TinyMlp])
def test_every_experiment_takes_paxs_mesh_knobs(base):
    assert list(rebec.resolve(base(ICI_MESH_SHAPE=[1, 2, 2], DCN_MESH_SHAPE=[2, 1, 1])).mesh.values()) == [2, 2, 2]
    assert list(rebec.resolve(experiment(base, ICI_MESH_SHAPE=[1, 1, 1])).mesh.values())[1:] == [1, 1]


OWN_TASK = """
import jax.numpy as jnp
import rebec
from flax import linen as nn

class Net(nn.Module):
    @nn.compact
    def __call__(self, batch):
        return {"total_loss": (jnp.mean(nn.Dense(4, name="head")(nn.Embed(288, 6)(batch["ids"]))), 1.0)}, {}

class Own(rebec.BaseExperiment):
    OPTIMIZER = "adamw"
    ICI_MESH_SHAPE = [1, 2, 2]
    DCN_MESH_SHAPE = [2, 1, 1]
    WEIGHT_SHARDING = {"head/kernel": ["mdl", None]}

    def task(self):
        return rebec.Config(rebec.trainer.SingleTask, model=rebec.Config(Net))
"""


def test_a_plain_model_in_ones_own_task_is_sharded_also_in_its_saved_config(monkeypatch):
    Path("own_task.py").write_text(OWN_TASK)
    monkeypatch.delitem(sys.modules, "own_task", raising=False)
    shown = command("show", "--exp=own_task.py:Own", "--to=own.json", "--json").json
    assert [weight["device_shape"] for weight in shown["weights"]] == [[72, 6], [4], [3, 4]]
    saved = command("show", "--fdl_config_file=own.json", "--json").json
    assert saved["mesh"] == {"replica": 2, "data": 2, "mdl": 2} and saved["weights"] == shown["weights"]
