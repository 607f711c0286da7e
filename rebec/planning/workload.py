"""What a training step asks for, whatever the mesh."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from jax.sharding import PartitionSpec

from rebec.core import sharding
from rebec.layers.checkpoint_policy import AutodiffCheckpointType
from rebec.layers.kernels.operands import Case
from rebec.layers.pipeline import Pipeline

Axes = tuple[str, ...]


class Stored(NamedTuple):
    """An array, and the mesh axes that would split it, if they divide it."""

    shape: tuple[int, ...]
    spec: PartitionSpec
    itemsize: int

    @property
    def axes(self) -> Axes:
        return tuple(axis for entry in self.spec for axis in sharding.axes_of(entry))


class Matrix(NamedTuple):
    """One layer's weight, in the type of its arithmetic."""

    array: Stored
    roles: tuple[str, ...]  # Of each dimension: "input", "output" or "expert".
    uses: float  # Products for each token. A table has none.
    row_axes: Axes  # Those that split the rows during a product.
    checkpoint_names: tuple[str, ...]
    in_stack: bool
    is_3d: bool
    gives_logits: bool

    def size(self, role: str) -> int:
        return math.prod(size for size, own in zip(self.array.shape, self.roles, strict=True) if own == role)


class Attention(NamedTuple):
    case: Case
    kernel: str  # As the layer asks for it.
    row_axes: Axes
    head_axes: Axes
    in_stack: bool


class Stack(NamedTuple):
    """The layers that are, or could be, recomputed and pipelined."""

    policy: AutodiffCheckpointType | None  # None: nothing is recomputed.
    blocks: int  # The parts that are recomputed one at a time.
    is_repeated: bool
    pipeline: Pipeline | None
    stage_axes: Axes
    residual_axes: Axes  # All that split the activations between layers.

    @property
    def is_a_loop(self) -> bool:
        """Then it always has a policy."""
        return self.is_repeated or self.pipeline is not None


class Workload(NamedTuple):
    axis_names: Axes
    batch_axes: Axes
    rows: int
    positions: int  # Tokens in a row.
    accumulation: int
    has_statistics: bool  # Variables that are not trained, such as a batch norm's.
    parameters: int
    # Each of these counts how many there are alike.
    weights: Mapping[Stored, int]
    trained: Mapping[Stored, int]
    optimizer: Mapping[Stored, int]
    matrices: Mapping[Matrix, int]
    attentions: Mapping[Attention, int]
    stack: Stack

    @property
    def has_experts(self) -> bool:
        return any("expert" in matrix.roles for matrix in self.matrices)
