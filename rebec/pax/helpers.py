"""Small functions that Pax's layers call. B: batch, T: queries, S: keys, D: model width.

A mask here is additive: it is 0 where attention is allowed, and a large negative number elsewhere.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from rebec.core.errors import ConfigError


def get_large_negative_number(dtype: DTypeLike = jnp.float32) -> Array:
    """Returns -0.7 times the dtype's maximum."""
    limits = jnp.finfo(dtype) if jnp.issubdtype(dtype, jnp.inexact) else jnp.iinfo(dtype)
    return jnp.asarray(-0.7 * float(limits.max), dtype)


def apply_mask_to_logits(logits: Array, mask: ArrayLike) -> Array:
    """Replaces the logits that the mask hides by the large negative number."""
    hidden = get_large_negative_number(logits.dtype)
    return jnp.where(jnp.asarray(mask) >= hidden / 2, logits, hidden)


def _hiding(is_hidden: ArrayLike, dtype: DTypeLike) -> Array:
    return jnp.where(is_hidden, get_large_negative_number(dtype), 0)


def convert_paddings_to_mask(paddings: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """Takes paddings [B, S], and returns the mask [B, 1, 1, S] that hides padded keys."""
    return _hiding(paddings[:, None, None, :] != 0, dtype)


def causal_mask(input_t: Array) -> Array:
    """Takes inputs [B, T, D], and returns the mask [1, 1, T, T] that hides later keys, in their dtype."""
    return _hiding(~jnp.tri(input_t.shape[1], dtype=bool), input_t.dtype)[None, None]


def segment_mask(segment_ids: Array, source_segment_ids: Array | None = None, dtype: DTypeLike = jnp.float32) -> Array:
    """Takes ids [B, T] and [B, S], and returns the mask [B, 1, T, S] that hides the keys of other segments."""
    key_ids = segment_ids if source_segment_ids is None else source_segment_ids
    return _hiding(segment_ids[:, None, :, None] != key_ids[:, None, None, :], dtype)


def causal_segment_mask(
    segment_ids: Array, dtype: DTypeLike = jnp.float32, causal_attention_mask: Array | None = None
) -> Array:
    """Returns the mask that hides other segments and later keys, except keys where `causal_attention_mask` is 0."""
    is_hidden = ~jnp.tri(segment_ids.shape[1], dtype=bool)
    if causal_attention_mask is not None:
        is_hidden &= causal_attention_mask[:, None, None, :] != 0
    return jnp.minimum(segment_mask(segment_ids, dtype=dtype), _hiding(is_hidden, dtype))


def merge_masks(a: Array, b: Array) -> Array:
    """Returns the mask that hides what either does. If only one has a single row, it also hides its keys as queries."""
    if a.shape[-2] == b.shape[-2]:
        return jnp.minimum(a, b)
    row, other = (a, b) if a.shape[-2] == 1 else (b, a)
    return jnp.minimum(jnp.minimum(row, jnp.swapaxes(row, -1, -2)), other)


def assert_has_shape(t: Array, shape: Sequence[int]) -> None:
    """Raises a ValueError unless the array has this shape, in which -1 matches any size."""
    if t.ndim != len(shape) or any(wanted not in (-1, size) for size, wanted in zip(t.shape, shape, strict=True)):
        raise ConfigError(f"An array has the shape {list(t.shape)}, but must have {list(shape)}.")


def merge_weights(per_token_weights: Array, per_example_weights: Array) -> Array:
    """Multiplies each row of the weights [B, T] by its entry in the weights [B]."""
    return per_token_weights * per_example_weights[:, None]
