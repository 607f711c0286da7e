"""The training input as the loop sees it: one batch ahead, and resumable."""

import ast
from collections.abc import Sequence

from rebec.core.errors import ConfigError
from rebec.data.reader import Reader
from rebec.layers.nested_map import NestedMap


class Feed:
    """Reads the training input one batch ahead.

    `batch` is the next batch to train on. It is None at the end.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        name = type(reader.source).__name__
        first = self.advance()
        if first is None:
            raise ConfigError(f"The training input, {name}, gave no batch.")
        self.first = first
        try:
            ast.literal_eval(self.position())
        except (ValueError, SyntaxError):
            raise ConfigError(
                f"{name}.get_state must return bytes or Python literals, such as numbers, lists and "
                f"dicts, so that loading a checkpoint runs no code. It returned {self.position()[:80]}."
            ) from None

    def position(self) -> str:
        """Returns the state of this process's input after `batch`, as a Python literal."""
        return self._reader.source.position_to_save()

    def advance(self) -> NestedMap | None:
        """Reads the next batch into `batch`, and returns it."""
        self.batch: NestedMap | None = next(self._reader, None)
        return self.batch

    def seek(self, step: int, positions: Sequence[str]) -> None:
        """Moves from the first batch to the batch that follows `step` steps, given each process's saved position."""
        self._reader.source.resume_from_positions(step, positions)
        self.advance()
