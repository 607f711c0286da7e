"""Attention as its equations say. It holds all the logits, and every other kernel is checked against it.

B: batch, T: queries, S: keys, N: query heads, K: key and value heads, G: N / K, H: head width.
"""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from rebec.layers.kernels.matmul import einsum
from rebec.layers.kernels.operands import Case, Operands
from rebec.layers.masks import MASKED


def attend(operands: Operands, case: Case) -> Float[Array, "B T N H"]:
    probs = probabilities(operands, case.cap, case.extra_logit)
    batch, heads, queries, keys = probs.shape
    probs_BKGTS = probs.reshape(batch, operands.value.shape[2], -1, queries, keys)
    output_BNTH = einsum("bkgts,bskh->bkgth", probs_BKGTS, operands.value).reshape(batch, heads, queries, -1)
    return checkpoint_name(output_BNTH.swapaxes(1, 2), "context")


def probabilities(operands: Operands, cap: float | None, extra_logit: float | None) -> Float[Array, "B N T S"]:
    """Returns the attention probabilities after dropout."""
    query, key, _, mask, bias, dropout = operands
    batch, queries, heads, width = query.shape
    # The queries are grouped, since repeating the keys would copy the decoding cache.
    query_BKGTH = query.swapaxes(1, 2).reshape(batch, key.shape[2], -1, queries, width)
    logits = einsum("bkgth,bskh->bkgts", query_BKGTH, key, jnp.float32).reshape(batch, heads, queries, -1)
    allowed = mask.allowed()
    if bias is not None:
        logits = logits + bias
    logits = jnp.where(allowed, soft_cap(logits, cap), MASKED)
    probs = softmax(logits, extra_logit).astype(query.dtype)
    return probs if dropout is None else probs * dropout


def softmax(logits: Array, extra_logit: float | None) -> Array:
    """Returns the softmax over the keys. `extra_logit` adds a term to its denominator."""
    probs = jax.nn.softmax(logits)
    if extra_logit is not None:
        probs *= jax.nn.sigmoid(jax.nn.logsumexp(logits, axis=-1, keepdims=True) - extra_logit)
    return probs


def soft_cap(x: Array, cap: float | None) -> Array:
    """Squashes x smoothly into (-cap, cap). Without a positive cap, x is returned unchanged."""
    return cap * jnp.tanh(x / cap) if cap and cap > 0 else x


def repeat_heads(x: Float[Array, "B S K H"], heads: int) -> Array:
    """Repeats each key or value head in place, so that there are `heads` in all."""
    return x if x.shape[2] == heads else jnp.repeat(x, heads // x.shape[2], axis=2)
