"""Options of the learner that no recorded case reaches."""

import chex
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec

from rebec import ConfigError
from rebec.layers.weights import Weight, WeightHParams, WeightHParamsCollection
from rebec.trainer import Learner, optimizers, schedules

RANDOM = np.random.default_rng(0)
PARAMS = {"a/w": RANDOM.standard_normal((3, 4), np.float32), "norm/scale": RANDOM.standard_normal(4, np.float32)}
GRADS = {path: RANDOM.standard_normal(x.shape, np.float32) for path, x in PARAMS.items()}
MARKS = {"a/w": [], "norm/scale": [WeightHParamsCollection.SKIP_LP_REGULARIZATION]}
WEIGHTS = {
    path: Weight(path, WeightHParams(x.shape, collections=MARKS[path]), (), PartitionSpec(), "params", (path,))
    for path, x in PARAMS.items()
}


class Sgd(optimizers.BaseOptimizer):
    def descent(self):
        return optax.scale_by_schedule(self.get_learning_rate)


def learner(cls=Sgd, learner_fields=None, **fields):
    optimizer = cls(learning_rate=0.1, lr_schedule=schedules.Constant(), **fields)
    return Learner(optimizer=optimizer, loss_name="loss", **learner_fields or {})


def step(learner, grads=GRADS):
    params, _, _ = learner.update(WEIGHTS, PARAMS, grads, learner.transformation(WEIGHTS).init(PARAMS))
    return {path: PARAMS[path] - params[path] for path in PARAMS}


def rms(x):
    return np.sqrt(np.mean(x**2))


@pytest.mark.parametrize(
    ("field", "penalty"),
    [("l1_regularizer_weight", np.sign), ("l2_regularizer_weight", np.array), ("decoupled_weight_decay", np.array)],
)
def test_regularisers_spare_marked_weights(field, penalty):
    expected = {"a/w": 0.1 * (GRADS["a/w"] + 0.5 * penalty(PARAMS["a/w"])), "norm/scale": 0.1 * GRADS["norm/scale"]}
    chex.assert_trees_all_close(step(learner(**{field: 0.5})), expected, atol=1e-6)


def test_each_gradient_can_be_clipped_alone():
    for update in step(learner(clip_gradient_single_norm_to_value=0.5)).values():
        assert np.linalg.norm(update) == pytest.approx(0.05, rel=1e-4)


def test_adafactor_options():
    def adafactor(**fields):
        return step(learner(optimizers.ShardedAdafactor, decay_method="pow", decay_pow=0.8, **fields))

    signs = {path: 0.1 * np.sign(grad) for path, grad in GRADS.items()}
    chex.assert_trees_all_close(adafactor(sort_factored_second_moment_dims=True), signs, atol=1e-6)  # Too small.
    scaled = {path: signs[path] * rms(PARAMS[path]) for path in PARAMS}
    chex.assert_trees_all_close(adafactor(factored=False, multiply_by_parameter_scale=True), scaled, atol=1e-6)
    adapted = adafactor(factored=False, layerwise_adaptation=True, exclude_from_layerwise_adaptation=[".*norm"])
    chex.assert_trees_all_close(adapted, signs | {"a/w": scaled["a/w"]}, atol=1e-6)
    decayed = adafactor(factored=False, weight_decay={"params/": 1.0, ".*scale": 0.0})
    chex.assert_trees_all_close(decayed, signs | {"a/w": signs["a/w"] + 0.1 * PARAMS["a/w"]}, atol=1e-6)


@pytest.mark.parametrize(("bad", "limit"), [(np.nan, 0), (np.inf, 0), (100.0, 50)])
def test_a_bad_step_changes_nothing(bad, limit):
    adam = learner(optimizers.Adam, {"skip_step_gradient_norm_value": limit}, weight_decay=0.1)
    before = adam.update(WEIGHTS, PARAMS, GRADS, adam.transformation(WEIGHTS).init(PARAMS))
    after = adam.update(WEIGHTS, before[0], GRADS | {"norm/scale": np.float32([0, 0, bad, 0])}, before[1])
    chex.assert_trees_all_equal(after[:2], before[:2])
    assert after[2]["skipped"] and not before[2]["skipped"]


def test_patterns_freeze_weights_and_must_match():
    assert learner(learner_fields={"bprop_variable_exclusion": ".*/scale"}).frozen_paths(WEIGHTS) == {"norm/scale"}
    assert learner(learner_fields={"bprop_variable_inclusion": [".*/scale"]}).frozen_paths(WEIGHTS) == {"a/w"}
    with pytest.raises(ConfigError, match="'scale' matches no whole path"):
        learner(learner_fields={"bprop_variable_exclusion": "scale"}).frozen_paths(WEIGHTS)


def test_schedules_without_a_recorded_case():
    cosine = schedules.DelayedCosine(start=(2, 1.0), limit=(6, 0.0))
    pieces = schedules.PiecewiseSchedule(boundaries=[10], schedules=[schedules.Constant(value=3.0), cosine])
    assert [pieces.value_at(step) for step in (9, 10, 12, 14, 99)] == pytest.approx([3, 1, 1, 0.5, 0], abs=1e-6)
