"""A classifier's batch: one text in each row, or the same texts packed into fewer rows. K: places for texts in a row.

Packing decides only where a batch's texts lie, and never which texts the batch has. It does not depend on the mesh
or the microbatches either, which only add empty rows at the end.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rebec.data.framing import Framed
from rebec.layers.nested_map import NestedMap

_TOKENS_PER_PLACE = 8  # A row has a place for one text in so many tokens.
_LENGTH_STEP = 32
_LEAST_LENGTH = 64
_TRIAL_TEXTS = 2**12  # So many texts are packed on trial, to find how many rows a batch usually needs.
_GROWTH = 1.25  # Each number of rows is compiled once, so a batch that overflows gets this many times more.


class Example(NamedTuple):
    """A text or a pair, as a classifier reads it."""

    tokens: Framed
    label: np.ndarray  # A class's id, or a value for each of the model's outputs.


def places_in_row(length: int) -> int:
    return max(1, length // _TOKENS_PER_PLACE)


def arrange(sizes: Sequence[int], length: int, places: int) -> list[list[int]]:
    """Returns the indices of the texts in each row. The longest text goes first, into the first row with room."""
    rows: list[list[int]] = []
    room = np.full(len(sizes), length)
    for index in np.argsort(-np.asarray(sizes, int), kind="stable").tolist():
        number = int(np.argmax(room[: len(rows) + 1] >= sizes[index]))
        if number == len(rows):
            rows.append([])
        rows[number].append(index)
        room[number] = room[number] - sizes[index] if len(rows[number]) < places else -1
    return rows


def packed(rows: Sequence[Sequence[Example]], length: int, places: int, no_label: np.ndarray) -> NestedMap:
    """Returns a batch whose `labels` and `weights` are [B, K]. The text in place k of a row has segment id k + 1."""
    ids, type_ids, segment_ids, segment_pos = np.zeros((4, len(rows), length), np.int32)
    labels = np.zeros((len(rows), places, *no_label.shape), no_label.dtype)
    weights = np.zeros((len(rows), places), np.float32)
    for number, row in enumerate(rows):
        start = 0
        for place, (tokens, label) in enumerate(row):
            filled = number, slice(start, start + len(tokens.ids))
            ids[filled], type_ids[filled] = tokens
            segment_ids[filled] = place + 1
            segment_pos[filled] = np.arange(len(tokens.ids))
            labels[number, place], weights[number, place] = label, 1
            start += len(tokens.ids)
    paddings = (segment_ids == 0).astype(np.float32)
    segments = {"segment_ids": segment_ids, "segment_pos": segment_pos}
    return NestedMap(ids=ids, type_ids=type_ids, paddings=paddings, labels=labels, weights=weights, **segments)


def padded(examples: Sequence[Example | None], length: int, no_label: np.ndarray) -> NestedMap:
    """Returns a batch with one text in each row, whose `labels` and `weights` are [B]. None gives a row of padding."""
    batch = packed([[example] if example else [] for example in examples], length, 1, no_label)
    tokens = {name: batch[name] for name in ("ids", "type_ids", "paddings")}
    return NestedMap(tokens, labels=batch.labels[:, 0], weights=batch.weights[:, 0])


class Packer:
    """Packs batches of `batch_size` texts into a multiple of `row_multiple` rows. Nearly all get the same shape.

    `sizes` has the number of tokens of every text that a batch may hold.
    """

    def __init__(
        self, sizes: np.ndarray, batch_size: int, row_multiple: int, max_length: int, no_label: np.ndarray
    ) -> None:
        longest = int(sizes.max(initial=_LEAST_LENGTH))
        self._length = min(max_length, _rounded_up(longest, _LENGTH_STEP))
        self._places = min(batch_size, places_in_row(self._length))
        self._no_label = no_label
        self._batch_size = batch_size
        self._row_multiple = row_multiple
        shape = math.ceil(_TRIAL_TEXTS / batch_size), min(batch_size, len(sizes))
        trials: list[list[int]] = np.random.RandomState(0).choice(sizes, shape).tolist() if len(sizes) else [[]]
        most = max(len(arrange(trial, self._length, self._places)) for trial in trials)
        self._usual_rows = _rounded_up(max(1, most), row_multiple)

    def __call__(self, examples: Sequence[Example | None]) -> NestedMap:
        real = [example for example in examples if example]
        arranged = arrange([len(example.tokens.ids) for example in real], self._length, self._places)
        count = self._usual_rows
        while count < len(arranged):
            count = min(self._batch_size, _rounded_up(count * _GROWTH, self._row_multiple))
        rows = [[real[index] for index in row] for row in arranged] + [[]] * (count - len(arranged))
        return packed(rows, self._length, self._places, self._no_label)


def _rounded_up(value: float, step: int) -> int:
    return math.ceil(value / step) * step
