"""Schedules, optimizers and whole steps give the numbers that were recorded from Pax."""

import functools
import json

import jax
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec

import rebec
from rebec.layers.weights import Weight, WeightHParams
from rebec.trainer import schedules
from rebec.trainer.program import Program
from support import REFERENCE, Case, assert_close, cases, mesh, nested, weights_in


@pytest.mark.parametrize("case", json.loads((REFERENCE / "schedules.json").read_text()), ids=lambda c: c["schedule"])
def test_schedule_matches(case):
    schedule = rebec.instantiate(getattr(schedules, case["schedule"]).HParams(**case["args"]))
    values = jax.vmap(schedule.value_at)(np.array(case["steps"]))
    np.testing.assert_allclose(values, case["values"], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", cases("optimizers"))
def test_optimizer_matches(name):
    case = Case(name)
    learner, params = case.task().train.learner, case.under("params")
    weights = {p: Weight(p, WeightHParams(x.shape), (), PartitionSpec(), "params", (p,)) for p, x in params.items()}
    state, update = learner.transformation(weights).init(params), jax.jit(functools.partial(learner.update, weights))
    for step, grad_norm in enumerate(case.arrays["grad_norms"]):
        new_params, state, figures = update(params, case.under(f"grads/{step}"), state)
        may_flip_a_code = "adafactor" in name and step > 3
        assert_close(
            optax.tree.sub(new_params, params), case.under(f"updates/{step}"), 4e-4 if may_flip_a_code else 1e-6
        )
        assert figures["grad_norm"] == pytest.approx(grad_norm, rel=1e-5)
        params = new_params
    assert_close(params, case.under("final_params"), atol=4e-4 if "adafactor" in name else 2e-6)
    if "adafactor" in name:
        codes = optax.tree.get(state, "momentum")["large_matrix"]["code"]
        assert codes.dtype == np.int8
        assert np.mean(codes == case.arrays["final_state/m/large_matrix"]) > 0.999


@pytest.mark.parametrize("name", cases("training"))
def test_training_matches(name):
    case = Case(name)
    program = Program(case.task(), mesh(1, 1, 1), case.batch())
    state = program.initial_state(jax.device_put(case.under("params"), program.state_shardings.weights))
    history = []
    for step in range(len(case.arrays["losses"])):
        state, figures = program.train_step(state, program.model.put(case.batch(f"batches/{step}")))
        history.append(figures)
    is_int8 = "adafactor" in name and "float_momentum" not in name
    for figure, key in {"loss": "losses", "learning_rate": "learning_rates", "grad_norm": "grad_norms"}.items():
        np.testing.assert_allclose(
            [figures[figure] for figures in history], case.arrays[key], rtol=2e-4 if is_int8 else 2e-5
        )
    assert_close(state.weights, case.under("final_params"), atol=1e-3 if is_int8 else 1e-4)


@pytest.mark.parametrize("name", ["checkpoint", "checkpoint-pmap"])
def test_pax_checkpoint_gives_its_weights_and_its_loss(name):
    case = Case(name)
    weights = weights_in(str(case.folder))
    assert_close(weights, case.under("params"), atol=0)
    metrics, _ = jax.jit(case.task().model.apply)({"params": nested(weights)}, case.batch())
    assert metrics["total_loss"][0] == pytest.approx(case.arrays["out/total_loss"], abs=1e-5)
