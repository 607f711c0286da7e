"""The mesh of devices: reading its shape, checking it against the machine, and splitting a batch over it."""

import collections
import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from rebec.core import accelerators, sharding
from rebec.core.advice import option
from rebec.core.errors import ConfigError

AXIS_NAMES = ("replica", "data", "mdl")
MAX_DEVICES = 2**20


@dataclasses.dataclass(frozen=True)
class Devices:
    """The devices of a job. Those of one node share fast links."""

    count: int
    nodes: int = 1
    processes: int = 1

    @classmethod
    def at_hand(cls) -> "Devices":
        """The devices of the job that this process is part of."""
        if jax.distributed.is_initialized() or accelerators.LAUNCHED_GPUS in os.environ:
            accelerators.check()  # Before a mesh is fitted to the wrong devices, while other processes wait.
        devices = accelerators.devices()
        sizes = _node_sizes(devices, _is_each_process_a_node(devices))
        nodes = len(sizes) if len(set(sizes)) == 1 else 1  # No axis can run between nodes of different sizes.
        return cls(jax.device_count(), nodes, jax.process_count())

    @property
    def per_node(self) -> int:
        return self.count // self.nodes

    @property
    def per_process(self) -> int:
        return self.count // self.processes

    def check(self, shape: Sequence[int]) -> None:
        needed, otherwise = math.prod(shape), f"{option('--mesh=auto')} for a mesh that fits"
        if self.processes > 1 and needed != self.count:
            raise ConfigError(
                f"The mesh {list(shape)} needs {needed} devices, and the job's {self.processes} processes have "
                f"{self.count} in all. Ask for {needed}, or use {otherwise}."
            )
        if needed > self.count:
            accelerators.check()  # The devices may be there, and JAX unable to use them.
            raise ConfigError(
                f"The mesh {list(shape)} needs {needed} devices, and this machine has {self.count}. Use "
                f"{option(f'--cpu_devices={needed}')} to try it on virtual ones, or {otherwise}."
            )


def _is_each_process_a_node(devices: Sequence[jax.Device]) -> bool:
    """Otherwise a node is what XLA calls a slice: a TPU slice, or the GPUs of one host.

    `launch` checks a job with each pod as a node, and Kubernetes may then put any number of pods on a host.
    """
    if devices[0].platform != "gpu":
        return devices[0].platform == "cpu"
    is_launched_so = os.environ.get(accelerators.LAUNCHED_NODES) == str(jax.process_count())
    return is_launched_so or len(set(_node_sizes(devices, by_process=False))) > 1


def _node_sizes(devices: Sequence[jax.Device], by_process: bool) -> list[int]:
    nodes = (device.process_index if by_process else getattr(device, "slice_index", 0) for device in devices)
    return list(collections.Counter(nodes).values())


def batch_axes(inputs_split_mapping: Mapping[str, Any] | None, axis_names: Sequence[str]) -> tuple[str, ...]:
    """The mesh axes that split the rows of a batch. Unless the task says, all but the last of several."""
    if not inputs_split_mapping:
        return tuple(axis_names[:-1] or axis_names)
    name, mapping = min(inputs_split_mapping.items())
    return sharding.axes_of(
        sharding.to_spec(mapping, [1] * len(mapping), axis_names, f"inputs_split_mapping.{name}")[0]
    )


def batch_spec(shape: Sequence[int], inputs_split_mapping: Mapping[str, Any] | None, axis_names: Sequence[str]) -> Any:
    mapping = (inputs_split_mapping or {}).get(f"map_{len(shape)}d")
    if mapping is None:
        mapping = [batch_axes(inputs_split_mapping, axis_names), *[None] * len(shape)][: len(shape)]
    return sharding.to_spec(mapping, shape, axis_names, "A batch entry") if shape else PartitionSpec()


def batch_placement(
    mesh: Mesh | AbstractMesh, inputs_split_mapping: Mapping[str, Any] | None, shape: Sequence[int]
) -> NamedSharding:
    spec = batch_spec(shape, inputs_split_mapping, mesh.axis_names)
    return NamedSharding(mesh, sharding.fit_spec(spec, shape, mesh))


def parse_shape(text: str, axis_names: Sequence[str], devices: int) -> list[int]:
    try:
        shape = [int(size) for size in text.strip("[]()").split(",")]
    except ValueError:
        raise ConfigError(f"--mesh={text} must be auto, or a size for each of {', '.join(axis_names)}.") from None
    return complete_shape(shape, axis_names, devices)


def complete_shape(shape: Sequence[int], axis_names: Sequence[str], devices: int) -> list[int]:
    """Checks a shape, and gives a -1 in it the remaining devices."""
    if len(shape) != len(axis_names):
        raise ConfigError(f"The mesh {list(shape)} needs {len(axis_names)} sizes, for {', '.join(axis_names)}.")
    fixed = [size for size in shape if size != -1]
    if min(fixed, default=1) < 1 or len(fixed) < len(shape) - 1 or math.prod(fixed) > MAX_DEVICES:
        raise ConfigError(
            f"The mesh {list(shape)} needs sizes from 1, at most one -1, and at most {MAX_DEVICES} devices."
        )
    if -1 in shape and devices % math.prod(fixed):
        accelerators.check()  # The devices may be there, and JAX unable to use them.
        raise ConfigError(
            f"The mesh {list(shape)} needs a multiple of {math.prod(fixed)} devices, and there are {devices}. "
            f"To try it on virtual ones, use {option(f'--cpu_devices={math.prod(fixed)}')}."
        )
    return [devices // math.prod(fixed) if size == -1 else size for size in shape]


def describe(mesh: Mesh | AbstractMesh) -> str:
    return " x ".join(f"{name} {size}" for name, size in mesh.shape.items())


def abstract(shape: Sequence[int], axis_names: Sequence[str]) -> AbstractMesh:
    return AbstractMesh(tuple(shape), tuple(axis_names), (AxisType.Auto,) * len(shape))


def between_nodes(shape: Sequence[int], nodes: int, wanted: Sequence[int] | None = None) -> list[int]:
    """How many nodes each axis spans: as `wanted`, where that fits, and else the leading axes."""
    spans = [1] * len(shape)
    for sizes in (wanted or [], shape):
        for axis, size in enumerate(sizes):
            spans[axis] *= math.gcd(nodes // math.prod(spans), size // spans[axis], shape[axis] // spans[axis])
    return spans


def create(shape: Sequence[int], axis_names: Sequence[str], dcn_shape: Sequence[int] | None = None) -> Mesh:
    """A mesh of the devices at hand. In one process, of the first ones, if it needs fewer than there are."""
    at_hand, devices, needed = Devices.at_hand(), jax.devices(), math.prod(shape)
    at_hand.check(shape)
    # A mesh such as [2, 1, 8] fits a TPU slice of 4 x 4 only if an axis of the slice may be split.
    if at_hand.nodes > 1:
        dcn = between_nodes(shape, at_hand.nodes, dcn_shape)
        ici = [size // span for size, span in zip(shape, dcn, strict=True)]
        grid = mesh_utils.create_hybrid_device_mesh(
            ici, dcn, devices, process_is_granule=_is_each_process_a_node(devices), allow_split_physical_axes=True
        )
    elif needed == len(devices):
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    else:
        grid = np.array(devices[:needed]).reshape(shape)
    return Mesh(grid, tuple(axis_names), (AxisType.Auto,) * len(shape))
