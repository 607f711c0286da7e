"""What Linen and NNX modules share: how they are told to train or to evaluate, and their random keys."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, PRNGKeyArray

from rebec.core.errors import ConfigError
from rebec.layers.weights import fold_in, name_hash

# The arguments and fields that select a module's mode, each with its value in training.
FLAGS = {
    **dict.fromkeys(("train", "training", "is_train", "is_training", "train_mode", "update_stats"), True),
    **dict.fromkeys(("deterministic", "use_running_average", "is_eval", "eval_mode", "is_test"), False),
}


class Mode(NamedTuple):
    """Whether one call of a module trains or evaluates, and what its random keys are derived from."""

    is_training: bool
    key: PRNGKeyArray  # All microbatches of a step have the same key.
    rows: Array  # A number for each row, which is the same in any microbatch.
    layers_train: list[bool]  # Each layer with two modes, such as Dropout, notes here whether it was called to train.

    def flag(self, name: str) -> bool:
        """Returns the value that a flag such as `train` or `deterministic` should have in this mode."""
        return FLAGS[name] == self.is_training

    def stream(self, name: str) -> PRNGKeyArray:
        """Returns the key of the named random stream. Only that of "dropout" is the same in every microbatch."""
        key = fold_in(self.key, name_hash(name))
        return key if name == "dropout" else fold_in(key, self.rows[0])

    def drop_by_row(
        self, drop: Callable[[Array, PRNGKeyArray], Array], x: Array, key: PRNGKeyArray, broadcast_dims: Sequence[int]
    ) -> Array:
        """Calls `drop(x, key)` with a key for each row, so that a row's mask does not depend on its microbatch."""
        if x.ndim and 0 in [dim % x.ndim for dim in broadcast_dims]:  # All rows share one mask.
            return drop(x, key)
        if not x.ndim or len(x) % len(self.rows):  # The first dimension is not the batch.
            return drop(x, fold_in(key, self.rows[0]))
        keys = jax.vmap(lambda row: fold_in(key, row))(self.rows)
        return jax.vmap(drop)(x.reshape(len(self.rows), -1, *x.shape[1:]), keys).reshape(x.shape)

    def arguments_for(self, module: Any, **offered: object) -> dict[str, Any]:
        """Returns the flags, and those of `offered`, that the module's `__call__` takes beside its inputs."""
        name = type(module).__name__
        if not callable(module):
            raise ConfigError(f"{name} needs a __call__ that takes the inputs of a batch.")
        signature = inspect.signature(module.__call__)
        arguments = {key: value for key, value in offered.items() if key in signature.parameters}
        for flag in FLAGS.keys() & signature.parameters.keys():
            has_field = isinstance(getattr(module, flag, None), int)  # An NNX module's `train` is a method.
            if signature.parameters[flag].default is not None or not has_field:
                arguments[flag] = self.flag(flag)
        try:
            signature.bind("inputs", **arguments)
        except TypeError as error:
            raise ConfigError(
                f"{name} is called with a batch's inputs and a flag such as train, which gives: {error}. Give that "
                "argument a default, or make the inputs a dict of arrays."
            ) from None
        return arguments
