"""The order in which an input serves rows. The row at a place depends only on the seed, so a place is all the state."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from rebec.data.row_formats import Rows

if TYPE_CHECKING:
    from grain import MapDataset


def in_order(sources: Sequence[Rows]) -> "MapDataset":
    """Each row once. The sources take turns by their sizes, so that the first rows are a fair sample."""
    import grain  # It takes a second to import, which commands that read no data are spared.

    if len(sources) == 1:
        return grain.MapDataset.range(len(sources[0])).map(sources[0].row)
    turns = sorted((i / len(source), k, i) for k, source in enumerate(sources) for i in range(len(source)))
    return grain.MapDataset.source(turns).map(lambda turn: sources[turn[1]].row(turn[2]))


def shuffled(sources: Sequence[Rows], weights: Sequence[float], seeds: Sequence[int]) -> "MapDataset":
    """Endless. The sources take turns by their weights, and each goes through epochs of its own, in fresh orders."""
    import grain

    def epochs(source: Rows, seed: int) -> "MapDataset":
        order = grain.MapDataset.range(len(source)).shuffle(seed).repeat()
        return order.map_with_index(lambda index, which: source.row(which, [seed, index // len(source)]))

    return grain.MapDataset.mix(list(map(epochs, sources, seeds)), weights)


class Epochs(NamedTuple):
    """Counts the rows and steps of a run that is measured in epochs. Each epoch ends its last batch, with padding."""

    rows: int  # In one epoch. That of a mixture has as many as its sources have together.
    batch_size: int

    def end_after(self, row: int) -> int:
        """Returns the place at which the epoch of this row ends."""
        return (row // self.rows + 1) * self.rows

    def rows_in(self, epochs: float) -> int:
        """Rounds a fraction up to a whole batch, so that a longer run starts with the same batches."""
        whole, rest = divmod(max(1, round(epochs * self.rows)), self.rows)
        return whole * self.rows + min(self.rows, rest + -rest % self.batch_size)

    def steps_in(self, epochs: float, start: int = 0) -> int:
        """Returns the number of steps from the row `start` to the end of so many epochs."""
        end = self.rows_in(epochs)
        first_stop = min(end, self.end_after(start))
        whole, rest = divmod(end - first_stop, self.rows)
        sizes = max(0, first_stop - start), self.rows, rest
        first, each, last = (math.ceil(size / self.batch_size) for size in sizes)
        return first + whole * each + last
