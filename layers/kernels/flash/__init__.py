"""Rebec's own fused attention for Hopper GPUs, with a logit cap and packed segments.

Three Mosaic GPU kernels compute the output, the query's gradient, and the key's and value's gradients. They skip
the blocks outside a segment, and each result is summed by one warpgroup in a fixed order, so reruns are bit-identical.
"""

import jax
from jaxtyping import Array, Float

from rebec.core.hardware import Hardware
from rebec.layers.kernels.operands import Case, Operands

_OLDEST_JAX = (0, 11, 2)


def obstacle(case: Case, device: Hardware) -> str | None:
    if device.generation != 9:
        return "it needs a Hopper GPU"
    if case.dtype not in ("bfloat16", "float16"):
        return f"it needs bfloat16 or float16, not {case.dtype}"
    if case.head_dims not in (64, 128):
        return f"it needs heads of 64 or 128, not {case.head_dims}"
    if case.window:
        return "it has no sliding window"
    return None


def missing() -> str | None:
    if jax.__version_info__ < _OLDEST_JAX:
        return "Python 3.12 or later, with Rebec's `cuda` or `cuda12` extra"
    return None


def attend(operands: Operands, case: Case) -> Float[Array, "B T N H"]:
    from rebec.layers.kernels.flash import function  # Mosaic GPU takes a while to import.

    return function.attend(operands, case)
