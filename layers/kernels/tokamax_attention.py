"""Tokamax's attention for NVIDIA GPUs, in Mosaic GPU on Hopper and B200-class GPUs, and in Triton on the others."""

import functools
import importlib.util
import logging

import jax
from jaxtyping import Array, Float

from rebec.core import hardware
from rebec.core.hardware import Hardware
from rebec.layers.kernels import segments
from rebec.layers.kernels.operands import Case, Operands

_BLOCK = 128

# For each shape that it has not been tuned for, Tokamax would print a page of JSON, and then use its heuristics.
logging.getLogger("absl").addFilter(lambda record: not str(record.msg).startswith("Autotuning cache miss"))


def obstacle(case: Case, device: Hardware) -> str | None:
    if device.generation < 8:
        return "it needs an NVIDIA GPU, Ampere or later"
    if case.dtype not in ("bfloat16", "float16", "float32"):
        return f"it cannot compute in {case.dtype}"
    if case.cap and not _suits_mosaic(case, device):
        return "it takes a logit cap only on Hopper or a B200, in 16 bits, with heads of 64, 128 or 256"
    if case.head_dims > 256:
        return f"it takes heads of up to 256, not {case.head_dims}"
    return None if _suits_mosaic(case, device) else segments.dense_mask_obstacle(case)


def missing() -> str | None:
    return None if importlib.util.find_spec("tokamax") else "Rebec's `cuda` or `cuda12` extra"


def _suits_mosaic(case: Case, device: Hardware) -> bool:
    return device.generation in (9, 10) and case.dtype != "float32" and case.head_dims in (64, 128, 256)


def attend(operands: Operands, case: Case) -> Float[Array, "B T N H"]:
    return _attend(operands, case, _suits_mosaic(case, hardware.current()))


# Without the jit, Tokamax would trace and lower its kernels again for each layer.
@functools.partial(jax.jit, static_argnums=(1, 2))
def _attend(operands: Operands, case: Case, uses_mosaic: bool) -> Array:
    from tokamax._src.ops.attention import api, base  # The public function takes segments only as a dense mask.

    def run(operands: Operands) -> Array:
        query, key, value, mask, _, _ = segments.padded(operands, _BLOCK)
        if uses_mosaic:
            first, stop = segments.visible_keys(mask)
            # Passing q_start and q_end as well would make the gradients of the keys and values wrong.
            native = base.Mask(k_start=first[:, None], k_end=None if case.causal else stop[:, None])
        else:  # The Triton kernel's backward pass would turn ranges into a dense mask anyway.
            native = base.Mask(mask.replace(causal=False).allowed())
        kernel = api.IMPLEMENTATIONS["mosaic_gpu" if uses_mosaic else "triton"]
        output = kernel(
            query, key, value, mask=native, is_causal=case.causal, logits_scale=1.0, logits_soft_cap=case.cap
        )
        return output[:, : case.length]

    return segments.by_runs(run, operands, case) if uses_mosaic else run(operands)
