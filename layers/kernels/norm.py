"""The arithmetic of layer and RMS norms, with a backward pass for a GPU that reads its operands only twice."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from rebec.core import hardware


def normalize(
    x: Float[Array, "... D"],
    scale: Array | None,
    *,
    centers: bool,
    epsilon: float,
    inner_dtype: DTypeLike,
    dtype: Any,
) -> Float[Array, "... D"]:
    """Returns x divided by its root mean square and multiplied by `scale`. With `centers`, the mean is removed first.

    The division is done in `inner_dtype`, and the scaling in `dtype`.
    """
    is_narrow = x.dtype.itemsize < 4  # The backward pass takes the variance from raw moments, which needs spare bits.
    if scale is not None and is_narrow and hardware.current().platform == "gpu":
        return _two_pass(centers, epsilon, inner_dtype, dtype, x, scale)
    return _plain(centers, epsilon, inner_dtype, dtype, x, scale)


def _plain(
    centers: bool, epsilon: float, inner_dtype: DTypeLike, dtype: DTypeLike, x: Array, scale: Array | None
) -> Array:
    x = x.astype(inner_dtype)
    if centers:
        x = x - _mean(x)
    x = (x * jax.lax.rsqrt(_mean(jnp.square(x)) + epsilon)).astype(dtype)
    return x if scale is None else x * scale


def _forward(
    centers: bool, epsilon: float, inner_dtype: DTypeLike, dtype: DTypeLike, x: Array, scale: Array
) -> tuple[Array, tuple[Array, Array]]:
    return _plain(centers, epsilon, inner_dtype, dtype, x, scale), (x, scale)


def _backward(
    centers: bool, epsilon: float, inner_dtype: DTypeLike, dtype: DTypeLike, saved: tuple[Array, Array], grad: Array
) -> tuple[Array, Array]:
    """Returns the gradients of x and the scale. One pass takes four independent means, and a second uses them.

    With autodiff, each mean waits for the one before, and XLA stores grad · normed only to sum it.
    """
    inputs, scale = saved
    # Without the barrier, XLA would reuse the forward pass's means, and split that pass into three to store them.
    x = jax.lax.optimization_barrier(inputs).astype(jnp.float32)
    grad = grad.astype(jnp.float32)
    scaled = grad * scale
    x_mean, scaled_mean = (_mean(x), _mean(scaled)) if centers else (0.0, 0.0)
    variance = jnp.maximum(_mean(x * x) - x_mean**2, 0)
    covariance = _mean(scaled * x) - scaled_mean * x_mean

    inverse = jax.lax.rsqrt(variance + epsilon)
    normed = (x - x_mean) * inverse
    x_grad = (scaled - scaled_mean - normed * (covariance * inverse)) * inverse
    scale_grad = jnp.sum(grad * normed, axis=tuple(range(x.ndim - 1)))
    return x_grad.astype(inputs.dtype), scale_grad.astype(scale.dtype)


def _mean(x: Array) -> Array:
    return x.mean(axis=-1, keepdims=True)


_two_pass = jax.custom_vjp(_plain, nondiff_argnums=(0, 1, 2, 3))
_two_pass.defvjp(_forward, _backward)
