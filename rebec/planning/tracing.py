"""Finds a job's workload, from one trace of its model on abstract shapes."""

import collections
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.sharding import AbstractMesh, PartitionSpec

from rebec.core import sharding
from rebec.core.hints import Batch, SplitDims
from rebec.data.base import num_rows
from rebec.layers.checkpoint_policy import AutodiffCheckpointType
from rebec.layers.kernels.operands import Case, Operands
from rebec.layers.pipeline import Pipeline
from rebec.layers.repeats import Repeat
from rebec.layers.softmax import BaseSoftmax
from rebec.layers.stacks import StackedTransformer
from rebec.layers.weights import Role, Weight, place
from rebec.planning.workload import Attention, Axes, Matrix, Stack, Stored, Workload
from rebec.trainer.job import Job
from rebec.trainer.program import Program
from rebec.trainer.task import SingleTask

# By the name of a layer, what checkpoint policies call its product.
_CHECKPOINT_NAMES = {
    "combined_qkv": ("combined_qkv_proj", "query_proj"),
    "query": ("query_proj",),
    "key": ("key_proj",),
    "value": ("value_proj",),
    "post": ("out_proj",),
    "ffn_layer1": ("ffn1",),
    "ffn_layer1_gate": ("ffn1",),
    "ffn_layer2": ("ffn2",),
}


def measure(job: Job, batch: Batch) -> Workload:
    """Returns what the planner works from, at the cost of one trace of the model."""
    alone = job.on_one_device()  # Axes of size 1 divide everything, so every spec stays as it was written.
    task, mesh = alone.task, alone.abstract_mesh
    trace = _Trace(task, mesh, batch)
    program, state = trace.program, trace.program.abstract_state
    matrices: collections.Counter[Matrix] = collections.Counter()
    for weight in program.weights.values():
        if weight.role != Role.STATE and len(weight.hparams.shape) > 1:
            matrices[trace.matrix(weight)] += math.prod(weight.stack_shape)
    attentions: collections.Counter[Attention] = collections.Counter()
    for path in trace.operands:
        own = next(weight for weight in program.weights.values() if weight.path.startswith(f"{path}/"))
        attentions[trace.attention(path)] += math.prod(own.stack_shape)
    return Workload(
        axis_names=mesh.axis_names,
        batch_axes=trace.batch_axes,
        rows=num_rows(program.abstract_batch),
        positions=max(map(_positions, jax.tree.leaves(program.abstract_batch))),
        accumulation=task.train.grad_accum_steps,
        has_statistics=any(weight.role == Role.STATE for weight in program.weights.values()),
        parameters=program.inventory.parameters,
        weights=_count(state.weights),
        trained=_count(program.model.trained_of(state.weights)),
        optimizer=_count((state.step, state.optimizer)),
        matrices=matrices,
        attentions=attentions,
        stack=trace.stack(),
    )


def _count(tree: Any) -> Mapping[Stored, int]:
    def stored(x: Any) -> Stored:
        spec = x.sharding.spec
        return Stored(x.shape, PartitionSpec(*spec, *[None] * (x.ndim - len(spec))), x.dtype.itemsize)

    return collections.Counter(map(stored, jax.tree.leaves(tree)))


def _positions(entry: Any) -> int:
    """Of a row of ids, or of vectors."""
    return math.prod(entry.shape[1:] if jnp.issubdtype(entry.dtype, jnp.integer) else entry.shape[1:-1])


