"""Fused attention for Hopper GPUs, with a logit cap and packed segments.

Three Mosaic GPU kernels compute the output, the query's gradient, and the key's and value's. None visits a block
outside its segments, and each result is summed by one warpgroup in one order, so reruns are bit-identical.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from rebec.layers.kernels.flash import passes
from rebec.layers.kernels.flash.blocks import TILE

OLDEST_JAX = (0, 11, 2)


def unsupported(dtype: jax.typing.DTypeLike, head_dims: int, compute_capability: str) -> str | None:
    """Why the kernel cannot serve this case, or None if it can."""
    if compute_capability != "9.0":
        return f"it needs a Hopper GPU (compute capability 9.0), not {compute_capability}"
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16, not {jnp.dtype(dtype).name}"
    if head_dims not in (64, 128):
        return f"it needs heads of 64 or 128, not {head_dims}"
    if jax.__version_info__ < OLDEST_JAX:
        return f"it needs jax {'.'.join(map(str, OLDEST_JAX))} or later, not {jax.__version__}"
    return None


# The jit lets all the layers of a model share one tracing and one lowering of each kernel.
@functools.partial(jax.jit, static_argnames=("causal", "cap"))
def flash_attention(
    query: Float[Array, "B T N H"],
    key: Float[Array, "B T K H"],
    value: Float[Array, "B T K H"],
    segment_ids: Int[Array, "B T"],
    *,
    causal: bool,
    cap: float | None,
) -> Float[Array, "B T N H"]:
    """Attends with logits `cap * tanh(query . key / cap)`, so the query must be scaled already.

    Token t sees token s if their ids are equal, and s <= t if `causal`. Any ids will do, but work is skipped best
    when they rise along the row and end in zeros. Each run of N / K query heads shares one key and value head.
    """
    batch, length, heads, head_dims = query.shape
    kv_heads = key.shape[2]
    if heads % kv_heads or not key.shape == value.shape == (batch, length, kv_heads, head_dims):
        raise ValueError(
            f"Key {key.shape} and value {value.shape} must match query {query.shape}, "
            "but for a number of heads that divides the query's."
        )
    ids = segment_ids.astype(jnp.int32)
    if extra := -length % TILE:
        query, key, value = (jnp.pad(x, [(0, 0), (0, extra), (0, 0), (0, 0)]) for x in (query, key, value))
        ids = jax.vmap(lambda row: jnp.append(row, jnp.full(extra, _unused_id(row))))(ids)
    return _attend(query, key, value, ids, causal, cap)[:, :length]


def _unused_id(ids: Int[Array, " T"]) -> Int[Array, ""]:
    """The least positive id that the row lacks."""
    taken = jnp.zeros(len(ids) + 2, bool).at[ids].set(True, mode="drop")
    return (1 + taken[1:].argmin()).astype(ids.dtype)


def _vmap_as_batch(kernel: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Makes `vmap` lengthen the batch. Pallas would launch copies of the kernel, which would share one job queue."""
    mappable = jax.custom_batching.custom_vmap(lambda *arrays: kernel(*arrays, **options))

    @mappable.def_vmap
    def _(size: int, mapped: list[bool], *arrays: Array) -> tuple[Any, Any]:
        stacks = (x if is_mapped else jax.lax.broadcast(x, [size]) for x, is_mapped in zip(arrays, mapped, strict=True))
        results = mappable(*(jax.lax.collapse(x, 0, 2) for x in stacks))
        return tuple(x.reshape(size, -1, *x.shape[1:]) for x in results), (True,) * len(results)

    return mappable


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _attend(query: Array, key: Array, value: Array, ids: Array, causal: bool, cap: float | None) -> Array:
    return _forward(query, key, value, ids, causal, cap)[0]


def _forward(query: Array, key: Array, value: Array, ids: Array, causal: bool, cap: float | None) -> tuple[Array, Any]:
    output, log_total = _vmap_as_batch(passes.forward, causal=causal, cap=cap)(query, key, value, ids)
    return output, (query, key, value, ids, output, log_total)


def _backward(causal: bool, cap: float | None, saved: tuple[Array, ...], d_output: Array) -> tuple[Array | None, ...]:
    return *_vmap_as_batch(passes.backward, causal=causal, cap=cap)(*saved, d_output), None


_attend.defvjp(_forward, _backward)
