"""The skeleton that the three attention kernels share: who loads what, and when a buffer is free again.

Each multiprocessor takes jobs from a common queue until none is left, since segments make their costs uneven.
One warpgroup, the loader, copies the tile's *held* operands to shared memory, then feeds the *streamed* ones through
a ring, a block at a time. The other warpgroups compute a strip each. The loader runs ahead, so they never idle
between jobs.

Kernels see matrices as [B * T, heads * H], just as the projections leave them, and vectors as [B, heads, T].
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref

from rebec.layers.kernels.flash.blocks import STRIP, STRIPS_PER_TILE, TILE, Bounds, block_bounds, tiles_by_cost
from rebec.layers.kernels.flash.strip import Buffers, Plan, Ref, Strip, TileJob, piece, quotient, remainder

LOADER = STRIPS_PER_TILE  # The last warpgroup.
# The queue runs from costly tiles to cheap ones for this many heads at a time. With more, their operands would not stay
# in the L2 cache. With fewer, there would be too few cheap jobs at the end to even out the finish.
HEADS_TOGETHER = 4


class Inputs(NamedTuple):
    """The arrays in the GPU's global memory that all three attention kernels load."""

    tile_order: Ref
    bounds: Bounds
    ids: Ref
    held: Sequence[Ref]
    streamed: Sequence[Ref]
    streamed_vectors: Sequence[Ref]


def launch(
    plan: Plan,
    compute_strip: Callable[..., None],
    ids: Array,
    *,
    held: Sequence[Array],
    streamed: Sequence[Array],
    streamed_vectors: Sequence[Array] = (),
    others: Sequence[Array] = (),
    num_results: int,
    num_vector_results: int = 0,
) -> tuple[Sequence[Array], Sequence[Array]]:
    """Runs `compute_strip(strip, accumulators, *others, *vector_results)` on every strip of every held head.

    Each result is shaped like the held operands and has one accumulator. Returns the results and the vector results.
    """
    batch, length, heads, _ = held[0].shape
    bounds = block_bounds(ids, plan.block, causal=plan.causal, strips_are_keys=plan.strips_are_keys)
    flat_held, flat_streamed = ([x.reshape(ids.size, -1) for x in group] for group in (held, streamed))
    inputs = Inputs(
        tiles_by_cost(bounds), jax.tree.map(jnp.ravel, bounds), ids, flat_held, flat_streamed, streamed_vectors
    )

    def body(inputs: Inputs, others: Sequence[Ref], *refs: Ref) -> None:
        results = refs[:num_results]
        *vector_results, buffers = refs[num_results:]
        _Kernel(plan, inputs, results, buffers).run(lambda *args: compute_strip(*args, *others, *vector_results))

    result_type = jax.ShapeDtypeStruct(flat_held[0].shape, held[0].dtype)
    vector_type = jax.ShapeDtypeStruct((batch, heads, length), jnp.float32)
    results = plgpu.kernel(
        body,
        out_type=(result_type,) * num_results + (vector_type,) * num_vector_results,
        scratch_types=[_buffers(plan, inputs)],
        grid=(_num_multiprocessors(),),
        grid_names=("multiprocessor",),
        num_threads=LOADER + 1,
        thread_name="warpgroup",
        kernel_name=plan.name,
        compiler_params=plgpu.CompilerParams(
            approx_math=True, reduction_scratch_bytes=0, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )(inputs, others)
    return [x.reshape(held[0].shape) for x in results[:num_results]], results[num_results:]


def _buffers(plan: Plan, inputs: Inputs) -> Buffers:
    def matrices(count: int, rows: int, like: Array) -> Ref:
        swizzled = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]
        return plgpu.SMEM((count, rows, plan.head_dims), like.dtype, transforms=swizzled)

    num_vectors = len(inputs.streamed_vectors)
    return Buffers(
        held=[matrices(2, TILE, x) for x in inputs.held],
        streamed=[matrices(plan.stages, plan.block, x) for x in inputs.streamed],
        # The last row holds the two slots' tickets. Shared memory lacks the kilobyte for a separate buffer.
        vectors=plgpu.SMEM((num_vectors * plan.stages + 1, plan.block), jnp.float32),
        job_posted=plgpu.Barrier(num_barriers=2),
        held_ready=plgpu.Barrier(num_arrivals=len(inputs.held), num_barriers=2),
        held_free=plgpu.Barrier(num_arrivals=STRIPS_PER_TILE, num_barriers=2),
        stage_ready=plgpu.Barrier(num_arrivals=len(inputs.streamed) + num_vectors, num_barriers=plan.stages),
        stage_free=plgpu.Barrier(num_arrivals=STRIPS_PER_TILE, num_barriers=plan.stages),
    )


