"""JAX's splash attention, for TPUs. B: batch, T: length, N: heads, H: head width."""

import functools
from typing import Any

import jax
from jaxtyping import Array, Float

from rebec.core import hardware
from rebec.core.hardware import Hardware
from rebec.layers.kernels import segments
from rebec.layers.kernels.operands import Case, Operands

_BLOCKS = (512, 256, 128)  # A larger block is faster, and each size must be a multiple of a TPU's 128 lanes.


def obstacle(case: Case, device: Hardware) -> str | None:
    if device.platform != "tpu":
        return "it needs a TPU"
    if case.dtype not in ("bfloat16", "float32"):
        return f"it needs bfloat16 or float32, not {case.dtype}"
    return None


def missing() -> str | None:
    return None


def attend(operands: Operands, case: Case) -> Float[Array, "B T N H"]:
    """Returns attention as JAX's Splash kernel for TPUs computes it. Without a TPU, Pallas interprets that kernel."""
    return _attend(operands, case, hardware.current().platform != "tpu")


@functools.partial(jax.jit, static_argnums=(1, 2))
def _attend(operands: Operands, case: Case, interpret: bool) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    query, key, value, mask, _, _ = segments.padded(operands, _BLOCKS[-1])
    _, length, heads, _ = query.shape
    reach = case.window - 1 if case.window else None
    visible: splash.Mask = splash.FullMask((length, length))
    if case.causal or case.window:
        reach_ahead = 0 if case.causal else reach
        visible = splash.LocalMask((length, length), (reach, reach_ahead), offset=0)
    block = next(size for size in _BLOCKS if length % size == 0)
    sides = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")
    sizes: dict[str, Any] = dict.fromkeys(sides, block)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([visible] * heads),
        block_sizes=splash.BlockSizes(**sizes),
        attn_logits_soft_cap=case.cap,
        interpret=interpret,
    )
    heads_first = (x.swapaxes(1, 2) for x in (query, key, value))
    output = jax.vmap(kernel)(*heads_first, splash.SegmentIds(mask.segments, mask.segments))
    return output.swapaxes(1, 2)[:, : case.length]
