"""Traces a model on abstract shapes, to find the record of each weight and the FLOPs of a token."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
from flax import linen as nn
from flax import traverse_util
from flax.typing import VariableDict
from jax.sharding import AbstractMesh, PartitionSpec
from jaxtyping import PRNGKeyArray

from rebec.core import sharding
from rebec.core.hints import Batch
from rebec.layers import context
from rebec.layers.kernels.operands import Case
from rebec.layers.weights import ModelReport, Role, Weight, WeightHParams

# A variable as an abstract `init` returns it. It is boxed if its module annotates its sharding.
_Variable = jax.ShapeDtypeStruct | nn.Partitioned


class Inventory(NamedTuple):
    """What one trace tells about a model on a mesh."""

    weights: dict[str, Weight]  # The record of each weight, by path. The mesh divides each `spec` evenly.
    flops_per_token: float  # The FLOPs of matmuls, forward and backward. Causal attention counts as half.
    attention_cases: list[tuple[Case, str]]  # Each case comes with the kernel that its layers ask for.
    notes: list[str]  # Warnings for the user, such as about sizes that the mesh does not divide.

    @property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.weights.values() if weight.role != Role.STATE)


def take(init: Callable[[PRNGKeyArray, Batch], VariableDict], batch: Batch, mesh: AbstractMesh) -> Inventory:
    """Returns the inventory of the model whose variables `init(key, batch)` gives. It allocates no array."""
    report = ModelReport()
    with context.enter(report=report):
        variables = jax.eval_shape(lambda batch: init(jax.random.key(0), batch), batch)
    leaves = {
        (collection, path): leaf
        for collection, tree in variables.items()
        for path, leaf in sorted(traverse_util.flatten_dict(tree).items())
    }
    weights = {}
    uneven = []  # The weights that are sharded less finely than they ask, each with the spec that it asks for.
    for (collection, path), leaf in leaves.items():
        name = "/".join(path)
        stack = report.stack_axes(path)
        hparams = report.weights.get(path) or _of_plain_linen(leaf, len(stack))
        shape = _unboxed(leaf).shape
        mapping = [*(axis.mesh_axis for axis in stack), *hparams.spec(mesh.axis_names, name)]
        spec = sharding.to_spec(mapping, shape, mesh.axis_names, f"The stacked weight {name}")
        fitted_spec = sharding.fit_spec(spec, shape, mesh)
        slices = report.unrolled_paths(path)
        role = Role.TRAINED if collection == "params" else Role.STATE
        weight = Weight(name, hparams, stack, fitted_spec, collection, slices, role, report.standard_path(path))
        weights[name] = weight
        if _num_shards(weight.spec, mesh) < _num_shards(spec, mesh):
            uneven.append((weight, spec))
    notes = [*_uneven_notes(uneven, mesh), *sorted(report.notes)]
    return Inventory(weights, _flops_per_token(weights, report), sorted(report.attention_cases, key=str), notes)


def _unboxed(leaf: _Variable) -> jax.ShapeDtypeStruct:
    """Returns a variable's value. Under a mesh, `nn.unbox` would try to shard the abstract value."""
    return leaf.value if isinstance(leaf, nn.Partitioned) else leaf


def _of_plain_linen(leaf: _Variable, stack_rank: int) -> WeightHParams:
    """Describes a weight of a plain Linen module. It has no `init`, since the module's initializer gives its value."""
    value = _unboxed(leaf)
    mapping = leaf.names[stack_rank:] if isinstance(leaf, nn.Partitioned) else None
    return WeightHParams(value.shape[stack_rank:], dtype=value.dtype, tensor_split_dims_mapping=mapping)


def _num_shards(spec: PartitionSpec, mesh: AbstractMesh) -> int:
    return math.prod(sharding.num_shards(entry, mesh) for entry in spec)


def _uneven_notes(uneven: list[tuple[Weight, PartitionSpec]], mesh: AbstractMesh) -> list[str]:
    """Returns a note for each size that its mesh axes do not divide. The note names the largest such weight."""
    groups: dict[tuple[int, int], dict[str, tuple[Weight, float]]] = {}
    for weight, wanted in uneven:
        extra_bytes = weight.nbytes * (1 / _num_shards(weight.spec, mesh) - 1 / _num_shards(wanted, mesh))
        for size, entry in zip(weight.shape, wanted, strict=True):
            ways = sharding.num_shards(entry, mesh)
            if size % ways:
                groups.setdefault((size, ways), {})[weight.path] = weight, extra_bytes
    notes = []
    for (size, ways), group in groups.items():
        largest = max(group, key=lambda path: group[path][0].size)
        others = f" and {len(group) - 1} more" if len(group) > 1 else ""
        notes.append(
            f"A dimension of {size} does not split {ways} ways, so it is stored less finely in {largest}{others}: "
            f"{sum(extra for _, extra in group.values()):,.0f} more bytes on each device. "
            f"The next size that divides is {size + -size % ways}."
        )
    return notes


def _flops_per_token(weights: dict[str, Weight], report: ModelReport) -> float:
    def matmuls(weight: Weight) -> float:
        declared = weight.hparams.products_per_token
        if declared is not None:
            return declared
        return 1 if weight.role != Role.STATE and len(weight.hparams.shape) > 1 else 0

    def copies(path: tuple[str, ...]) -> int:
        return math.prod(axis.size for axis in report.stack_axes(path))

    attention = sum(flops * copies(path) for path, flops in report.attention_flops.items())
    forward = attention + sum(2 * weight.size * matmuls(weight) for weight in weights.values())
    return 3 * forward  # The backward pass costs twice the forward pass.
