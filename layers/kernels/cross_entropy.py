"""Cross-entropy and argmax, computed in few passes over the logits. V: classes."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from rebec.core import hardware, sharding
from rebec.layers.kernels.plain import soft_cap

_SAFE_EXPONENT = 60  # Float32 holds the sum of 10^12 terms of exp(60), and exp(-60) to full precision.
_BLOCK = 128  # The number of classes in each block that `argmax` searches.


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def cross_entropy(
    logits: Float[Array, "... V"], labels: Int[Array, "..."], off_label: float, cap: float | None
) -> Float[Array, "..."]:
    """Returns -Σ targets · log_softmax(soft_cap(logits)), in float32.

    `off_label` is the target of every class but the label, for label smoothing. A label out of range matches no class.
    """
    return _forward(logits, labels, off_label, cap).loss


class _Forward(NamedTuple):
    loss: Float[Array, "..."]
    shift: Float[Array, "... 1"] | float  # What was subtracted from the logits, so that their exponentials stay finite.
    log_sum: Float[Array, "... 1"]  # log Σ exp(logits - shift).
    target_sum: Float[Array, "... 1"]


def _forward(logits: Array, labels: Array, off_label: float, cap: float | None) -> _Forward:
    classes = logits.shape[-1]
    labels = labels[..., None]
    capped = _capped(logits, cap)
    shift, total = _sum_of_exponentials(capped, cap)
    log_sum = jnp.log(total)
    on_label = jnp.where((labels >= 0) & (labels < classes), 1 - off_label * classes, 0)
    picked = _capped(jnp.take_along_axis(logits, labels, axis=-1, mode="clip"), cap)
    loss = -on_label * (picked - shift - log_sum)
    if off_label:
        loss += off_label * (classes * log_sum - (capped - shift).sum(axis=-1, keepdims=True))
    return _Forward(loss[..., 0], shift, log_sum, on_label + off_label * classes)


@cross_entropy.defjvp
def _jvp(
    off_label: float, cap: float | None, primals: Sequence[Array], tangents: Sequence[Array]
) -> tuple[Array, Array]:
    """Computes the slope, softmax - targets, in one pass. Autodiff would keep the exponentials and sum them again."""
    logits, labels = primals
    classes = logits.shape[-1]
    forward = _forward(logits, labels, off_label, cap)
    if hardware.current().platform == "gpu":
        # On a GPU, capping the logits again costs less than storing the capped logits.
        logits = jax.lax.optimization_barrier(logits)
    capped, capped_tangent = jax.jvp(lambda x: _capped(x, cap), (logits,), (tangents[0],))
    targets = jnp.where(jax.nn.one_hot(labels, classes, dtype=bool), 1 - off_label * (classes - 1), off_label)
    slope = forward.target_sum * jnp.exp(capped - forward.shift - forward.log_sum) - targets
    return forward.loss, jnp.sum(slope * capped_tangent, axis=-1)


def _sum_of_exponentials(capped: Array, cap: float | None) -> tuple[Array | float, Array]:
    """Returns a shift that keeps the sum finite, and Σ exp(capped - shift). A GPU finds both in one pass."""
    if cap and 0 < cap <= _SAFE_EXPONENT:
        return 0.0, jnp.exp(capped).sum(axis=-1, keepdims=True)
    if hardware.current().platform != "gpu":
        shift = jax.lax.stop_gradient(capped).max(axis=-1, keepdims=True)
        return shift, jnp.exp(capped - shift).sum(axis=-1, keepdims=True)

    def merge(first: Sequence[Array], second: Sequence[Array]) -> Sequence[Array]:
        """Merges two pairs of a maximum and a sum shifted by it, by rescaling the sum with the lower maximum."""
        (a, a_sum), (b, b_sum) = first, second
        factor = jnp.exp(-jnp.abs(a - b))
        return jnp.maximum(a, b), jnp.where(a > b, a_sum + factor * b_sum, b_sum + factor * a_sum)

    lowest = jnp.finfo(jnp.float32).min  # With infinities, a - b could be NaN.
    terms = jnp.maximum(capped, lowest), jnp.ones_like(capped)
    shift, total = jax.lax.reduce(terms, (lowest, jnp.float32(0)), merge, (capped.ndim - 1,))
    return shift[..., None], total[..., None]


def _capped(logits: Array, cap: float | None) -> Array:
    return soft_cap(logits, cap).astype(jnp.float32)


def argmax(logits: Float[Array, "... V"]) -> Int[Array, "..."]:
    """Returns the class with the largest logit.

    On a CPU, XLA vectorises a maximum but not an argmax, so only the block that holds the maximum is searched.
    """
    *rows, classes = logits.shape
    if hardware.current().platform != "cpu" or sharding.current_mesh().size > 1 or classes <= _BLOCK:
        return logits.argmax(axis=-1)
    padding = [(0, 0)] * len(rows) + [(0, -classes % _BLOCK)]
    blocks = jnp.pad(jax.lax.stop_gradient(logits), padding, constant_values=-jnp.inf).reshape(*rows, -1, _BLOCK)
    best = blocks.max(axis=-1).argmax(axis=-1)
    block = jnp.take_along_axis(blocks, best[..., None, None], axis=-2, mode="clip")[..., 0, :]
    return best * _BLOCK + block.argmax(axis=-1)
