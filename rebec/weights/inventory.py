"""Takes stock of a model on abstract shapes: the record of each weight, and the FLOPs of a token."""

import math
from typing import Any, NamedTuple

import jax
from flax import linen as nn
from flax import traverse_util
from jax.sharding import AbstractMesh, PartitionSpec

from rebec.core import sharding
from rebec.layers import context
from rebec.layers.kernels.operands import Case
from rebec.layers.weights import ModelReport, Role, Weight, WeightHParams


class Inventory(NamedTuple):
    weights: dict[str, Weight]  # By path. Each `spec` is one that the mesh divides evenly.
    flops_per_token: float  # Of matrix products, forward and backward, with causal attention counted as half.
    attention_cases: list[tuple[Case, str]]  # Each with the kernel that its layers ask for.
    notes: list[str]  # On sizes that the mesh does not divide.

    @property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.weights.values() if weight.role != Role.STATE)


def take(init: Any, batch: Any, mesh: AbstractMesh) -> Inventory:
    """`init(key, batch)` gives the model's variables."""
    report = ModelReport()
    with context.enter(report=report):
        variables = jax.eval_shape(lambda batch: init(jax.random.key(0), batch), batch)
    leaves = {
        (collection, path): leaf
        for collection, tree in variables.items()
        for path, leaf in sorted(traverse_util.flatten_dict(tree).items())
    }
    weights, uneven = {}, []
    for (collection, path), leaf in leaves.items():
        name, stack = "/".join(path), report.stack_axes(path)
        hparams = report.weights.get(path) or _of_plain_linen(leaf, len(stack))
        shape = _unboxed(leaf).shape
        mapping = [*(axis.mesh_axis for axis in stack), *hparams.spec(mesh.axis_names, name)]
        spec = sharding.to_spec(mapping, shape, mesh.axis_names, f"The stacked weight {name}")
        slices, standard_path = report.unrolled_paths(path), report.standard_path(path)
        role = Role.TRAINED if collection == "params" else Role.STATE
        weight = Weight(
            name, hparams, stack, sharding.fit_spec(spec, shape, mesh), collection, slices, role, standard_path
        )
        weights[name] = weight
        if _shards(weight.spec, mesh) < _shards(spec, mesh):
            uneven.append((weight, spec))
    notes = [*_uneven_notes(uneven, mesh), *sorted(report.notes)]
    return Inventory(weights, _flops_per_token(weights, report), sorted(report.attention_cases, key=str), notes)


def _unboxed(leaf: Any) -> Any:
    """Not `nn.unbox`, which under a mesh would try to split the abstract value."""
    return leaf.value if isinstance(leaf, nn.Partitioned) else leaf


def _of_plain_linen(leaf: Any, stack_rank: int) -> WeightHParams:
    """With no `init`: such a weight gets its first value from its module's own initializer."""
    value = _unboxed(leaf)
    mapping = leaf.names[stack_rank:] if isinstance(leaf, nn.Partitioned) else None
    return WeightHParams(value.shape[stack_rank:], dtype=value.dtype, tensor_split_dims_mapping=mapping)


def _shards(spec: PartitionSpec, mesh: AbstractMesh) -> int:
    return math.prod(sharding.num_shards(entry, mesh) for entry in spec)


def _uneven_notes(uneven: list[tuple[Weight, PartitionSpec]], mesh: AbstractMesh) -> list[str]:
    """One note for each size that its axes do not divide, naming the largest weight that has it."""
    groups: dict[tuple[int, int], dict[str, tuple[Weight, float]]] = {}
    for weight, wanted in uneven:
        extra_bytes = weight.nbytes * (1 / _shards(weight.spec, mesh) - 1 / _shards(wanted, mesh))
        for size, entry in zip(weight.shape, wanted, strict=True):
            if size % (ways := sharding.num_shards(entry, mesh)):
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
    def products(weight: Weight) -> float:
        if (declared := weight.hparams.products_per_token) is not None:
            return declared
        return 1 if weight.role != Role.STATE and len(weight.hparams.shape) > 1 else 0

    def copies(path: tuple[str, ...]) -> int:
        return math.prod(axis.size for axis in report.stack_axes(path))

    attention = sum(flops * copies(path) for path, flops in report.attention_flops.items())
    return 3 * (attention + sum(2 * weight.size * products(weight) for weight in weights.values()))
