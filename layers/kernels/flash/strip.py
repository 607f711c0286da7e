"""What a computing warpgroup sees of a running attention kernel: its operands, its mask and its barriers."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rebec.layers.kernels.flash.blocks import STRIP, Bounds

Ref = Any  # Pallas has no public type that covers its views of memory.
Mask = Callable[[Array, float], Array]  # `mask(x, fill)` puts `fill` where a pair may not attend.
Result = TypeVar("Result")

# How a matrix, and a vector along either of its sides, are spread over a warpgroup's registers.
MATRIX = plgpu.Layout.WGMMA
PER_ROW, PER_COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)


class Plan(NamedTuple):
    """The static shape of one kernel."""

    name: str
    head_dims: int
    block: int  # Streamed tokens per step.
    stages: int  # Blocks in the ring.
    causal: bool
    strips_are_keys: bool = False


class Buffers(NamedTuple):
    """Shared memory and its barriers. Held operands have two slots, which jobs use in turn."""

    held: Sequence[Ref]
    streamed: Sequence[Ref]
    vectors: Ref
    job_posted: Ref
    held_ready: Ref
    held_free: Ref
    stage_ready: Ref
    stage_free: Ref


class TileJob(NamedTuple):
    """One tile of one head."""

    number: Array  # How many jobs this multiprocessor has had before.
    head: Array
    row: Array
    tile: Array  # The tile's index in the flattened batch.
    first: Array  # Some strip of the tile needs blocks [first, stop).
    stop: Array
    streamed_before: Array  # How many blocks have gone through the ring already.

    @property
    def slot(self) -> Array:
        return self.number & 1

    def after(self, passes: Array | int) -> "TileJob":
        """Returns the job after its blocks were streamed `passes` times. Grouped keys need a pass per query head."""
        return self._replace(streamed_before=self.streamed_before + passes * (self.stop - self.first))

    def place_in_stream(self, block: Array) -> Array:
        return self.streamed_before + block - self.first


@dataclasses.dataclass(frozen=True)
class Strip:
    """One warpgroup's share of a job. It must acquire and release, or skip, every block of the job in order."""

    plan: Plan
    buffers: Buffers
    ids: Ref
    results: Sequence[Ref]
    num_passes: int
    job: TileJob
    index: Array  # The strip's index in the flattened batch.
    bounds: Bounds
    held: Sequence[Ref]

    @property
    def shape(self) -> tuple[int, int]:
        return STRIP, self.plan.block

    @property
    def start(self) -> Array:
        """The position of the strip's first token in its row."""
        return self.index * STRIP - self.job.row * self.ids.shape[1]

    def of_matrix(self, matrix: Ref) -> Ref:
        return matrix.at[piece(self.index, STRIP), piece(self.job.head, self.plan.head_dims)]

    def of_vector(self, vector: Ref) -> Ref:
        return vector.at[self.job.row, self.job.head, pl.ds(self.start, STRIP)]

    def stage(self, block: Array) -> Array:
        """Returns the block's position in the ring."""
        return remainder(self.job.place_in_stream(block), self.plan.stages)

    def acquire(self, block: Array) -> Array:
        """Waits for the block to arrive, and returns its stage."""
        stage = self.stage(block)
        plgpu.barrier_wait(self.buffers.stage_ready.at[stage])
        return stage

    def release(self, block: Array) -> None:
        plgpu.barrier_arrive(self.buffers.stage_free.at[self.stage(block)])

    def skip(self, first: Array, stop: Array) -> None:
        @pl.loop(first, stop)
        def _(block: Array) -> None:
            self.acquire(block)
            self.release(block)

    def streamed(self, stage: Array) -> list[Ref]:
        return [ring.at[stage] for ring in self.buffers.streamed]

    def streamed_vector(self, stage: Array, which: int) -> Array:
        return _along_columns(self.buffers.vectors.at[which * self.plan.stages + stage])

    def sweep(self, step: Callable[[Array, Array, Ref, Ref], None]) -> None:
        """Calls `step(block, stage, zeros, zeros)` on every block that the strip needs, with two new accumulators."""

        @pl.loop(0, self.num_passes)
        def _(passes: Array) -> None:
            strip = dataclasses.replace(self, job=self.job.after(passes))
            strip.skip(self.job.first, self.bounds.first)

            @pl.loop(self.bounds.first, self.bounds.stop)
            def _(block: Array) -> None:
                pl.run_scoped(functools.partial(step, block, strip.acquire(block)), *[plgpu.ACC(self.shape)] * 2)
                strip.release(block)
                pl.when((block == self.bounds.first) & (passes == 0))(self.free_previous_job)

            strip.skip(self.bounds.stop, self.job.stop)

    def with_mask(self, block: Array, compute: Callable[[Mask], Result]) -> Result:
        """Returns `compute(mask)`, where `mask(x, fill)` hides the pairs that may not attend. Most blocks hide none."""

        def masked() -> Result:
            ids = self.ids.at[self.job.row]
            strip_ids = along_rows(load(ids.at[pl.ds(self.start, STRIP)], PER_ROW), self.shape)
            visible = strip_ids == _along_columns(ids.at[piece(block, self.plan.block)])
            if self.plan.causal:
                visible &= _key_is_not_later(self.plan, lead=self.start - block * self.plan.block)
            return compute(lambda x, fill: jnp.where(visible, x, fill))

        whole = (self.bounds.whole_first <= block) & (block < self.bounds.whole_stop)
        return lax.cond(whole, lambda: compute(lambda x, fill: x), masked)

    def write(self, *values: Array) -> None:
        """Writes the results to global memory through the held operands' buffers, which the sweep no longer needs."""
        for value, buffer in zip(values, self.held, strict=False):
            buffer[...] = value.astype(buffer.dtype)
        plgpu.commit_smem()
        for result, buffer in zip(self.results, self.held, strict=False):
            plgpu.copy_smem_to_gmem(buffer, self.of_matrix(result))

    def free_previous_job(self) -> None:
        """Lets the loader reuse the previous job's buffers, once that job's results are copied out of them.

        Call this once in each job, after its first block.
        """

        @pl.when(self.job.number > 0)
        def _() -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            plgpu.barrier_arrive(self.buffers.held_free.at[1 - self.job.slot])


