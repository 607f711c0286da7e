"""A mesh laid over nodes: how finely it splits an array, and what its collectives send over which links."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from rebec.core import mesh as meshes
from rebec.core import sharding
from rebec.core.hardware import Hardware
from rebec.planning.workload import Axes, Stored

_LINK_SHARE = 0.7  # Of a link's peak rate, what a collective reaches.
_HIDDEN_SHARE = 0.5  # Of the time that weights and gradients travel, what passes behind arithmetic.
_START_S, _NETWORK_HOP_S = 10e-6, 10e-6  # The latency of a collective, and what each further node adds to it.


class Placement:
    def __init__(self, shape: Sequence[int], axis_names: Axes, nodes: int) -> None:
        self.shape, self._mesh = list(shape), meshes.abstract(shape, axis_names)
        self._sizes = dict(zip(axis_names, shape, strict=True))
        self._spans = dict(zip(axis_names, meshes.between_nodes(shape, nodes), strict=True))
        self._splits: dict[Stored, list[Axes]] = {}

    def ways(self, axes: Iterable[str]) -> int:
        """How many devices a group along these axes has."""
        return math.prod(self._sizes[axis] for axis in axes)

    def nodes(self, axes: Iterable[str]) -> int:
        """How many nodes they are in."""
        return math.prod(self._spans[axis] for axis in axes)

    def split(self, array: Stored) -> list[Axes]:
        """The axes that really split each dimension, by the trainer's own rule."""
        if array not in self._splits:
            self._splits[array] = list(map(sharding.axes_of, sharding.fit_spec(array.spec, array.shape, self._mesh)))
        return self._splits[array]

    def bytes(self, arrays: Mapping[Stored, int]) -> int:
        """On each device, for so many of each array."""
        return sum(
            count * array.itemsize * math.prod(array.shape) // math.prod(map(self.ways, self.split(array)))
            for array, count in arrays.items()
        )


class Traffic:
    """A running sum of what one device sends, and of the time that it waits for that."""

    def __init__(self, mesh: Placement, hardware: Hardware) -> None:
        self._mesh, self._hardware = mesh, hardware
        self.within_nodes = self.between_nodes = self.waiting_s = 0.0

    def gather(self, times: float, nbytes: float, axes: Collection[str], of_weights: bool = False) -> None:
        """An all-gather of `nbytes`, or a reduce-scatter."""
        self._ring(times * nbytes, axes, _HIDDEN_SHARE * of_weights)
        if self._mesh.ways(axes) > 1:
            self.waiting_s += times * (_START_S + (self._mesh.nodes(axes) - 1) * _NETWORK_HOP_S)

    def sum_gradients(self, nbytes: float, axes: Collection[str]) -> None:
        """All-reduces, which the compiler merges into so few that their latency does not count."""
        self._ring(2 * nbytes, axes, _HIDDEN_SHARE)

    def send(self, times: float, nbytes: float, axes: Collection[str]) -> None:
        """To other devices along these axes, at the pace of the slowest link."""
        if self._mesh.nodes(axes) > 1:
            self._add(0, times * nbytes)
        elif self._mesh.ways(axes) > 1:
            self._add(times * nbytes, 0)

    def _ring(self, nbytes: float, axes: Collection[str], hidden_share: float) -> None:
        """The devices of a node share its traffic with other nodes."""
        nodes = self._mesh.nodes(axes)
        peers = self._mesh.ways(axes) // nodes
        self._add(nbytes * (1 - 1 / peers), nbytes / peers * (1 - 1 / nodes), hidden_share)

    def _add(self, within: float, between: float, hidden_share: float = 0) -> None:
        self.within_nodes += within
        self.between_nodes += between
        seconds = (within / self._hardware.node_rate + between / self._hardware.network_rate) / _LINK_SHARE
        self.waiting_s += seconds * (1 - hidden_share)
