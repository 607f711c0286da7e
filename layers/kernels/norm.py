"""The arithmetic of layer and RMS norms, with a backward pass for a GPU that reads its operands only twice."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rebec.core import hardware


def normalize(
    x: Float[Array, "... D"], scale: Array | None, *, centers: bool, epsilon: float, inner_dtype: Any, dtype: Any
) -> Float[Array, "... D"]:
    """Divides x, less its mean if `centers`, by its root mean square in `inner_dtype`, then scales it in `dtype`."""
    is_narrow = x.dtype.itemsize < 4  # The backward pass takes the variance from raw moments, which needs spare bits.
    function = _two_pass if scale is not None and is_narrow and hardware.current().platform == "gpu" else _plain
    return function(centers, epsilon, inner_dtype, dtype, x, scale)


def _plain(centers: bool, epsilon: float, inner_dtype: Any, dtype: Any, x: Array, scale: Array | None) -> Array:
    x = x.astype(inner_dtype)
    x = x - _mean(x) if centers else x
    x = (x * jax.lax.rsqrt(_mean(jnp.square(x)) + epsilon)).astype(dtype)
    return x if scale is None else x * scale


def _forward(*args: Any) -> tuple[Array, Any]:
    return _plain(*args), args[-2:]


def _backward(centers: bool, epsilon: float, inner_dtype: Any, dtype: Any, kept: Any, grad: Array) -> Any:
    """One pass takes four independent means of each row. A second gives both gradients.

    With autodiff, each mean waits for the one before, and XLA stores grad · normed only to sum it.
    """
    inputs, scale = kept
    # Without the barrier, XLA would reuse the forward pass's means, and split that pass into three to store them.
    x, grad = jax.lax.optimization_barrier(inputs).astype(jnp.float32), grad.astype(jnp.float32)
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