class _Trace:
    """The layers that a model calls, by path, and the operands of its attention."""

    def __init__(self, task: SingleTask, mesh: AbstractMesh, batch: Any) -> None:
        self.layers: dict[str, Any] = {}
        self.operands: dict[str, Operands] = {}
        with nn.intercept_methods(self._note):
            self.program = Program(task, mesh, batch)
        self.batch_axes = self.program.model.batch_axes
        stack_axes = (axis for weight in self.program.weights.values() for axis in weight.stack)
        self._stage_axes = self._axes(next(([axis.mesh_axis] for axis in stack_axes if axis.name == "stage"), None))

    def matrix(self, weight: Weight) -> Matrix:
        owners, shape = self._owners(weight.path), tuple(weight.hparams.shape)
        layer, names = owners[-1], list(weight.hparams.dim_names or [""] * len(shape))
        # One dimension is one side of the product, and the rest are the other, as in [model, heads, head].
        alone = names.index("model") if "model" in names else 0 if shape[0] >= shape[-1] else len(shape) - 1
        is_output = alone == len(shape) - 1 or getattr(layer, "is_output_projection", False)
        roles = ["input" if (dim == alone) != is_output else "output" for dim in range(len(shape))]
        uses = 1 if weight.hparams.products_per_token is None else weight.hparams.products_per_token
        if names[0] == "expert":
            roles[0], uses = "expert", uses * shape[0]
        out = _mapping(layer, "out") if uses else None
        is_3d = bool(out and layer.matmul_3d)
        row_axes = self._row_axes(weight.path, out or _mapping(layer, "gsm"))
        dtype = getattr(layer, "fprop_dtype", None) or getattr(layer, "dtype", None) or weight.hparams.dtype
        return Matrix(
            array=Stored(shape, PartitionSpec(*weight.spec[len(weight.stack) :]), jnp.dtype(dtype).itemsize),
            roles=tuple(roles),
            uses=uses,
            row_axes=row_axes[:1] if is_3d else row_axes,
            checkpoint_names=tuple(name for owner in owners for name in _CHECKPOINT_NAMES.get(owner.name, ())),
            in_stack=self._is_in_stack(weight.path),
            is_3d=is_3d,
            gives_logits=any(isinstance(owner, BaseSoftmax) for owner in owners),
        )

    def attention(self, path: str) -> Attention:
        layer, operands = self.layers[path], self.operands[path]
        blnh = _mapping(layer, "blnh")
        return Attention(
            case=Case.of(operands, layer.atten_logit_cap, layer.attention_extra_logit),
            kernel=layer.kernel,
            row_axes=self._row_axes(path, blnh),
            head_axes=self._axes(blnh and blnh[2:3]),
            in_stack=self._is_in_stack(path),
        )

    def stack(self) -> Stack:
        def first(cls: Any) -> Any:
            return next((layer for layer in self.layers.values() if isinstance(layer, cls)), None)

        pipeline, repeat, unrolled = first(Pipeline), first(Repeat), first(StackedTransformer)
        recomputed = pipeline or repeat or (unrolled if unrolled and unrolled.remat else None)
        weights = [weight for weight in self.program.weights.values() if self._is_in_stack(weight.path)]
        if pipeline or repeat:
            blocks = [math.prod(weight.stack_shape) for weight in weights]
        else:
            blocks = list(collections.Counter(place(weight.path) for weight in weights).values())
        residual = next((_mapping(self.layers[path], "bld") for path in self.operands), None)
        return Stack(
            policy=recomputed and AutodiffCheckpointType(recomputed.checkpoint_policy),
            blocks=max(blocks, default=1),
            is_repeated=repeat is not None,
            pipeline=pipeline,
            stage_axes=self._stage_axes,
            residual_axes=self._axes(residual) or self._stack_row_axes,
        )

    def _note(self, call: Any, args: Any, kwargs: Any, method: Any) -> Any:
        if method.module.scope is not None:
            self.layers[path := "/".join(method.module.path)] = method.module
            if args and isinstance(args[0], Operands):
                self.operands[path] = args[0]
        return call(*args, **kwargs)

    def _owners(self, path: str) -> list[Any]:
        """The layers that hold this path, outermost first."""
        parts = path.split("/")
        return [self.layers[owner] for end in range(len(parts)) if (owner := "/".join(parts[:end])) in self.layers]

    def _is_in_stack(self, path: str) -> bool:
        return any(isinstance(owner, StackedTransformer | Repeat | Pipeline) for owner in self._owners(path))

    @property
    def _stack_row_axes(self) -> Axes:
        return tuple(axis for axis in self.batch_axes if axis not in self._stage_axes)

    def _row_axes(self, path: str, mapping: SplitDims) -> Axes:
        """As an activation's mapping says, or else as the batch is split."""
        if mapping:
            return self._axes(mapping[:1])
        return self._stack_row_axes if self._is_in_stack(path) else self.batch_axes

    def _axes(self, mapping: SplitDims) -> Axes:
        spec = sharding.to_spec(mapping, [1] * len(mapping or ()), self.program.mesh.axis_names, "An activation")
        return tuple(axis for entry in spec for axis in sharding.axes_of(entry))


def _mapping(layer: Any, activation: str) -> SplitDims:
    return getattr(getattr(layer, "activation_split_dims_mapping", None), activation, None)
