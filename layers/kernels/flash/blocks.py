"""Finds the blocks of the attention matrix that hold a visible pair, and orders the tiles by their cost.

A *strip* is the 64 tokens that one warpgroup owns, and a *tile* is the strips that share a multiprocessor.
A strip sweeps over *blocks* of tokens on the other side of the matrix.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from rebec.layers.masks import may_share_a_segment

STRIP = 64  # The height of Hopper's matrix instruction.
STRIPS_PER_TILE = 2
TILE = STRIP * STRIPS_PER_TILE


class Bounds(NamedTuple):
    """Each strip sees nothing outside blocks [first, stop), and everything inside [whole_first, whole_stop)."""

    first: Int[Array, "B strips"]
    stop: Int[Array, "B strips"]
    whole_first: Int[Array, "B strips"]
    whole_stop: Int[Array, "B strips"]


def block_bounds(segment_ids: Int[Array, "B T"], block: int, *, causal: bool, strips_are_keys: bool) -> Bounds:
    """For each strip of 64 tokens, returns which blocks of `block` tokens it sees, and which need no mask.

    Strips are queries and blocks are keys, or the reverse with `strips_are_keys`. The bounds are safe for any ids, and
    tight for ids that rise along the row and end in padding.
    """
    batch, length = segment_ids.shape
    strip_ids = segment_ids.reshape(batch, -1, 1, STRIP)
    block_ids = segment_ids.reshape(batch, 1, -1, block)
    any_visible = may_share_a_segment(strip_ids, block_ids)
    all_visible = (strip_ids.min(-1) == block_ids.max(-1)) & (block_ids.min(-1) == strip_ids.max(-1))
    if causal:
        strip_start = jnp.arange(0, length, STRIP)[:, None]
        block_start = jnp.arange(0, length, block)
        strip_span = (strip_start, strip_start + STRIP - 1)
        block_span = (block_start, block_start + block - 1)
        queries, keys = (block_span, strip_span) if strips_are_keys else (strip_span, block_span)
        any_visible &= keys[0] <= queries[1]
        all_visible &= keys[1] <= queries[0]
    whole_first, whole_stop = _span(all_visible)
    unbroken = all_visible.sum(-1) == whole_stop - whole_first
    return Bounds(*_span(any_visible), whole_first, jnp.where(unbroken, whole_stop, 0))


def tiles_by_cost(bounds: Bounds) -> Int[Array, " tiles"]:
    """Returns the indices of the flattened batch's tiles, from the most blocks to the fewest."""
    negated_costs = (bounds.first - bounds.stop).reshape(-1, STRIPS_PER_TILE).sum(-1)
    return jnp.argsort(negated_costs).astype(jnp.int32)


def _span(marked: Bool[Array, "*rows blocks"]) -> tuple[Int[Array, "*rows"], Int[Array, "*rows"]]:
    """Returns the smallest range [first, stop) that covers each row's marked blocks."""
    index = jnp.arange(marked.shape[-1], dtype=jnp.int32)
    return jnp.where(marked, index, len(index)).min(-1), jnp.where(marked, index + 1, 0).max(-1)