def load(source: Ref, layout: Any) -> Array:
    return plgpu.load(source, layout=layout, optimized=False)  # type: ignore[call-arg]  # Its signature in jax 0.10.


def along_rows(values: Array, shape: Sequence[int]) -> Array:
    """Broadcasts one value for each row to a matrix."""
    return plgpu.layout_cast(lax.broadcast_in_dim(values, shape, (0,)), MATRIX)


def piece(index: Array, size: int) -> pl.Slice | slice:
    """Returns the slice of the `index`-th run of `size` elements."""
    return pl.ds(index * size, size)


# Python's // and % spend instructions on negative numbers, which never occur here.
def quotient(x: Array, divisor: int) -> Array:
    return lax.div(x, jnp.int32(divisor))


def remainder(x: Array, divisor: int) -> Array:
    return lax.rem(x, jnp.int32(divisor))


def _along_columns(vector: Ref) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(load(vector, PER_COLUMN), (STRIP, *vector.shape), (1,)), MATRIX)


def _key_is_not_later(plan: Plan, lead: Array) -> Array:
    """Returns the causal mask of a strip that starts `lead` tokens after the block."""
    # The mask is built eight columns at a time, or the compiler would keep a whole block of indices in registers.
    row, column = (plgpu.broadcasted_iota(jnp.int32, (STRIP, 8), axis, layout=MATRIX) for axis in (0, 1))
    compare = jnp.greater_equal if plan.strips_are_keys else jnp.less_equal
    return jnp.concatenate([compare(column - row, lead - shift) for shift in range(0, plan.block, 8)], axis=1)
