"""The kernels as one differentiable function. B: batch, T: length, N: heads, H: head width."""

import functools
from collections.abc import Callable

import jax
from jaxtyping import Array, Float

from rebec.layers.kernels import segments
from rebec.layers.kernels.flash import passes
from rebec.layers.kernels.flash.blocks import TILE
from rebec.layers.kernels.operands import Case, Operands

_Kernel = Callable[..., tuple[Array, ...]]


# The jit lets all the layers of a model share one tracing and one lowering of each kernel.
@functools.partial(jax.jit, static_argnums=1)
def attend(operands: Operands, case: Case) -> Float[Array, "B T N H"]:
    """Returns the attention output. Any segment ids work, but ids that rise and end in zeros skip the most blocks."""
    query, key, value, mask, _, _ = segments.padded(operands, TILE)
    return _attend(query, key, value, mask.segments, case.causal, case.cap)[:, : case.length]


def _vmap_as_batch(kernel: _Kernel, **options: object) -> _Kernel:
    """Folds a `vmap` into the batch. Pallas would launch copies of the kernel, which would share one job queue."""
    mappable = jax.custom_batching.custom_vmap(lambda *arrays: kernel(*arrays, **options))

    @mappable.def_vmap
    def _(size: int, mapped: list[bool], *arrays: Array) -> tuple[tuple[Array, ...], tuple[bool, ...]]:
        stacks = (x if is_mapped else jax.lax.broadcast(x, [size]) for x, is_mapped in zip(arrays, mapped, strict=True))
        results = mappable(*(jax.lax.collapse(x, 0, 2) for x in stacks))
        return tuple(x.reshape(size, -1, *x.shape[1:]) for x in results), (True,) * len(results)

    return mappable


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _attend(query: Array, key: Array, value: Array, ids: Array, causal: bool, cap: float | None) -> Array:
    return _forward(query, key, value, ids, causal, cap)[0]


def _forward(
    query: Array, key: Array, value: Array, ids: Array, causal: bool, cap: float | None
) -> tuple[Array, tuple[Array, ...]]:
    output, log_total = _vmap_as_batch(passes.forward, causal=causal, cap=cap)(query, key, value, ids)
    return output, (query, key, value, ids, output, log_total)


def _backward(causal: bool, cap: float | None, saved: tuple[Array, ...], d_output: Array) -> tuple[Array | None, ...]:
    return *_vmap_as_batch(passes.backward, causal=causal, cap=cap)(*saved, d_output), None


_attend.defvjp(_forward, _backward)
