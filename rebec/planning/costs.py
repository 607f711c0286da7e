"""What a step costs each device, in memory, traffic and time. The state is counted exactly; the rest is estimated.

Every product runs once forward, twice backward, and again whenever it is recomputed.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp

from rebec.core.hardware import Hardware
from rebec.layers.kernels import choice, chunks
from rebec.planning.placement import Placement, Traffic
from rebec.planning.recipes import Recipe, keeps
from rebec.planning.workload import Attention, Axes, Matrix, Workload

# docs/planning.md says where each of these comes from.
_PRODUCT_SHARE, _FUSED_SHARE = 0.69, 0.25  # Of the peak FLOP/s, what products and fused attention reach.
_ACTIVATION_TRIPS = 1.5  # Through memory, in each pass: for norms, biases, activations and residuals.
_SCORE_BYTES_MOVED = 20  # In each pass, for each score that a portable attention kernel visits.
_LAUNCH_S = 5e-6


class Estimate(NamedTuple):
    """Bytes are those of each device; traffic is what it sends in one step."""

    mesh: list[int]
    recipe: Recipe
    rows: int
    usable_bytes: int
    weight_bytes: int
    optimizer_bytes: int
    gradient_bytes: int  # With the cast and gathered copies of weights.
    activation_bytes: int
    bytes_within_nodes: int
    bytes_between_nodes: int
    compute_s: float
    waiting_s: float

    @property
    def state_bytes(self) -> int:
        return self.weight_bytes + self.optimizer_bytes

    @property
    def total_bytes(self) -> int:
        return self.state_bytes + self.gradient_bytes + self.activation_bytes

    @property
    def fits(self) -> bool:
        return self.total_bytes <= self.usable_bytes

    @property
    def step_s(self) -> float:
        return self.compute_s + self.waiting_s


def kernel(attention: Attention, hardware: Hardware) -> str:
    """The one that a run is likely to get."""
    return choice.expected(attention.kernel, attention.case, hardware)


def estimate(work: Workload, hardware: Hardware, mesh: Placement, recipe: Recipe) -> Estimate:
    step = _Step(work, hardware, mesh, recipe)
    for matrix, copies in work.matrices.items():
        step.add_weight(matrix, copies)
        if matrix.uses:
            step.add_product(matrix, copies)
    for attention, copies in work.attentions.items():
        step.add_attention(attention, copies)
    step.add_stack()

    weights, optimizer, gradients = map(mesh.bytes, (work.weights, work.optimizer, work.trained))
    parts = recipe.accumulation * recipe.microbatches
    # The update reads and writes the state. Each microbatch's gradient is written, and read for the sum.
    update_s = 2 * (weights + optimizer + parts * gradients) / hardware.memory_rate
    return Estimate(
        mesh=mesh.shape,
        recipe=recipe,
        rows=work.rows,
        usable_bytes=hardware.usable_memory,
        weight_bytes=weights,
        optimizer_bytes=optimizer,
        gradient_bytes=round(min(parts, 2) * gradients + step.copy_bytes),
        activation_bytes=round(step.activation_bytes),
        bytes_within_nodes=round(step.traffic.within_nodes),
        bytes_between_nodes=round(step.traffic.between_nodes),
        compute_s=step.compute_s + update_s,
        waiting_s=step.traffic.waiting_s,
    )


class _Site(NamedTuple):
    """How the layers in the stack, or those around it, are run."""

    rows: float  # At one time, over all devices.
    runs: float  # Of each layer in a step, on one device. A pipeline's idle ticks count; other devices' stages do not.
    recomputations: int  # Of whatever the policy does not keep.


class _Step:
    """A running sum."""

    def __init__(self, work: Workload, hardware: Hardware, mesh: Placement, recipe: Recipe) -> None:
        self.work, self.hardware, self.mesh, self.recipe = work, hardware, mesh, recipe
        self.traffic = Traffic(mesh, hardware)
        self.compute_s = self.copy_bytes = self.activation_bytes = 0.0
        self._stack_bytes = self._kept_bytes = 0.0  # Of one microbatch in all layers: every activation; those kept.

        stack, pipeline = work.stack, work.stack.pipeline
        self._stages, self._rounds = (pipeline.num_stages, pipeline.circular_repeat) if pipeline else (1, 1)
        self._ticks = recipe.microbatches * self._rounds + self._stages - 1
        runs = recipe.accumulation * self._ticks / (self._rounds * mesh.ways(stack.stage_axes))
        recomputations = 0 if recipe.policy is None else 2 if pipeline and stack.is_repeated else 1
        self._outside = _Site(work.rows / recipe.accumulation, recipe.accumulation, 0)
        self._inside = _Site(self._outside.rows / recipe.microbatches, runs, recomputations)

    def add_weight(self, matrix: Matrix, copies: int) -> None:
        """It is gathered over the axes that also split the rows, and its gradient is summed over all of those."""
        mesh, runs = self.mesh, copies * self._site(matrix).runs
        gathered = [axis for axis in self._axes(matrix, "input", "output") if axis in matrix.row_axes]
        replicas = set(matrix.row_axes) - {*gathered, *self._axes(matrix, "expert")}
        shard = mesh.bytes({matrix.array: 1})
        whole = shard * mesh.ways(gathered)
        self.traffic.gather(3 * runs, whole, gathered, of_weights=True)  # The third scatters the gradient.
        self.traffic.sum_gradients(runs * shard, replicas)
        self.compute_s += 3 * runs * whole / self.hardware.memory_rate
        held = copies / mesh.ways(self.work.stack.stage_axes if matrix.in_stack else ())
        self.copy_bytes += held * shard * (matrix.array.itemsize < 4) + 2 * (whole - shard)

    def add_product(self, matrix: Matrix, copies: int) -> None:
        """The weight's other axes share the product: those on one side gather, or sum, the other side."""
        mesh, site, itemsize = self.mesh, self._site(matrix), matrix.array.itemsize
        tokens = matrix.uses * self._tokens(site, matrix.row_axes)
        in_axes, out_axes = (set(self._axes(matrix, side)) - set(matrix.row_axes) for side in ("input", "output"))
        in_width, out_width = matrix.size("input") / mesh.ways(in_axes), matrix.size("output") / mesh.ways(out_axes)

        def stored(side: str, axes: set[str]) -> float:
            """A side that the weight leaves whole is split like the residual stream."""
            if matrix.is_3d or (matrix.in_stack and not axes):
                axes = in_axes | out_axes if matrix.is_3d else set(self.work.stack.residual_axes) - set(matrix.row_axes)
            return tokens * matrix.size(side) * itemsize / mesh.ways(axes)

        inputs, outputs = stored("input", in_axes), stored("output", out_axes)
        is_batched = self.work.stack.pipeline is not None or "expert" in matrix.roles
        is_kept = keeps(self.recipe.policy, matrix.checkpoint_names, is_batched)
        runs, again = copies * site.runs, 0 if is_kept else site.recomputations
        flops = 2 * tokens * in_width * out_width
        self._compute(runs * (3 + again), flops / _PRODUCT_SHARE, itemsize, _ACTIVATION_TRIPS * (inputs + outputs))
        self.traffic.gather(runs * (2 + again), tokens * out_width * itemsize, in_axes)
        self.traffic.gather(runs * (2 + again), tokens * in_width * itemsize, out_axes)
        self.traffic.send(runs * (2 + again), min(inputs, outputs), self._axes(matrix, "expert"))
        if matrix.gives_logits:  # They exist in chunks, and also in float32.
            outputs = (itemsize + 4) * min(outputs / itemsize, chunks.ACCELERATOR_BUDGET)
        self._hold(matrix.in_stack, copies * (inputs + outputs), copies * outputs * is_kept)

    def add_attention(self, attention: Attention, copies: int) -> None:
        site, policy, case = self._site(attention), self.recipe.policy, attention.case
        name, itemsize = kernel(attention, self.hardware), jnp.dtype(case.dtype).itemsize
        heads = case.heads / math.gcd(case.heads, self.mesh.ways(attention.head_axes))
        queries, runs = self._tokens(site, attention.row_axes) * heads, copies * site.runs * (3 + site.recomputations)
        visited = queries * case.length / (2 if case.causal and name != "plain" else 1)
        if name in choice.FUSED:
            self._compute(runs, 4 * visited * case.head_dims / _FUSED_SHARE, itemsize, 0)
        else:
            self._compute(runs, 0, itemsize, _SCORE_BYTES_MOVED * visited)
        # The plain kernel holds a float32 logit and its probability. With another, a bias or dropout may be as large.
        score_bytes = 4 + itemsize if name == "plain" else itemsize if case.extras else 0
        scores, context = score_bytes * queries * case.length, queries * case.head_dims * itemsize
        kept = scores * keeps(policy, (), True) + context * keeps(policy, ("context",), True)
        self._hold(attention.in_stack, copies * scores, copies * kept)

    def add_stack(self) -> None:
        """What the stack holds as the backward pass starts, and what its stages pass on."""
        stack, mesh, recipe = self.work.stack, self.mesh, self.recipe
        if recipe.policy is None:
            self.activation_bytes += self._stack_bytes
            return
        matrices = [matrix for matrix in self.work.matrices if matrix.in_stack]
        width = max((min(m.size("input"), m.size("output")) * m.array.itemsize for m in matrices), default=0)
        residual = self._tokens(self._inside, ()) * width / mesh.ways(stack.residual_axes)
        runs_of_layers = self._stages * self._rounds
        saved = self._inside.runs / recipe.accumulation * (self._kept_bytes + runs_of_layers * residual)
        recomputed = 2 * self._stack_bytes / stack.blocks  # One block's activations, and their gradients.
        in_a_stage = recomputed + residual * stack.blocks / runs_of_layers
        self.activation_bytes += saved + in_a_stage * self._stages / mesh.ways(stack.stage_axes)
        if stack.pipeline:
            self.activation_bytes += 2 * recipe.microbatches * residual  # The queue, and its gradient.
            self.traffic.send(2 * recipe.accumulation * self._ticks, residual, stack.stage_axes)

    def _site(self, layer: Matrix | Attention) -> _Site:
        return self._inside if layer.in_stack else self._outside

    def _tokens(self, site: _Site, row_axes: Axes) -> int:
        return math.ceil(site.rows / self.mesh.ways(row_axes)) * self.work.positions

    def _axes(self, matrix: Matrix, *roles: str) -> list[str]:
        splits = zip(matrix.roles, self.mesh.split(matrix.array), strict=True)
        return [axis for role, axes in splits if role in roles for axis in axes]

    def _hold(self, in_stack: bool, nbytes: float, kept: float) -> None:
        if in_stack:
            self._stack_bytes, self._kept_bytes = self._stack_bytes + nbytes, self._kept_bytes + kept
        else:
            self.activation_bytes += nbytes

    def _compute(self, times: float, flops: float, itemsize: int, moved: float) -> None:
        rate = self.hardware.peak_flops(itemsize)
        self.compute_s += times * (_LAUNCH_S + flops / rate + moved / self.hardware.memory_rate)
