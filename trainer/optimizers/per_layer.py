"""Runs an optimizer on each slice of stacked weights, so that stacking layers does not change their updates."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from rebec.layers.weights import Weight


def per_layer(optimizer: optax.GradientTransformation, weights: Mapping[str, Weight]) -> optax.GradientTransformation:
    """Returns `optimizer` mapped over the stacked dimensions, with one state for each shape of stack."""
    groups: dict[str, dict[str, Weight]] = {}
    for path, weight in weights.items():
        name = "x".join(map(str, weight.stack_shape)) or "unstacked"
        groups.setdefault(name, {})[path] = weight

    def over_slices(fn: Callable[..., PyTree], group: dict[str, Weight]) -> Callable[..., PyTree]:
        for _ in next(iter(group.values())).stack:
            fn = jax.vmap(fn)
        return fn

    def select(arrays: PyTree, group: dict[str, Weight]) -> dict[str, PyTree]:
        return {path: arrays[path] for path in group}

    def init(params: PyTree) -> PyTree:
        # The state is float32, whatever dtype the weights are stored in.
        params = jax.tree.map(jnp.float32, params)
        return {name: over_slices(optimizer.init, group)(select(params, group)) for name, group in groups.items()}

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        updates, new_state = {}, {}
        for name, group in groups.items():
            run = over_slices(optimizer.update, group)
            group_updates, new_state[name] = run(select(grads, group), state[name], select(params, group))
            updates.update(group_updates)
        return updates, new_state

    return optax.GradientTransformation(init, update)
