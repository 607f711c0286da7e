"""Segment ids in the forms that fused kernels take. B: batch, T: length, N: heads, H: head width."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rebec.layers.kernels import blockwise
from rebec.layers.kernels.operands import Case, Operands
from rebec.layers.masks import AttentionMask

_LONGEST_DENSE_MASK = 32768  # At this length, a dense mask takes 2 GiB for each row.


def dense_mask_obstacle(case: Case) -> str | None:
    if case.length > _LONGEST_DENSE_MASK:
        return f"it needs a dense mask here, which is too large for rows of more than {_LONGEST_DENSE_MASK:,}"
    return None


def padded(operands: Operands, multiple: int) -> Operands:
    """Pads the rows to a multiple of `multiple` tokens. The padding gets a segment id that no token of its row has."""
    query, key, value, mask, _, _ = operands
    ids = mask.segments.astype(jnp.int32)
    if extra := -query.shape[1] % multiple:
        query, key, value = (jnp.pad(x, [(0, 0), (0, extra), (0, 0), (0, 0)]) for x in (query, key, value))
        ids = jax.vmap(lambda row: jnp.append(row, jnp.full(extra, _unused_id(row))))(ids)
    return Operands(query, key, value, mask.replace(segments=ids))


def run_starts(ids: Int[Array, "B T"]) -> Bool[Array, "B T"]:
    """Marks the first token of each run of equal ids."""
    return jnp.pad(ids[:, 1:] != ids[:, :-1], [(0, 0), (1, 0)], constant_values=True)


def visible_keys(mask: AttentionMask) -> tuple[Int[Array, "B T"], Int[Array, "B T"]]:
    """Returns the range [first, stop) of keys that each query sees. Each segment must be one run of equal ids."""
    length = mask.segments.shape[1]
    positions = jnp.arange(length)
    starts = run_starts(mask.segments)
    window = mask.window or length
    first = jax.lax.cummax(jnp.where(starts, positions, 0), axis=1)
    stop = jax.lax.cummin(jnp.where(jnp.roll(starts, -1, axis=1), positions + 1, length), axis=1, reverse=True)
    keys_ahead = 1 if mask.causal else window  # This counts the query's own position.
    return jnp.maximum(first, positions - window + 1), jnp.minimum(stop, positions + keys_ahead)


def by_runs(
    kernel: Callable[[Operands], Array], operands: Operands, case: Case, most_runs: int | None = None
) -> Float[Array, "B T N H"]:
    """Returns `kernel(operands)`, for an attention kernel that needs each segment's tokens to be contiguous.

    If a segment is not contiguous, or a row has more than `most_runs` of them, the blockwise kernel runs instead.
    """
    ids = operands.mask.segments
    runs = run_starts(ids).sum(axis=1)
    segments = run_starts(jnp.sort(ids)).sum(axis=1)
    fits = jnp.all((runs == segments) & (runs <= (most_runs or ids.shape[1])))
    return jax.lax.cond(fits, kernel, lambda operands: blockwise.attend(operands, case), operands)


def _unused_id(ids: Int[Array, " T"]) -> Int[Array, ""]:
    """Returns the smallest positive id that the row lacks."""
    taken = jnp.zeros(len(ids) + 2, bool).at[ids].set(True, mode="drop")
    return (1 + taken[1:].argmin()).astype(ids.dtype)
