"""Runs an optimizer on each slice of stacked weights, so that stacking layers does not change their updates."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from rebec.layers.weights import Weight


def per_layer(optimizer: optax.GradientTransformation, weights: Mapping[str, Weight]) -> optax.GradientTransformation:
    groups: dict[str, dict[str, Weight]] = {}
    for path, weight in weights.items():
        groups.setdefault("x".join(map(str, weight.stack_shape)) or "unstacked", {})[path] = weight

    def over_slices(fn: Any, group: dict[str, Weight]) -> Any:
        for _ in next(iter(group.values())).stack:
            fn = jax.vmap(fn)
        return fn

    def part(arrays: Any, group: dict[str, Weight]) -> dict[str, Any]:
        return {path: arrays[path] for path in group}

    def init(params: Any) -> Any:
        # In float32, whatever the weights are stored in.
        params = jax.tree.map(jnp.float32, params)
        return {name: over_slices(optimizer.init, group)(part(params, group)) for name, group in groups.items()}

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, new_state = {}, {}
        for name, group in groups.items():
            run = over_slices(optimizer.update, group)
            some, new_state[name] = run(part(grads, group), state[name], part(params, group))
            updates.update(some)
        return updates, new_state

    return optax.GradientTransformation(init, update)
