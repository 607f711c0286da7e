"""A mesh axis that does not divide its dimension still shards a large weight."""

import chex
import jax
import pytest
from jax.sharding import PartitionSpec as P

import rebec
from rebec.core import mesh as meshes
from rebec.core import sharding
from rebec.experiments import TinyLm
from rebec.layers.stacks import innermost_stack
from support import ROOT, SMALL, command, experiment


@pytest.mark.parametrize(
    ("spec", "shape", "fitted"),
    [
        (P("data", None, "mdl"), (32, 2048, 8192), P(None, "data", "mdl")),
        (P("data", None, "mdl"), (32, 100, 8192), P(None, None, ("mdl", "data"))),
        (P("data", "mdl"), (4096, 50257), P(("data", "mdl"), None)),
        (P("data", "mdl"), (4097, 50257), P(None, None)),  # No dimension divides.
        (P("data", "mdl"), (4096, 7), P("data", None)),  # The weight is small.
        (P("data", "mdl"), (2**20, 1), P("data", None)),
    ],
)
def test_an_axis_moves_to_the_longest_dimension_that_it_divides(spec, shape, fitted):
    assert sharding.fit_weight_spec(spec, shape, meshes.abstract([512, 8], ["data", "mdl"])) == fitted


@pytest.mark.slow
def test_fewer_experts_than_devices_are_still_sharded_and_the_planner_agrees():
    flags = [f"--exp={ROOT}/tests/pax/pax_files/at_scale.py:Experts", "--mesh=1,512,1", "--json"]
    shown = command("show", *flags).json
    assert shown["weight_bytes"] < 1.05 * 4 * shown["parameters"] / 512
    assert command("plan", *flags).json["candidates"][0]["weight_bytes"] == shown["weight_bytes"]


class Uneven(TinyLm):
    VOCAB_SIZE = 263

    def task(self):
        task = super().task()
        stack = innermost_stack(task.model.lm_tpl.stacked_transformer_tpl).set(num_experts=3, moe_layers=[0])
        rebec.experiments.maybe_setup_moe_params(stack)
        return task


@pytest.mark.slow
def test_a_moved_axis_changes_neither_the_run_nor_its_checkpoints(monkeypatch, text_file):
    monkeypatch.setattr(sharding, "LARGE_WEIGHT", 1)
    knobs = SMALL | {"TRAIN_DATA": str(text_file), "EVAL_INTERVAL_STEPS": 0, "OPTIMIZER": "sgd", "LEARNING_RATE": 1.0}
    alone = experiment(Uneven, **knobs)
    moved = rebec.train(experiment(Uneven, **knobs | {"ICI_MESH_SHAPE": [2, 2, 2]}), "moved").state.weights
    (experts,) = [weight for path, weight in moved.items() if path.endswith("wi_0")]
    assert experts.addressable_shards[0].data.size == experts.size // 4
    moved = jax.device_get(moved)
    chex.assert_trees_all_close(jax.device_get(rebec.train(alone, "alone").state.weights), moved, atol=1e-4)
    chex.assert_trees_all_equal(jax.device_get(rebec.train(alone, "moved").state.weights), moved)
