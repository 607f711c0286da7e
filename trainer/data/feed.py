"""The training input as the loop sees it: one batch ahead, and resumable."""

import ast
from typing import Any

import jax
import numpy as np

from rebec.layers.errors import ConfigError
from rebec.layers.nested_map import NestedMap
from rebec.trainer.data.base import BaseInput


def as_arrays(batch: Any) -> NestedMap:
    """Copies, because an input may refill its arrays while the device still reads them."""
    return jax.tree.map(np.array, NestedMap.FromNestedDict(batch))


class Feed:
    """`batch` is the next to train on, or None at the end."""

    def __init__(self, source: BaseInput) -> None:
        self._source: Any = source
        self._has_state = hasattr(source, "get_state") and hasattr(source, "set_state")
        if (first := self.advance()) is None:
            raise ConfigError(f"The training input, {type(source).__name__}, gave no batch.")
        self.first = first
        try:
            ast.literal_eval(self.position())
        except (ValueError, SyntaxError):
            raise ConfigError(
                f"{type(source).__name__}.get_state must return bytes or Python literals, such as numbers, lists and "
                f"dicts, so that loading a checkpoint runs no code. It returned {self.position()[:80]}."
            ) from None

    def position(self) -> str:
        """The input's state after `batch`, as text."""
        return repr(self._source.get_state() if self._has_state else None)

    def advance(self) -> NestedMap | None:
        self.batch: NestedMap | None = next(map(as_arrays, self._source), None)
        return self.batch

    def seek(self, step: int, position: str) -> None:
        """Goes from the first batch to the one that follows `step` steps."""
        if self._has_state and position != "None":
            self._source.set_state(ast.literal_eval(position))
        else:
            self._source.skip(step - 1)
        self.advance()
