"""Tokamax's fused attention, through its public function."""

import importlib.util

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

_BLOCK = 128


def unsupported(dtype: DTypeLike, head_dims: int, compute_capability: str) -> str | None:
    """Why the kernel cannot serve this case, or None if it can."""
    if float(compute_capability or 0) < 8:
        return f"it needs compute capability 8.0 or more, not {compute_capability}"
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"it needs bfloat16, not {jnp.dtype(dtype).name}"
    if head_dims not in (64, 128):
        return f"it needs heads of 64 or 128, not {head_dims}"
    if importlib.util.find_spec("tokamax") is None:
        return "it needs Python 3.12 or later and `pip install '.[cuda]'` in Rebec's folder"
    return None


def flash_attention(
    query: Float[Array, "B T N H"],
    key: Float[Array, "B T K H"],
    value: Float[Array, "B T K H"],
    segment_ids: Int[Array, "B T"],
    *,
    causal: bool,
    cap: float | None,
) -> Float[Array, "B T N H"]:
    """The query must be scaled already. Segments go in as a dense mask, so only causality saves any work."""
    import tokamax

    length = query.shape[1]
    padding = (0, -length % _BLOCK)
    query, key, value = (jnp.pad(x, [(0, 0), padding, (0, 0), (0, 0)]) for x in (query, key, value))
    ids = jnp.pad(segment_ids, [(0, 0), padding], constant_values=jnp.iinfo(segment_ids.dtype).min)
    mask = ids[:, None, :, None] == ids[:, None, None, :]
    output = tokamax.dot_product_attention(
        query, key, value, mask=mask, scale=1.0, is_causal=causal, logits_soft_cap=cap
    )
    return output[:, :length]
