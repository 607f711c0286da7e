"""From split mappings, as configs hold them, to partition specs on the current mesh."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jaxtyping import Array

from rebec.core.errors import ConfigError, did_you_mean
from rebec.core.hints import SplitDims


def current_mesh() -> AbstractMesh:
    """The mesh of the enclosing `jax.set_mesh`; `.empty` without one."""
    return jax.sharding.get_abstract_mesh()


def axes_of(entry: Any) -> tuple[Any, ...]:
    """The mesh axes in one entry of a mapping or a spec."""
    return tuple(axis for axis in (entry if isinstance(entry, list | tuple) else [entry]) if axis not in (None, -1))


def num_shards(entry: Any, mesh: Mesh | AbstractMesh) -> int:
    return math.prod(mesh.shape[axis] for axis in axes_of(entry))


def to_spec(mapping: SplitDims, shape: Sequence[int], axis_names: Sequence[str], subject: str) -> PartitionSpec:
    """Checks the mapping of an array, which `subject` names in the error. JAX itself pads a short one in silence."""
    if mapping is None:
        return PartitionSpec(*[None] * len(shape))

    def refuse(problem: str) -> ConfigError:
        return ConfigError(f"{subject} has shape {list(shape)} and is split as {mapping!r}: {problem}")

    if isinstance(mapping, str) or len(mapping) != len(shape):
        raise refuse(f"give one entry for each of its {len(shape)} dimensions, with None for those that stay whole.")
    known = dict(enumerate(axis_names)) | {name: name for name in axis_names}
    used = [axis for entry in mapping for axis in axes_of(entry)]
    for axis in used:
        if axis not in known:
            hint = did_you_mean(str(axis), axis_names)
            raise refuse(f"the mesh has no axis {axis!r}; its axes are {', '.join(axis_names)}.{hint}")
        if [known.get(other) for other in used].count(known[axis]) > 1:
            raise refuse(f"the mesh axis {known[axis]!r} is used twice; an axis can split only one dimension.")
    return PartitionSpec(*(tuple(known[axis] for axis in axes_of(entry)) or None for entry in mapping))


def fit_spec(spec: PartitionSpec, shape: Sequence[int], mesh: Mesh | AbstractMesh) -> PartitionSpec:
    """Drops each mesh axis that does not divide its dimension. Nothing is padded, so no shape depends on the mesh."""
    entries = []
    for entry, size in zip(spec, shape, strict=True):
        kept: tuple[str, ...] = ()
        for axis in axes_of(entry):
            kept += (axis,) if size % num_shards((*kept, axis), mesh) == 0 else ()
        entries.append(kept or None)
    return PartitionSpec(*entries)


def maybe_shard(
    x: Array,
    split_dims_mapping: SplitDims = None,
    mesh_axis_names: Sequence[str] | None = None,
    subject: str = "An activation",
) -> Array:
    """Tells the compiler how to split `x`. Does nothing without a mapping, axis names or a mesh."""
    if split_dims_mapping is None or mesh_axis_names is None or current_mesh().empty:
        return x
    return jax.lax.with_sharding_constraint(x, to_spec(split_dims_mapping, x.shape, mesh_axis_names, subject))
