"""The arrays that a training step changes and a checkpoint stores."""

from typing import Any, NamedTuple

from flax import traverse_util
from jaxtyping import Array

from rebec.core.hints import Arrays

HALTED = -1


class TrainState(NamedTuple):
    step: Array  # How many steps are done, skipped ones included. It is HALTED after a step that halts the run.
    weights: Arrays  # By path, trained or not.
    optimizer: Any

    @property
    def params(self) -> dict[str, Any]:
        """The weights as a tree."""
        return traverse_util.unflatten_dict(self.weights, sep="/")


class StoredWeights(NamedTuple):
    """A model's weights, as they were read from a checkpoint or from INIT_FROM."""

    arrays: Arrays
    step: int
    source: str