@dataclasses.dataclass
class _Kernel:
    """The loader's and the computing warpgroups' loops. A ticket is a job's position in the common queue."""

    plan: Plan
    inputs: Inputs
    results: Sequence[Ref]
    buffers: Buffers

    def __post_init__(self) -> None:
        self.num_heads = self.inputs.held[0].shape[1] // self.plan.head_dims
        self.num_streamed_heads = self.inputs.streamed[0].shape[1] // self.plan.head_dims
        self.num_passes = max(1, self.num_streamed_heads // self.num_heads)
        self.num_tiles = self.inputs.tile_order.shape[0]
        self.num_jobs = self.num_tiles * self.num_heads
        self.tickets = self.buffers.vectors.at[self.buffers.vectors.shape[0] - 1]

    def run(self, compute_strip: Callable[[Strip, Sequence[Ref]], None]) -> None:
        counter = pl.get_global(plgpu.SemaphoreType.REGULAR((1,)))
        warpgroup = lax.axis_index("warpgroup")

        @pl.when(warpgroup == LOADER)
        def _() -> None:
            plgpu.set_max_registers(24, action="decrease")
            self.for_each_job(self.load, post=functools.partial(self.post, counter))

        @pl.when(warpgroup != LOADER)
        def _() -> None:
            plgpu.set_max_registers(240, action="increase")
            self.for_each_job(functools.partial(self.compute, compute_strip, warpgroup), post=lambda number: None)
            plgpu.wait_smem_to_gmem(0)

    def post(self, counter: Ref, number: Array) -> None:
        """Takes this multiprocessor's `number`-th job from the shared `counter`, and tells every warpgroup.

        It first waits until the job before last has released the buffers that this one reuses.
        """
        slot = number & 1
        pl.when(number >= 2)(lambda: plgpu.barrier_wait(self.buffers.held_free.at[slot]))
        # Every multiprocessor ends by taking one ticket too many.
        _take_ticket(counter, self.tickets.at[pl.ds(slot, 1)], last=self.num_jobs + _num_multiprocessors() - 1)
        plgpu.barrier_arrive(self.buffers.job_posted.at[slot])

    def for_each_job(self, run: Callable[[TileJob], None], post: Callable[[Array], None]) -> None:
        """Calls `run` on each job until the queue is empty. Only the loader's `post` takes tickets."""

        def receive(number: Array) -> Array:
            post(number)
            plgpu.barrier_wait(self.buffers.job_posted.at[number & 1])
            return lax.bitcast_convert_type(self.tickets[number & 1], jnp.int32)

        def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            job = self.job(*state)
            run(job)
            return receive(job.number + 1), job.number + 1, job.after(self.num_passes).streamed_before

        zero = jnp.int32(0)
        lax.while_loop(lambda state: state[0] < self.num_jobs, advance, (receive(zero), zero, zero))

    def job(self, ticket: Array, number: Array, streamed_before: Array) -> TileJob:
        """Returns the job at position `ticket` of the queue, which is this multiprocessor's `number`-th."""
        group_size = math.gcd(self.num_heads, HEADS_TOGETHER)
        place = quotient(ticket, group_size)
        head = quotient(place, self.num_tiles) * group_size + remainder(ticket, group_size)
        tile = self.inputs.tile_order[remainder(place, self.num_tiles)]
        strips = [tile * STRIPS_PER_TILE + index for index in range(STRIPS_PER_TILE)]
        first = functools.reduce(jnp.minimum, [self.inputs.bounds.first[strip] for strip in strips])
        stop = functools.reduce(jnp.maximum, [self.inputs.bounds.stop[strip] for strip in strips])
        row = quotient(tile, self.inputs.ids.shape[1] // TILE)
        return TileJob(number, head, row, tile, first, stop, streamed_before)

    def load(self, job: TileJob) -> None:
        """Copies the job's held operands to shared memory, then streams its blocks through the ring."""
        plan, inputs, buffers = self.plan, self.inputs, self.buffers
        for source, slots in zip(inputs.held, buffers.held, strict=True):
            tile = source.at[piece(job.tile, TILE), piece(job.head, plan.head_dims)]
            plgpu.copy_gmem_to_smem(tile, slots.at[job.slot], buffers.held_ready.at[job.slot])

        @pl.loop(0, self.num_passes)
        def _(passes: Array) -> None:
            head = quotient(job.head * self.num_streamed_heads, self.num_heads) + passes

            @pl.loop(job.first, job.stop)
            def _(block: Array) -> None:
                place = job.after(passes).place_in_stream(block)
                stage = remainder(place, plan.stages)
                ready = buffers.stage_ready.at[stage]
                pl.when(place >= plan.stages)(lambda: plgpu.barrier_wait(buffers.stage_free.at[stage]))
                tokens = piece(job.row * (inputs.ids.shape[1] // plan.block) + block, plan.block)
                for source, ring in zip(inputs.streamed, buffers.streamed, strict=True):
                    plgpu.copy_gmem_to_smem(source.at[tokens, piece(head, plan.head_dims)], ring.at[stage], ready)
                for which, source in enumerate(inputs.streamed_vectors):
                    vector = source.at[job.row, head, piece(block, plan.block)]
                    plgpu.copy_gmem_to_smem(vector, buffers.vectors.at[which * plan.stages + stage], ready)

    def compute(self, compute_strip: Callable[[Strip, Sequence[Ref]], None], warpgroup: Array, job: TileJob) -> None:
        """Waits for the job's held operands, then runs `compute_strip` on this warpgroup's strip."""
        # The warpgroups swap strips after every job, since under a causal mask one strip is always the longer.
        half = warpgroup ^ job.slot
        index = job.tile * STRIPS_PER_TILE + half
        bounds = Bounds(*(column[index] for column in self.inputs.bounds))
        held = [slots.at[job.slot, piece(half, STRIP)] for slots in self.buffers.held]
        strip = Strip(self.plan, self.buffers, self.inputs.ids, self.results, self.num_passes, job, index, bounds, held)
        plgpu.barrier_wait(self.buffers.held_ready.at[job.slot])
        accumulators = [plgpu.ACC((STRIP, self.plan.head_dims)) for _ in self.results]
        pl.run_scoped(functools.partial(compute_strip, strip), accumulators)


def _num_multiprocessors() -> int:
    return getattr(jax.devices()[0], "core_count", 132)  # Without a GPU, this lowers for an H100's 132.


def _take_ticket(counter: Ref, ticket: Ref, last: int) -> None:
    """Does `ticket[0] = counter[0]++` atomically. Pallas's own atomics do not return the old value."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
    def take(_: object, counter: ir.Value, ticket: ir.Value) -> None:
        origin = [mgpu.c(0, ir.IndexType.get())]
        int32 = ir.IntegerType.get_signless(32)
        with mgpu.single_thread(scope=mgpu.ThreadSubset.WARPGROUP):
            taken = memref.atomic_rmw(arith.AtomicRMWKind.addi, mgpu.c(1, int32), counter, origin)
            memref.store(arith.bitcast(ir.F32Type.get(), taken), ticket, origin)
            # The counter is a semaphore, and kernels must leave semaphores at zero.
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.eq, taken, mgpu.c(last, int32))):
                memref.store(mgpu.c(0, int32), counter, origin)

    take(counter, ticket)
