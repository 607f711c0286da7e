"""Sums and maps over the sequence in chunks, so that their large intermediate arrays never exist whole."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from rebec.core import hardware, sharding

_CPU_BUDGET, ACCELERATOR_BUDGET = 2**22, 2**28  # Numbers in a device's chunk: for a CPU's cache, a GPU's memory.

# (weights, inputs [B, T, ...], constants [B, T, ...]) -> (a sum over positions, results [B, T, ...] with no gradient)
Summand = Callable[[Any, Any, Any], tuple[Array, Any]]


def chunk_length(rows: int, width: int, input_width: int) -> int:
    """How many positions a chunk may have, if a matmul widens each position of each row to `width` numbers."""
    budget = ACCELERATOR_BUDGET
    if hardware.current().platform == "cpu":
        # Each chunk streams the weight and the sum of its gradients, so it should be no smaller than they are.
        budget = max(_CPU_BUDGET, input_width * width)
    return max(1, budget * max(1, sharding.current_mesh().size) // (rows * width))


def sum_in_chunks(summand: Summand, weights: Any, inputs: Any, constants: Any, max_length: int) -> tuple[Array, Any]:
    """Equals `summand(weights, inputs, constants)`, provided that positions that hold only zeros add nothing.

    The intermediate arrays are neither kept for the backward pass nor computed twice.
    """
    length = jax.tree.leaves(inputs)[0].shape[1]
    total, results = _summed(summand, weights, *jax.tree.map(lambda x: _split(x, max_length), (inputs, constants)))
    return total, jax.tree.map(lambda x: _join(x, length), results)


def map_in_chunks(function: Callable[..., Array], *inputs: Array, max_length: int) -> Array:
    """Equals `function(*inputs)` on arrays [B, T, ...], provided that it treats each position alone.

    Each position may get a different cotangent, so the backward pass has to compute each chunk again.
    """
    recomputed = jax.checkpoint(function, prevent_cse=False)  # The loop already keeps the two passes apart.
    results = jax.lax.map(lambda chunk: recomputed(*chunk), [_split(x, max_length) for x in inputs])
    return _join(results, inputs[0].shape[1])


def _split(x: Array, max_length: int) -> Array:
    """Turns [B, T, ...] into [chunks, B, positions, ...], with zeros to fill the last chunk."""
    length = x.shape[1]
    count = math.ceil(length / max_length)
    x = jnp.pad(x, [(0, 0), (0, -length % count), *[(0, 0)] * (x.ndim - 2)])
    return x.reshape(x.shape[0], count, -1, *x.shape[2:]).swapaxes(0, 1)


def _join(x: Array, length: int) -> Array:
    return x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])[:, :length]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summed(summand: Summand, weights: Any, inputs: Any, constants: Any) -> tuple[Array, Any]:
    totals, results = jax.lax.map(lambda chunk: summand(weights, *chunk), (inputs, constants))
    return totals.sum(), results


def _summed_forward(summand: Summand, weights: Any, inputs: Any, constants: Any) -> tuple[Any, Any]:
    """The sum is a scalar, so its gradient is known up to a factor, and each chunk's can be taken at once."""

    def add_chunk(weight_grads: Any, chunk: Any) -> tuple[Any, Any]:
        (total, results), grads = jax.value_and_grad(summand, argnums=(0, 1), has_aux=True)(weights, *chunk)
        return jax.tree.map(jnp.add, weight_grads, grads[0]), (total, results, grads[1])

    zeros = jax.tree.map(jnp.zeros_like, weights)
    weight_grads, (totals, results, input_grads) = jax.lax.scan(add_chunk, zeros, (inputs, constants))
    return (totals.sum(), results), (weight_grads, input_grads)


def _summed_backward(summand: Summand, grads: Any, cotangents: Any) -> tuple[Any, Any, None]:
    weight_grads, input_grads = jax.tree.map(lambda grad: (grad * cotangents[0]).astype(grad.dtype), grads)
    return weight_grads, input_grads, None


_summed.defvjp(_summed_forward, _summed_backward)
