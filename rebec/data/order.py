"""The order in which an input serves rows. It depends only on the seed, so a row's index is all the state."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from rebec.data.row_formats import Rows

if TYPE_CHECKING:
    from grain import MapDataset


def in_order(sources: Sequence[Rows]) -> "MapDataset":
    """Returns each row once. Sources take turns in proportion to their sizes, so the first rows are a fair sample."""
    import grain  # The import takes a second, so commands that read no data should not pay for it.

    if len(sources) == 1:
        return grain.MapDataset.range(len(sources[0])).map(sources[0].row)
    turns = sorted(
        (index / len(source), number, index) for number, source in enumerate(sources) for index in range(len(source))
    )
    return grain.MapDataset.source(turns).map(lambda turn: sources[turn[1]].row(turn[2]))


def shuffled(sources: Sequence[Rows], weights: Sequence[float], seeds: Sequence[int]) -> "MapDataset":
    """Returns rows without end. Sources take turns by weight, and each is reshuffled in each of its own epochs."""
    import grain

    def epochs(source: Rows, seed: int) -> "MapDataset":
        order = grain.MapDataset.range(len(source)).shuffle(seed).repeat()
        return order.map_with_index(lambda position, index: source.row(index, [seed, position // len(source)]))

    return grain.MapDataset.mix(list(map(epochs, sources, seeds)), weights)


class Epochs(NamedTuple):
    """Counts the rows and steps of a run that is measured in epochs. The last batch of each epoch is padded."""

    rows: int  # The number of rows in one epoch. For a mixture, it is the sum over the sources.
    batch_size: int

    def end_after(self, row: int) -> int:
        """Returns the index of the first row after the epoch that holds this row."""
        return (row // self.rows + 1) * self.rows

    def rows_in(self, epochs: float) -> int:
        """Returns the number of rows in so many epochs.

        A partial epoch is rounded up to a whole batch, so that a longer run starts with the same batches.
        """
        whole, rest = divmod(max(1, round(epochs * self.rows)), self.rows)
        rounded_up = rest + -rest % self.batch_size
        return whole * self.rows + min(self.rows, rounded_up)

    def steps_in(self, epochs: float, start: int = 0) -> int:
        """Returns the number of steps from the row `start` to the end of so many epochs."""
        end = self.rows_in(epochs)
        first_stop = min(end, self.end_after(start))
        whole, rest = divmod(end - first_stop, self.rows)
        return self._steps(max(0, first_stop - start)) + whole * self._steps(self.rows) + self._steps(rest)

    def _steps(self, rows: int) -> int:
        return math.ceil(rows / self.batch_size)
