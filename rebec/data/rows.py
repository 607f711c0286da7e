"""Rows of a batch, as spans of a corpus. A row is a pure function of its index, so that is all the state."""

import bisect
import collections
import itertools
import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rebec.core.errors import ConfigError
from rebec.data.corpus import Corpus
from rebec.layers.nested_map import NestedMap

_log = logging.getLogger(__name__)


class Row(NamedTuple):
    corpus: Corpus
    spans: Sequence[range]


class Windows:
    """Stretches of running text, laid end to end and cut into rows."""

    def __init__(self, corpus: Corpus, spans: Sequence[range], length: int) -> None:
        self._corpus, self._spans, self._length = corpus, spans, length
        self._starts = [0, *itertools.accumulate(map(len, spans))]
        self.tokens = self._starts[-1]
        self.summary = f"{self.tokens:,} tokens"

    def __len__(self) -> int:
        return math.ceil(self.tokens / self._length)

    def row(self, index: int, seed: Sequence[int] | None = None) -> Row:
        """With a seed, the text is read as a ring, and cut from an offset that the seed draws."""
        offset = 0 if seed is None else int(np.random.default_rng(seed).integers(self.tokens))
        at, missing = offset + index * self._length, min(self._length, self.tokens - index * self._length)
        pieces = []
        while missing:
            at %= self.tokens
            which = bisect.bisect(self._starts, at) - 1
            pieces.append(piece := self._spans[which][at - self._starts[which] :][:missing])
            at, missing = at + len(piece), missing - len(piece)
        return Row(self._corpus, pieces)


class Examples:
    """Whole examples, packed into rows. `chosen` gives their numbers, in the order in which they are packed."""

    def __init__(self, corpus: Corpus, chosen: np.ndarray, length: int, truncate: bool) -> None:
        self._corpus, offsets = corpus, corpus.offsets()
        self._starts, sizes = offsets[:-1] + 1, np.diff(offsets) - 1  # An example's first token is only read.
        self._sizes = np.minimum(sizes, length)
        if not truncate:
            refuse_overlong(corpus, sizes, length)
        chosen = self._with_answers(chosen, np.sort(chosen[sizes[chosen] > length]), length)
        rows = _best_fit(self._sizes[chosen].tolist(), length)
        self._members, self._bounds = chosen[rows.argsort(kind="stable")], np.append(0, np.bincount(rows).cumsum())
        self.tokens = int(self._sizes[chosen].sum())
        self.summary = f"{len(chosen):,} examples of {self.tokens:,} tokens in {len(self):,} rows"

    def _with_answers(self, chosen: np.ndarray, cut: np.ndarray, length: int) -> np.ndarray:
        lost = [i for i in cut if not self._corpus.read(self._starts[i], self._starts[i] + length).is_scored.any()]
        if len(cut):
            left_out = f", and {len(lost):,} of those are left out, having lost their whole answer" * bool(lost)
            _log.warning("TRUNCATE cuts %s of %s examples%s.", f"{len(cut):,}", f"{len(chosen):,}", left_out)
        return chosen[~np.isin(chosen, lost)]

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def row(self, index: int, seed: Sequence[int] | None = None) -> Row:
        members = self._members[self._bounds[index] : self._bounds[index + 1]]
        return Row(self._corpus, list(map(range, self._starts[members], self._starts[members] + self._sizes[members])))


def refuse_overlong(corpus: Corpus, sizes: np.ndarray, length: int) -> None:
    if len(overlong := np.flatnonzero(sizes > length)):
        raise ConfigError(
            f"{corpus.where(overlong[0])} has {sizes[overlong[0]]:,} tokens, and MAX_SEQ_LEN is {length:,}. "
            f"{len(overlong):,} of the {len(sizes):,} examples would not fit. Set MAX_SEQ_LEN={sizes.max()}, or "
            "TRUNCATE=True to cut their ends off."
        )


def _best_fit(sizes: Sequence[int], length: int) -> np.ndarray:
    """The row of each example: the fullest one that has room for it."""
    rooms: list[int] = []  # Sorted, each once.
    rows_with_room = collections.defaultdict[int, list[int]](list)
    rows, count = [], 0
    for size in sizes:
        if (at := bisect.bisect_left(rooms, size)) == len(rooms):
            room, row, count = length, count, count + 1
        else:
            row = rows_with_room[room := rooms[at]].pop()
            if not rows_with_room[room]:
                del rooms[at]
        if not rows_with_room[room - size]:
            bisect.insort(rooms, room - size)
        rows_with_room[room - size].append(row)
        rows.append(row)
    return np.array(rows, np.int64)


def in_order(sources: Sequence[Windows | Examples]) -> Any:
    """Each row once. The sources take turns by their sizes, so that the first rows are a fair sample."""
    import grain  # It takes a second to import, which commands that read no data are spared.

    if len(sources) == 1:
        return grain.MapDataset.range(len(sources[0])).map(sources[0].row)
    turns = sorted((i / len(source), k, i) for k, source in enumerate(sources) for i in range(len(source)))
    return grain.MapDataset.source(turns).map(lambda turn: sources[turn[1]].row(turn[2]))


def shuffled(sources: Sequence[Windows | Examples], weights: Sequence[float], seeds: Sequence[int]) -> Any:
    """Endless. The sources take turns by their weights, and each goes through epochs of its own, in fresh orders."""
    import grain

    def epochs(source: Windows | Examples, seed: int) -> Any:
        order = grain.MapDataset.range(len(source)).shuffle(seed).repeat()
        return order.map_with_index(lambda index, which: source.row(which, [seed, index // len(source)]))

    return grain.MapDataset.mix(list(map(epochs, sources, seeds)), weights)


def pack(rows: Sequence[Row | None], length: int) -> NestedMap:
    """A batch in which each piece of a document is a segment. None, and whatever is left of a row, is padding.

    `labels` holds the tokens and `ids` the token before each. Before a document's first token that is the start token,
    so no prediction rests on another document.
    """
    ids, labels, segment_ids = np.zeros((3, len(rows), length), np.int32)
    weights, is_first = np.zeros(ids.shape, np.float32), np.zeros(ids.shape, bool)
    for index, row in enumerate(rows):
        if row is None:
            continue
        column = 0
        for span in filter(None, row.spans):
            tokens, is_last, is_scored = row.corpus.read(span.start - 1, span.stop)
            at = index, slice(column, column + len(span))
            ids[at] = np.where(is_last[:-1], row.corpus.reader.tokenizer.start_id, tokens[:-1])
            labels[at], weights[at], is_first[at] = tokens[1:], is_scored[1:], is_last[:-1]
            is_first[index, column] = True
            column += len(span)
        segment_ids[index, :column] = is_first[index, :column].cumsum()
    columns, is_real = np.arange(length, dtype=np.int32), segment_ids > 0
    return NestedMap(
        ids=ids,
        labels=labels,
        weights=weights,
        paddings=(~is_real).astype(np.float32),
        segment_ids=segment_ids,
        segment_pos=(columns - np.maximum.accumulate(columns * is_first, axis=1)) * is_real,
    )
