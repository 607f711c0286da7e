"""The arrays that a training step changes and a checkpoint stores."""

from typing import Any, NamedTuple

import optax
from flax import traverse_util
from jaxtyping import Array

from rebec.core.hints import Arrays

HALTED = -1  # The step of a state that must not change any more, because a batch had a label out of range.


class TrainState(NamedTuple):
    """The step count, the weights and the optimizer's state."""

    step: Array  # How many steps are done, skipped ones included. It is HALTED after a step that halts the run.
    weights: Arrays  # All weights by path, whether they are trained or not.
    optimizer: optax.OptState

    @property
    def params(self) -> dict[str, Any]:
        """The weights as a tree."""
        return traverse_util.unflatten_dict(self.weights, sep="/")


class StoredWeights(NamedTuple):
    """A model's weights, as they were read from a checkpoint or from INIT_FROM."""

    arrays: Arrays
    step: int
    source: str
