"""Models give the numbers that were recorded from Pax."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import rebec
from rebec.core import mesh as meshes
from rebec.core.config_trees import config_fields, configs_with_paths
from rebec.trainer.program import Program
from support import REFERENCE, Case, assert_close, cases, flat, nested, task_config

SHARDINGS = json.loads((REFERENCE / "sharding.json").read_text())
FULL_SIZES = json.loads((REFERENCE / "full-size.json").read_text())


def abstract_program(config):
    shape, names = config.model.mesh_shape or [1, 1, 1], config.model.mesh_axis_names or ["replica", "data", "mdl"]
    return Program(rebec.instantiate(config), meshes.abstract(shape, names), Case("models/lm_default").batch())


def as_json(value):
    return json.loads(json.dumps(value))


@pytest.mark.parametrize("name", cases("models"))
def test_outputs_and_gradients_match(name):
    case = Case(name)
    model, batch, expected = case.task().model, case.batch(), case.under("out")

    def run(params):
        predictions = model.apply({"params": params}, batch, method="compute_predictions")
        metrics, _ = model.apply({"params": params}, predictions, batch, method="compute_loss")
        return metrics["total_loss"][0], {**predictions, **{name: value for name, (value, _) in metrics.items()}}

    grads, outputs = jax.jit(jax.grad(run, has_aux=True))(nested(case.under("params")))
    if name == "models/mlp":  # Pax's loss is its accuracy.
        expected = {"logits": expected["logits"], "accuracy": expected["total_loss"]}
    else:
        assert_close(flat(grads), case.under("grads"), atol=1e-4)
    assert_close({key: outputs[key] for key in expected}, expected, atol=1e-4)


@pytest.mark.parametrize("name", cases("models"))
def test_initial_distributions_match(name):
    case = Case(name)
    weights = abstract_program(task_config(case.description)).weights
    expected = json.loads((case.folder / "init.json").read_text())
    assert {path: list(weight.shape) for path, weight in weights.items()} == {
        p: e["shape"] for p, e in expected.items()
    }
    for path, weight in weights.items():
        init, fans = weight.hparams.init, weight.hparams.fans
        assert dataclasses.astuple(init) == (expected[path]["method"], pytest.approx(expected[path]["scale"])), path
        sample = np.asarray(init.sample(jax.random.key(0), fans._replace(shape=(20_000,)), np.float32), float)
        assert sample.std() == pytest.approx(expected[path].get("std", 0), rel=0.02, abs=1e-7), path
        assert sample.mean() == pytest.approx(expected[path].get("constant", 0), abs=0.03 * sample.std() + 1e-7), path


@pytest.mark.parametrize("name", SHARDINGS)
def test_sharding_matches(name):
    expected, config = SHARDINGS[name], task_config(SHARDINGS[name])
    weights = abstract_program(config).weights
    assert (
        as_json({path: {"shape": w.shape, "spec": list(w.spec)} for path, w in weights.items()}) == expected["params"]
    )
    assert as_json(config.train.inputs_split_mapping) == expected["inputs_split_mapping"]
    assert list(config.model.mesh_axis_names) == expected["mesh_axis_names"]
    for kind in ("weight", "activation"):
        mappings = {
            f"{path}.{entry}": value
            for path, node in configs_with_paths(config)
            if path.endswith(f"{kind}_split_dims_mapping")
            for entry, value in config_fields(node).items()
            if value is not None
        }
        assert as_json(mappings) == expected[f"{kind}s"]


@pytest.mark.parametrize("name", FULL_SIZES)
def test_full_size_shapes_match_with_no_further_setting(name):
    weights = abstract_program(task_config({"experiment": name, "knobs": {}})).weights
    assert {path: list(weight.shape) for path, weight in weights.items()} == FULL_SIZES[name]["params"]
    assert sum(weight.size for weight in weights.values()) == FULL_SIZES[name]["total"]
