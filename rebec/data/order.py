"""The order in which an input serves rows. It depends only on the seed and on how many rows each source has given."""

import bisect
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

from rebec.data import places
from rebec.data.mixer import Mixer
from rebec.data.row_formats import Rows

if TYPE_CHECKING:
    from grain import MapDataset


def in_order(sizes: Sequence[int], start: int, stop: int) -> list[tuple[int, int]]:
    """Returns the source and the index within it of the rows from `start` up to `stop` of one pass over all sources.

    Sources take turns in proportion to their `sizes`, so the first rows are a fair sample. The cost does not depend on
    the sizes or on `start`.
    """
    # Rounding up adds less than a row for each source, so these first rows leave none out before `start`.
    progress = Fraction(max(0, start - len(sizes)), sum(sizes))
    firsts = [math.ceil(progress * size) for size in sizes]

    def turns(source: int) -> Iterator[tuple[Fraction, int, int]]:
        return ((Fraction(index, sizes[source]), source, index) for index in range(firsts[source], sizes[source]))

    merged = heapq.merge(*map(turns, range(len(sizes))))
    return [(source, index) for _, source, index in itertools.islice(merged, start - sum(firsts), stop - sum(firsts))]


class OnePass:
    """Serves each row of the sources once, for an evaluation."""

    def __init__(self, sources: Sequence[Rows]) -> None:
        self._sources = sources
        self.row = 0  # The index of the next row.

    def take(self, count: int, own: Sequence[int]) -> list[Any]:
        """Moves on by `count` rows, and returns those of them with the indices in `own`, or None for any past them."""
        turns = in_order(list(map(len, self._sources)), self.row, self.row + count)
        self.row += count
        return [self._sources[turns[index][0]].row(turns[index][1]) if index < count else None for index in own]

    def get_state(self) -> places.State:
        return self.state_at(self.row, step=0)

    def set_state(self, state: places.State) -> None:
        self.row = state["row"]

    def state_at(self, row: int, step: int) -> places.State:
        return {"step": step, "row": row, "places": []}


class Shuffled:
    """Serves rows without end. Sources take turns by weight, and each is reshuffled in each of its own epochs.

    `weights` has the weight of each source, by the step after which it holds. `seed_of` gives the seed for a slot.
    """

    def __init__(
        self,
        sources: Sequence[Rows],
        identities: Sequence[places.Source],
        weights: Mapping[int, Sequence[float]],
        seed_of: Callable[[int], int],
    ) -> None:
        self._sources = sources
        self._identities = identities
        self._weights = weights
        self._stage_starts = sorted(weights)
        self._seed_of = seed_of
        self.set_state({"step": 0, "row": 0, "places": []})

    def take(self, count: int, own: Sequence[int]) -> list[Any]:
        """Moves on by one step of `count` rows, and returns those with the indices in `own`, or None past them."""
        mixer = self._mixer()
        # The mixer counts as if its weights had always held. A source's place differs from that count by a constant.
        offsets = {slot: self._places[slot].rows - given for slot, given in mixer.counts(self.row).items()}

        def row_at(index: int) -> Any:
            slot, given = mixer.turn(self.row + index)
            return self._endless[slot][offsets[slot] + given]

        rows = [row_at(index) if index < count else None for index in own]
        self._step += 1
        self.row += count
        for slot, given in mixer.counts(self.row).items():
            self._places[slot] = self._places[slot]._replace(rows=offsets[slot] + given)
        return rows

    def _mixer(self) -> Mixer:
        """Returns the mixer of the current stage. It goes by slots, so reordering the sources changes no batch."""
        start = self._stage_starts[bisect.bisect(self._stage_starts, self._step) - 1]
        if start not in self._mixers:
            self._mixers[start] = Mixer(dict(zip(self._slots, self._weights[start], strict=True)))
        return self._mixers[start]

    def get_state(self) -> places.State:
        return {"step": self._step, "row": self.row, "places": [(*place,) for place in self._places]}

    def set_state(self, state: places.State) -> None:
        """Carries on from a state, which may be that of a mixture with other sources or weights."""
        self._step = state["step"]
        self.row = state["row"]
        self._places = [places.Place(*place) for place in state["places"]]
        self._slots = places.slots(self._identities, self._places)
        self._mixers: dict[int, Mixer] = {}
        self._endless = {}
        for slot, identity, source in zip(self._slots, self._identities, self._sources, strict=True):
            if slot < len(self._places):
                self._places[slot] = identity.at(self._places[slot].rows)
            else:
                self._places.append(identity.at(0))
            self._endless[slot] = _epochs_of(source, self._seed_of(slot))

    def state_at(self, row: int, step: int) -> places.State:
        """Returns the state after `step` steps with `row` rows in all, if the first weights have always held."""
        counts = Mixer(dict(enumerate(self._weights[0]))).counts(row)
        given = [identity.at(counts.get(index, 0)) for index, identity in enumerate(self._identities)]
        return {"step": step, "row": row, "places": [(*place,) for place in given]}


def _epochs_of(source: Rows, seed: int) -> "MapDataset":
    import grain  # The import takes a second, so commands that read no data should not pay for it.

    order = grain.MapDataset.range(len(source)).shuffle(seed).repeat()
    return order.map_with_index(lambda position, index: source.row(index, [seed, position // len(source)]))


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
