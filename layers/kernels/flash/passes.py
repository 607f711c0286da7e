"""What each attention kernel computes for one strip.

Scores are query · key before the cap, and weights are the softmax's exponentials or probabilities.
`log_total` is the softmax's log denominator, in base 2 like every exponent here, since the hardware has only exp2.
A `wgmma(acc, a, b)` starts `acc += a @ b` and returns at once, so the order of the lines sets what overlaps.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from rebec.layers.kernels.flash.blocks import STRIP
from rebec.layers.kernels.flash.launch import launch
from rebec.layers.kernels.flash.strip import MATRIX, PER_ROW, Mask, Plan, Ref, Strip, along_rows, load

LOG2_E = math.log2(math.e)
# Up to this cap, exp(logit) is far inside the range of bfloat16 and float32, so the softmax needs no running maximum.
LARGEST_SAFE_CAP = 50.0
BLOCK_ELEMENTS = 64 * 128  # With the numbers of stages below, this fills shared memory for heads of 128.


class Softmax(NamedTuple):
    """Each row's weights so far sum to `total * 2 ** peak`."""

    peak: Array
    total: Array


def forward(
    query: Float[Array, "B T N H"],
    key: Float[Array, "B T K H"],
    value: Float[Array, "B T K H"],
    ids: Int[Array, "B T"],
    *,
    causal: bool,
    cap: float | None,
) -> tuple[Float[Array, "B T N H"], Float[Array, "B N T"]]:
    """Returns the attention output, and `log_total` for the backward pass."""
    head_dims = query.shape[-1]
    (output,), (log_total,) = launch(
        Plan("flash_forward", head_dims, block=BLOCK_ELEMENTS // head_dims, stages=5, causal=causal),
        functools.partial(_output_strip, cap),
        ids,
        held=[query],
        streamed=[key, value],
        num_results=1,
        num_vector_results=1,
    )
    return output, log_total


def backward(
    query: Float[Array, "B T N H"],
    key: Float[Array, "B T K H"],
    value: Float[Array, "B T K H"],
    ids: Int[Array, "B T"],
    output: Float[Array, "B T N H"],
    log_total: Float[Array, "B N T"],
    d_output: Float[Array, "B T N H"],
    *,
    causal: bool,
    cap: float | None,
) -> tuple[Float[Array, "B T N H"], Float[Array, "B T K H"], Float[Array, "B T K H"]]:
    """Returns the gradients of the query, key and value.

    The first kernel also computes `delta`, each token's output · d_output, which the second kernel reads.
    """
    head_dims = query.shape[-1]
    (d_query,), (delta,) = launch(
        Plan("flash_d_query", head_dims, block=BLOCK_ELEMENTS // head_dims, stages=3, causal=causal),
        functools.partial(_d_query_strip, cap),
        ids,
        held=[query, d_output],
        streamed=[key, value],
        others=[output.reshape(ids.size, -1), log_total],
        num_results=1,
        num_vector_results=1,
    )
    (d_key, d_value), _ = launch(
        Plan("flash_d_key_value", head_dims, block=64, stages=3, causal=causal, strips_are_keys=True),
        functools.partial(_d_key_value_strip, cap),
        ids,
        held=[key, value],
        streamed=[query, d_output],
        streamed_vectors=[log_total, delta],
        num_results=2,
    )
    return d_query, d_key, d_value


def _output_strip(cap: float | None, strip: Strip, accumulators: Sequence[Ref], log_total: Ref) -> None:
    """Computes the output and `log_total` of a strip of queries, with a running softmax."""
    (mixed,) = accumulators
    (query,) = strip.held
    first, stop = strip.bounds.first, strip.bounds.stop
    needs_peak = not cap or cap > LARGEST_SAFE_CAP or query.dtype != jnp.bfloat16

    def score(block: Array, previous_weights: Array | None) -> Array:
        """Returns this block's scores while the previous block's values are still being mixed in."""

        def run(scores: Ref) -> Array:
            key, _ = strip.streamed(strip.acquire(block))
            plgpu.wgmma(scores, query, _transposed(key))
            if previous_weights is None:
                return scores[...]
            mix(block - 1, previous_weights)
            return plgpu.wgmma_accumulator_load(scores, wait_n=1)

        return pl.run_scoped(run, plgpu.ACC(strip.shape))

    def mix(block: Array, weights: Array) -> None:
        _, value = strip.streamed(strip.stage(block))
        plgpu.wgmma(mixed, weights, value)

    def weigh(scores: Array, old: Softmax, mask: Mask) -> tuple[Array, Softmax]:
        logits, scale = _capped(scores, cap)
        if not needs_peak:
            weights = mask(jnp.exp2(logits * scale), 0.0)
            return weights, Softmax(old.peak, old.total + weights.sum(1))
        logits = mask(logits, -jnp.inf)
        peak = jnp.maximum(old.peak, logits.max(1) * scale)
        weights = jnp.exp2(logits * scale - along_rows(peak, strip.shape))
        return weights, Softmax(peak, old.total * jnp.exp2(old.peak - peak) + weights.sum(1))

    def step(block: Array, state: tuple[Array, Softmax]) -> tuple[Array, Softmax]:
        previous_weights, old = state
        weights, new = strip.with_mask(block, functools.partial(weigh, score(block, previous_weights), old))
        plgpu.wgmma_wait(0)
        strip.release(block - 1)
        if needs_peak:
            mixed[...] *= along_rows(jnp.exp2(old.peak - new.peak), mixed.shape)
        return weights.astype(query.dtype), new

    # The peak starts finite, since a row may see nothing in its first blocks.
    peak = plgpu.layout_cast(jnp.full(STRIP, -1e30 if needs_peak else 0.0, jnp.float32), PER_ROW)
    total = plgpu.layout_cast(jnp.full(STRIP, 0.0, jnp.float32), PER_ROW)
    softmax = Softmax(peak, total)
    strip.skip(strip.job.first, first)
    weights, softmax = strip.with_mask(first, functools.partial(weigh, score(first, None), softmax))
    strip.free_previous_job()
    weights, softmax = lax.fori_loop(first + 1, stop, step, (weights.astype(query.dtype), softmax))
    mix(stop - 1, weights)
    plgpu.wgmma_wait(0)
    strip.release(stop - 1)
    strip.skip(stop, strip.job.stop)
    strip.write(mixed[...] * along_rows(1 / softmax.total, mixed.shape))
    strip.of_vector(log_total)[...] = softmax.peak + jnp.log2(softmax.total)


def _d_query_strip(
    cap: float | None, strip: Strip, accumulators: Sequence[Ref], output: Ref, log_total: Ref, delta: Ref
) -> None:
    """Computes the gradient and `delta` of a strip of queries."""
    (d_query,) = accumulators
    query, d_output = strip.held
    strip_log_total = load(strip.of_vector(log_total), PER_ROW)
    strip_delta = (load(strip.of_matrix(output), MATRIX).astype(jnp.float32) * d_output[...]).sum(1)
    strip.of_vector(delta)[...] = strip_delta

    def step(block: Array, stage: Array, scores: Ref, d_weights: Ref) -> None:
        key, value = strip.streamed(stage)
        plgpu.wgmma(scores, query, _transposed(key))
        plgpu.wgmma(d_weights, d_output, _transposed(value))
        loaded_scores = plgpu.wgmma_accumulator_load(scores, wait_n=1)

        def weigh(mask: Mask) -> Array:
            _, slopes = _weights_and_slopes(loaded_scores, along_rows(strip_log_total, strip.shape), mask, cap)
            return lax.optimization_barrier(slopes)

        d_scores = strip.with_mask(block, weigh) * (d_weights[...] - along_rows(strip_delta, strip.shape))
        plgpu.wgmma(d_query, d_scores.astype(key.dtype), key)
        plgpu.wgmma_wait(0)

    strip.sweep(step)
    strip.write(d_query[...])


def _d_key_value_strip(cap: float | None, strip: Strip, accumulators: Sequence[Ref]) -> None:
    """Computes the gradients of a strip of keys and values. In this kernel, rows are keys and columns are queries."""
    d_key, d_value = accumulators
    key, value = strip.held

    def step(block: Array, stage: Array, scores: Ref, d_weights: Ref) -> None:
        query, d_output = strip.streamed(stage)
        plgpu.wgmma(scores, key, _transposed(query))
        plgpu.wgmma(d_weights, value, _transposed(d_output))
        loaded_scores = plgpu.wgmma_accumulator_load(scores, wait_n=1)

        def weigh(mask: Mask) -> tuple[Array, Array]:
            weights, slopes = _weights_and_slopes(loaded_scores, strip.streamed_vector(stage, 0), mask, cap)
            # Otherwise the compiler moves arithmetic out of the branches, and runs out of registers.
            return lax.optimization_barrier((weights.astype(query.dtype), slopes))

        weights, slopes = strip.with_mask(block, weigh)
        plgpu.wgmma(d_value, weights, d_output)
        d_scores = slopes * (plgpu.wgmma_accumulator_load(d_weights, wait_n=1) - strip.streamed_vector(stage, 1))
        plgpu.wgmma(d_key, d_scores.astype(query.dtype), query)
        plgpu.wgmma_wait(0)

    strip.sweep(step)
    strip.write(d_key[...], d_value[...])


def _capped(scores: Array, cap: float | None) -> tuple[Array, float]:
    """Returns the base-2 logits as an array and a constant factor, so that the factor can join a later multiply-add."""
    if cap:
        return jnp.tanh(scores * (1 / cap)), cap * LOG2_E
    return scores, LOG2_E


def _weights_and_slopes(scores: Array, log_total: Array, mask: Mask, cap: float | None) -> tuple[Array, Array]:
    """Returns the softmax's weights, and the weights times the cap's derivative."""
    logits, scale = _capped(scores, cap)
    weights = mask(jnp.exp2(logits * scale - log_total), 0.0)
    slopes = weights * (1 - logits * logits) if cap else weights
    return weights, slopes


def _transposed(matrix: Ref) -> Ref:
    return matrix.transpose((1, 0))
