"""The two parts of Pax's Adafactor that Optax lacks.

Statistics keep a reduced dimension with size 1, so that they broadcast, and are split like their weight.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

_Axes = tuple[int, int] | None


class SecondMoments(NamedTuple):
    steps: Array
    moments: Any  # For each weight: {"rows": ..., "columns": ...} if it is factored, else {"all": ...}.


def scale_by_factored_rms(
    decay: Callable[[Array], Array], factored_axes: Callable[[tuple[int, ...]], _Axes], epsilon: float
) -> optax.GradientTransformation:
    """Divides by the root of a running mean of g², which for a matrix is kept only by row and by column."""

    def statistics(square: Array) -> dict[str, Array]:
        if (axes := factored_axes(square.shape)) is None:
            return {"all": square}
        return {"rows": square.mean(axes[0], keepdims=True), "columns": square.mean(axes[1], keepdims=True)}

    def scaled(grad: Array, moments: dict[str, Array]) -> Array:
        if (axes := factored_axes(grad.shape)) is None:
            return grad * jax.lax.rsqrt(moments["all"])
        last_axis = max(set(range(grad.ndim)) - {axes[0]})
        rows = moments["rows"] / moments["rows"].mean(last_axis, keepdims=True)
        # Two roots, because where the gradient is zero the product of the two would underflow.
        return grad * jax.lax.rsqrt(rows) * jax.lax.rsqrt(moments["columns"])

    def init(params: Any) -> SecondMoments:
        moments = _zeros(statistics, params)
        return SecondMoments(jnp.zeros((), jnp.int32), moments)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, SecondMoments]:
        rate = decay(state.steps.astype(jnp.float32) + 1)
        fresh = jax.tree.map(lambda grad: statistics(jnp.square(grad) + epsilon), grads)
        moments = jax.tree.map(lambda old, new: rate * old + (1 - rate) * new, state.moments, fresh)
        return jax.tree.map(scaled, grads, moments), SecondMoments(state.steps + 1, moments)

    return optax.GradientTransformation(init, update)


class Momentum(NamedTuple):
    momentum: Any  # For each weight: {"code": ..., "scale": ...} if it is quantized, else {"code": ...}.


def stored_momentum(beta: float, dtype: Any) -> optax.GradientTransformation:
    """A running mean with no bias correction, kept in `dtype`. The step itself uses the mean before rounding."""

    def encode(x: Array) -> dict[str, Array]:
        if x.ndim == 0 or not jnp.issubdtype(dtype, jnp.integer):
            return {"code": x.astype(dtype if x.ndim else jnp.float32)}
        scale = jnp.abs(x).max(axis=0, keepdims=True) / jnp.iinfo(dtype).max
        return {"code": jnp.round(x / jnp.where(scale > 0, scale, 1)).astype(dtype), "scale": scale}

    def mix(update: Array, stored: dict[str, Array]) -> Array:
        return beta * (stored["code"].astype(jnp.float32) * stored.get("scale", 1)) + (1 - beta) * update

    def init(params: Any) -> Momentum:
        return Momentum(_zeros(encode, params))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Momentum]:
        updates = jax.tree.map(mix, updates, state.momentum)
        return updates, Momentum(jax.tree.map(encode, updates))

    return optax.GradientTransformation(init, update)


def _zeros(slots: Callable[[Array], Any], params: Any) -> Any:
    """From shapes alone: XLA would reduce actual zeros while compiling, which takes seconds for each matrix."""
    shapes = jax.tree.map(lambda weight: jax.eval_shape(slots, jax.ShapeDtypeStruct(weight.shape, jnp.float32)), params)
    return jax.tree.map(jnp.zeros_like, shapes)
