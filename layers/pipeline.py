"""Pipeline parallelism within one program: all stages run at once, under `vmap`, and pass their outputs along.

S: stages, R: circular repeats, M: microbatches. At tick t, stage s works on item t - s of the R·M items.
"""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.sharding import PartitionSpec
from jaxtyping import Array

from rebec.core import sharding
from rebec.core.config import Config, template_field
from rebec.core.errors import ConfigError
from rebec.core.tags import Layout
from rebec.layers import context
from rebec.layers.base import NON_TRAINABLE, BaseLayer
from rebec.layers.checkpoint_policy import AutodiffCheckpointType, custom_policy
from rebec.layers.repeats import in_sequence, with_slice
from rebec.layers.weights import StackAxis


class Pipeline(BaseLayer):
    stage_tpl: Config[Any] = template_field(None)
    num_stages: int = 1
    circular_repeat: int = 1
    num_microbatches: Annotated[int | None, Layout] = None
    microbatch_size: Annotated[int | None, Layout] = None
    # Each stage stores a share of the waiting microbatches, not all of them.
    stream_io: Annotated[bool, Layout] = False
    # Each stage looks up its masks and positions, rather than being passed them.
    broadcast_inputs: Annotated[bool, Layout] = False
    checkpoint_policy: Annotated[AutodiffCheckpointType, Layout] = AutodiffCheckpointType.SAVE_ITERATION_INPUT

    supports_cache = True

    def setup(self) -> None:
        self.create_child("body", self.stage_tpl)

    def __call__(self, inputs: Array, *args: Any, **kwargs: Any) -> Array:
        """Equals running the stages in order. The further arguments are split into microbatches with `inputs`."""
        if context.current().is_decoding:
            return self._run_in_order(inputs, args, kwargs)
        batch, rows = len(inputs), context.current().rows
        microbatches, mesh_axis = self._count_microbatches(batch), self._mesh_axis()
        if self.is_initializing():
            return self._run_in_order(inputs, args, kwargs)
        self._refuse_state()
        groups = self.num_stages if self.stream_io else 1

        def split(x: Array) -> Array:
            """To [groups, M / groups, rows, ...]. Strided, so that each device keeps the rows that it has."""
            x = jnp.broadcast_to(x, (batch, *x.shape[1:]))
            return x.reshape(groups, -1, microbatches // groups, *x.shape[1:]).swapaxes(1, 2)

        side = (args, kwargs, jnp.arange(batch) if rows is None else rows)
        side = jax.tree.map(lambda x: split(x).reshape(microbatches, -1, *x.shape[1:]), side)
        return self._run(split(inputs), side, mesh_axis).swapaxes(1, 2).reshape(inputs.shape)

    def _run(self, queue: Array, side: Any, mesh_axis: str | None) -> Array:
        """`queue` holds each microbatch while it waits: first its input, between rounds its state, last its output."""
        stages, (groups, slots) = jnp.arange(self.num_stages), queue.shape[:2]
        microbatches = groups * slots
        num_items = self.circular_repeat * microbatches

        def on_stages(x: Array) -> Array:
            spec = PartitionSpec(mesh_axis, *[PartitionSpec.UNCONSTRAINED] * (x.ndim - 1))
            return jax.lax.with_sharding_constraint(x, spec) if mesh_axis and len(x) > 1 else x

        def shift(entering: Array, earlier: Array) -> Array:
            return on_stages(jnp.where(_leading(stages == 0, earlier), entering, jnp.roll(earlier, 1, axis=0)))

        def side_of(item: Array) -> Any:
            return jax.tree.map(lambda x: x[item % microbatches], side)

        def tick(body: nn.Module, carry: Any, items: Array) -> tuple[Any, context.Notes]:
            queue, x, stage_side = carry
            is_real = (items >= 0) & (items < num_items)
            slot, is_home = items % slots, (items % microbatches // slots)[:, None] == jnp.arange(groups)
            # A masked sum and a masked update, because indexing the groups would gather the whole queue.
            x = shift(jnp.where(_leading(is_home[0], x), queue[:, slot[0]], 0).sum(axis=0), x)
            stage_side = side_of(items) if self.broadcast_inputs else jax.tree.map(shift, side_of(items[0]), stage_side)
            rounds = jnp.clip(items // microbatches, 0, self.circular_repeat - 1)
            x, notes = self._run_stages(body, x, stage_side, rounds, mesh_axis)
            finished = jnp.where(_leading(is_home[-1] & is_real[-1], x), x[-1], queue[:, slot[-1]])
            queue = on_stages(queue.at[:, slot[-1]].set(finished))
            return (queue, x, stage_side), jax.tree.map(lambda note: jnp.where(is_real, note, 0), notes)

        scan = nn.scan(tick, variable_broadcast=True, split_rngs={True: True}, check_constancy_invariants=False)
        items = jnp.arange(num_items + self.num_stages - 1)[:, None] - stages
        idle = jnp.zeros((self.num_stages, *queue.shape[2:]), queue.dtype)
        (queue, _, _), notes = scan(self.body, (on_stages(queue), idle, side_of(0 * stages)), items)
        aux_losses = [loss / microbatches for loss in notes.aux_losses]
        context.hand_up(context.Notes(aux_losses, jax.tree.map(lambda x: x.sum(axis=0) / num_items, notes.summaries)))
        return queue

    @nn.nowrap
    def _run_stages(self, body: nn.Module, x: Array, side: Any, rounds: Array, mesh_axis: str | None) -> Any:
        is_circular = self.circular_repeat > 1
        batch_axes = tuple(axis for axis in context.current().batch_axes if axis != mesh_axis)

        def run_stage(body: nn.Module, x: Array, side: Any, round_index: Array, stage: Array) -> Any:
            args, kwargs, rows = side
            depth = context.deeper(round_index * self.num_stages + stage, self.circular_repeat * self.num_stages)

            def call(body: nn.Module) -> Array:
                return body(x, *args, **kwargs)

            run = with_slice(call, round_index) if is_circular else call
            with context.enter(depth=depth, rows=rows, batch_axes=batch_axes, runs_stages_at_once=True) as notes:
                return run(body).astype(x.dtype), notes

        run_all = nn.vmap(
            nn.remat(run_stage, policy=custom_policy(self.checkpoint_policy), prevent_cse=False),
            variable_axes={True: int(is_circular)},
            split_rngs={True: True},
            spmd_axis_name=mesh_axis,
        )
        return run_all(body, x, side, rounds, jnp.arange(self.num_stages))

    @nn.nowrap
    def _run_in_order(self, inputs: Array, args: Any, kwargs: Any) -> Array:
        """Runs the stages one after another, as decoding must. It is also the simplest way to create the weights."""
        axes = [StackAxis("round", self.circular_repeat)] if self.circular_repeat > 1 else []
        axes.append(StackAxis("stage", self.num_stages, *(self.weight_split_dims_mapping.wt or ())))
        context.current().survey.stacks[self.path] = axes

        def run(body: nn.Module, x: Array, axes: list[StackAxis]) -> Array:
            if not axes:
                return body(x, *args, **kwargs)
            return in_sequence(lambda body, x: run(body, x, axes[1:]), body, x, axes[0], policy=None)

        outputs = run(self.body, inputs, axes)
        if self.variables.get(NON_TRAINABLE):
            raise ConfigError(f"{self.label}: a pipeline cannot hold non-trainable variables. Use repeated layers.")
        return outputs

    @nn.nowrap
    def _refuse_state(self) -> None:
        """All ticks read the same variables, so an update, such as one of BatchNorm's statistics, would be lost."""
        for collection in self.variables:
            if collection != "params" and self.is_mutable_collection(collection):
                raise ConfigError(
                    f"{self.label}: a pipeline cannot update non-trainable variables, and its layers have some in "
                    f"{collection!r}. Use repeated layers, or a layer without state, such as LayerNorm."
                )

    @nn.nowrap
    def _mesh_axis(self) -> str | None:
        mesh = sharding.current_mesh()
        if mesh.empty:
            return None
        (axis,) = sharding.to_spec(self.weight_split_dims_mapping.wt, [self.num_stages], mesh.axis_names, self.label)
        if self.num_stages % (size := sharding.num_shards(axis, mesh)):
            raise ConfigError(f"NUM_STAGES={self.num_stages} cannot be spread over a mesh whose {axis} axis is {size}.")
        return axis

    @nn.nowrap
    def _count_microbatches(self, batch: int) -> int:
        count, size, stages = self.num_microbatches, self.microbatch_size, self.num_stages
        if (count is None) == (size is None):
            raise ConfigError(f"Set exactly one of NUM_MICROBATCHES (now {count}) and MICROBATCH_SIZE (now {size}).")
        given = f"NUM_MICROBATCHES={count}" if count else f"MICROBATCH_SIZE={size}"
        if batch % (count or size or 1):
            raise ConfigError(f"{given} must divide the batch of {batch} rows (BATCH_SIZE over GRAD_ACCUM_STEPS).")
        count = count or batch // (size or 1)
        if self.stream_io and count % stages:
            raise ConfigError(f"STREAM_IO needs NUM_STAGES={stages} to divide the {count} microbatches ({given}).")
        if self.circular_repeat > 1 and count < stages:
            raise ConfigError(
                f"CIRCULAR_REPEAT needs at least NUM_STAGES={stages} microbatches; {given} gives {count}."
            )
        return count


def _leading(flags: Array, like: Array) -> Array:
    """Shapes a vector to broadcast along the first dimension of an array with the rank of `like`."""
    return flags.reshape(-1, *[1] * (like.ndim - 1))
