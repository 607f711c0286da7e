"""Finds out how an Optax rule behaves, from three steps on tiny stand-ins for the weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import ArrayLike, PyTree

from rebec.layers.weights import Weight
from rebec.trainer.optimizers import trees

_RATE = 0.5
_LONGEST_SIDE = 3


class Behaviour(NamedTuple):
    """The properties of an Optax rule that the trainer must respect."""

    follows_schedule: bool = True  # False if the rule reads only its first rate, as rprop does.
    starts_from_zero: bool = True  # False if a first rate of 0 gives NaN, as in prodigy.
    couples_weights: bool = False  # True if the rule takes statistics over all weights, as prodigy does.


def behaviour_of(
    rule_at: Callable[[ArrayLike], optax.GradientTransformation], weights: Mapping[str, Weight]
) -> Behaviour:
    """Returns how an Optax optimizer behaves, by changing its rates and gradients and comparing the updates.

    `rule_at(learning_rate)` must return that optimizer, as a transformation of flat dicts.
    """

    @jax.jit
    def run(initial_rate: ArrayLike, rates: ArrayLike, grads: PyTree) -> PyTree:
        def step(carry: PyTree, rate: ArrayLike) -> PyTree:
            params, state = carry
            updates, state = rule_at(rate).update(grads, state, params)
            return (optax.apply_updates(params, updates), state), updates

        params = optax.tree.scale(0.01, grads)  # With small weights, a cautious first step survives rounding.
        (_, state), updates = jax.lax.scan(step, (params, rule_at(initial_rate).init(params)), rates)
        return updates, state

    def outcome(grads: PyTree, initial_rate: float = _RATE, rates: Sequence[float] = (_RATE,) * 3) -> PyTree:
        """Returns the updates of three steps, and the final state."""
        return jax.device_get(run(np.float32(initial_rate), np.array(rates, np.float32), grads))

    random = np.random.default_rng(0)
    shapes = {path: [min(side, _LONGEST_SIDE) for side in weight.hparams.shape] for path, weight in weights.items()}
    grads = {path: np.float32(random.uniform(0.5, 1, shape)) for path, shape in shapes.items()}
    changed = set(list(grads)[::2])
    baseline = outcome(grads)
    disturbed = outcome({path: -3 * grad if path in changed else grad for path, grad in grads.items()})
    updates, _ = baseline
    with_lower_initial_rate, _ = outcome(grads, initial_rate=_RATE / 2)
    with_lower_rates, _ = outcome(grads, rates=[_RATE / 2] * 3)
    with_zero_first_rate, _ = outcome(grads, initial_rate=0, rates=[0, _RATE, _RATE])
    reads_initial_rate = bool(_differing(updates, with_lower_initial_rate))
    reads_later_rates = bool(_differing(updates, with_lower_rates))
    return Behaviour(
        follows_schedule=reads_later_rates or not reads_initial_rate,  # A rule may make its first update later.
        starts_from_zero=_is_finite(with_zero_first_rate) or not _is_finite(updates),
        couples_weights=any(trees.weight_at(keys, grads) not in changed for keys in _differing(baseline, disturbed)),
    )


def _differing(tree: PyTree, other: PyTree) -> list[trees.KeyPath]:
    """Returns the key paths of the leaves that are not bit-identical in the two trees."""
    pairs = zip(jax.tree.leaves_with_path(tree), jax.tree.leaves(other), strict=True)
    return [keys for (keys, x), y in pairs if x.tobytes() != y.tobytes()]


def _is_finite(tree: PyTree) -> bool:
    return all(np.isfinite(x).all() for x in jax.tree.leaves(tree))
