"""The one attention function: it picks a kernel, and splits its operands over the mesh.

B: batch, T: queries, S: keys, N: query heads, K: key and value heads, H: head width.
"""

import importlib
import math
from types import ModuleType
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from rebec.layers import context, sharding
from rebec.layers.kernels import hardware
from rebec.layers.kernels.matmul import einsum
from rebec.layers.masks import MASKED, AttentionMask

Kernel = Literal["auto", "plain", "tokamax", "pallas"]

_FUSED = {"tokamax": "rebec.layers.kernels.tokamax_attention", "pallas": "rebec.layers.kernels.flash"}
# Only what has run on a GPU is chosen unasked: Tokamax's kernel, on Hopper. Ours skips more work, but has not.
_DEFAULT_FUSED, _PROVEN_CAPABILITY = "tokamax", "9.0"


class Operands(NamedTuple):
    query: Float[Array, "B T N H"]  # Already scaled.
    key: Float[Array, "B S K H"]
    value: Float[Array, "B S K H"]
    mask: AttentionMask
    bias: Float[Array, "#B #N T S"] | None = None  # Added before the cap.
    dropout: Float[Array, "B N T S"] | None = None  # Multiplies the probabilities.


def soft_cap(x: Array, cap: float | None) -> Array:
    return cap * jnp.tanh(x / cap) if cap and cap > 0 else x


def attend(
    operands: Operands,
    *,
    kernel: Kernel = "auto",
    cap: float | None = None,
    extra_logit: float | None = None,
    batch_axes: Any = None,
    head_axes: Any = None,
) -> Float[Array, "B T N H"]:
    """Attention by a fused kernel, if that honours every operand. Each device gets whole rows and whole heads."""
    fused, cap = _choose(kernel, operands, extra_logit), cap if cap and cap > 0 else None

    def run(operands: Operands) -> Array:
        query, key, value, mask, _, _ = operands
        if fused:
            return fused.flash_attention(
                query, key, value, mask.segments.astype(jnp.int32), causal=mask.causal, cap=cap
            )
        return einsum(
            "bnts,bsnh->btnh", probabilities(operands, cap, extra_logit), _repeat_heads(value, query.shape[2])
        )

    if sharding.current_mesh().size <= 1:
        return run(operands)
    operands, specs = _split(operands, batch_axes, head_axes)
    return jax.shard_map(run, in_specs=(specs,), out_specs=specs.query, check_vma=False)(operands)


def probabilities(operands: Operands, cap: float | None, extra_logit: float | None) -> Float[Array, "B N T S"]:
    query, key, _, mask, bias, dropout = operands
    logits = einsum("btnh,bsnh->bnts", query, _repeat_heads(key, query.shape[2]), jnp.float32)
    logits = jnp.where(mask.allowed(), soft_cap(logits if bias is None else logits + bias, cap), MASKED)
    probs = jax.nn.softmax(logits)
    if extra_logit is not None:
        probs *= jax.nn.sigmoid(jax.nn.logsumexp(logits, axis=-1, keepdims=True) - extra_logit)
    probs = probs.astype(query.dtype)
    return probs if dropout is None else probs * dropout


def unfusable(operands: Operands, extra_logit: float | None) -> list[str]:
    """The options in use that no fused kernel honours."""
    options = {
        "a bias": operands.bias,
        "attention dropout": operands.dropout,
        "an extra logit": extra_logit,
        "a mask beyond segments and causality": operands.mask.extra,
        "cross attention": operands.mask.key_segments,
    }
    return [option for option, value in options.items() if value is not None]


def _choose(kernel: Kernel, operands: Operands, extra_logit: float | None) -> ModuleType | None:
    """The fused kernel's module, or None for the plain kernel. It reports the choice, and the reason."""
    survey, capability = context.current().survey, hardware.current().compute_capability
    name = _DEFAULT_FUSED if kernel == "auto" else kernel
    if name == "plain" or context.current().is_decoding:
        obstacle = "none was asked for"
    elif not capability[:1].isdigit():
        obstacle = "it needs an NVIDIA GPU"
    elif kernel == "auto" and capability != _PROVEN_CAPABILITY:
        obstacle = f"none is proven on compute capability {capability}. To try one, set ATTENTION_KERNEL='{name}'"
    elif used := unfusable(operands, extra_logit):
        obstacle = f"it cannot honour {' or '.join(used)}"
    else:
        module = importlib.import_module(_FUSED[name])  # They take a while to import.
        if not (obstacle := module.unsupported(operands.query.dtype, operands.query.shape[-1], capability)):
            survey.attention_kernels.add(f"Attention uses the fused {name} kernel.")
            return module
    report = survey.notes if kernel in _FUSED else survey.attention_kernels  # A warning, if it was asked for by name.
    report.add(f"Attention uses the plain kernel, not a fused one: {obstacle}.")
    return None


def _repeat_heads(x: Float[Array, "B S K H"], heads: int) -> Array:
    return x if x.shape[2] == heads else jnp.repeat(x, heads // x.shape[2], axis=2)


def _split(operands: Operands, batch_axes: Any, head_axes: Any) -> tuple[Operands, Any]:
    """The sharding rule: batch and heads are split alike on every operand, and nothing else is."""
    mesh = sharding.current_mesh()
    rows, _, heads, _ = operands.query.shape
    b, n = sharding.fit_spec(PartitionSpec(batch_axes, head_axes), (rows, heads), mesh)
    shards, wanted = sharding.num_shards(n, mesh), sharding.num_shards(head_axes, mesh)
    if shards < wanted:
        context.current().survey.notes.add(f"{heads} heads do not split {wanted} ways, so devices repeat that work.")

    # Left whole beside split query heads, several key heads would be paired with the wrong ones.
    shared = operands.key.shape[2] == 1
    kv_heads = 1 if shared else math.lcm(operands.key.shape[2], shards)
    key, value = _repeat_heads(operands.key, kv_heads), _repeat_heads(operands.value, kv_heads)
    kv_spec = PartitionSpec(b, None, None if shared else n)

    def pairwise(x: Array) -> PartitionSpec:
        """For [B, T] and [B, N, T, S], whose leading sizes may be 1 and are never broadcast first."""
        return PartitionSpec(b if x.shape[0] > 1 else None, n if x.ndim == 4 and x.shape[1] > 1 else None)

    others = jax.tree.map(pairwise, (operands.mask, operands.bias, operands.dropout))
    specs: Any = (PartitionSpec(b, None, n), kv_spec, kv_spec, *others)
    return operands._replace(key=key, value=value), Operands(*specs)
