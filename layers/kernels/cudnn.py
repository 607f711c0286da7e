"""cuDNN's attention, which comes with JAX's CUDA plugin. B: batch, T: length, N: heads, H: head width."""

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from rebec.core import hardware
from rebec.core.errors import ConfigError
from rebec.core.hardware import Hardware
from rebec.layers.kernels import segments
from rebec.layers.kernels.operands import Case, Operands
from rebec.layers.kernels.plain import repeat_heads


def obstacle(case: Case, device: Hardware) -> str | None:
    widest = 256 if device.generation == 9 else 128
    if device.generation < 8:
        return "it needs an NVIDIA GPU, Ampere or later"
    if case.cap:
        return "it has no logit cap"
    if case.dtype not in ("bfloat16", "float16"):
        return f"it needs bfloat16 or float16, not {case.dtype}"
    if case.head_dims % 8 or case.head_dims > widest:
        return f"it needs heads that are a multiple of 8, up to {widest}, not {case.head_dims}"
    if _takes_offsets(case, device):
        return None
    return segments.dense_mask_obstacle(case)


def missing() -> str | None:
    return None


def attend(operands: Operands, case: Case) -> Float[Array, "B T N H"]:
    return _attend(operands, case, _takes_offsets(case, hardware.current()))


def _takes_offsets(case: Case, device: Hardware) -> bool:
    """Returns whether cuDNN can take packed segments as start offsets, instead of as a dense mask."""
    return device.generation == 9 and (case.causal or not case.window)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _attend(operands: Operands, case: Case, takes_offsets: bool) -> Array:
    # `jax.nn.dot_product_attention` takes no offsets, so packed rows would need a dense mask, and skip no work.
    # If this private module changes, the kernel fails its trial, and another kernel is chosen.
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    # A run is a stretch of equal segment ids. The limit on runs in a row is fixed when compiling, and kept low because
    # cuDNN starts work and keeps a whole row's statistics for each possible run, used or not.
    most_runs = min(max(16, case.length // 32), 128)

    def run(operands: Operands) -> Array:
        query, key, value, mask, _, _ = segments.padded(operands, 2)
        ids = _not_under_vmap(mask.segments)
        options: dict[str, Any] = {"mask_type": cudnn.MaskType.CAUSAL if case.causal else cudnn.MaskType.NO_MASK}
        if takes_offsets:
            if jax.__version_info__ < (0, 11):  # Older JAX scales the keys' offsets by the number of query heads.
                key, value = (repeat_heads(x, query.shape[2]) for x in (key, value))
            offsets, sizes = offsets_and_sizes(ids, most_runs)
            options |= {"q_offsets": offsets, "kv_offsets": offsets, "q_seqlen": sizes, "kv_seqlen": sizes}
            options["sliding_window_length"] = case.window
        else:
            options["mask"] = mask.replace(segments=ids, causal=False).allowed()
        return cudnn.dot_product_attention(query, key, value, scale=1.0, **options)[:, : case.length]

    if not takes_offsets:
        return run(operands)
    return segments.by_runs(run, operands, case, most_runs - 1)  # Padding may add a run.


def offsets_and_sizes(
    ids: Int[Array, "B T"], most_runs: int
) -> tuple[Int[Array, "B {most_runs}+1"], Int[Array, "B {most_runs}"]]:
    """Returns where each run of equal ids starts, and each run's size, both padded with -1.

    The row's end is left out of the offsets, because with it cuDNN gives wrong results.
    """
    length = ids.shape[1]
    find = functools.partial(jnp.flatnonzero, size=most_runs + 1, fill_value=length)
    starts = jax.vmap(find)(segments.run_starts(ids)).astype(jnp.int32)
    sizes = jnp.diff(starts)
    return jnp.where(starts < length, starts, -1), jnp.where(sizes > 0, sizes, -1)


@jax.custom_batching.custom_vmap
def _not_under_vmap(ids: Array) -> Array:
    """Returns the ids, but raises under `vmap`, because JAX's batching rule for cuDNN overlooks the offsets."""
    return ids


@_not_under_vmap.def_vmap
def _refuse(*_: object) -> NoReturn:
    raise ConfigError("The cudnn kernel cannot run under your own vmap. Set ATTENTION_KERNEL='blockwise'.")
