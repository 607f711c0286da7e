"""Rows of running text: documents are laid end to end, and cut at the length of a row."""

import bisect
import itertools
import math
from collections.abc import Sequence

import numpy as np

from rebec.core.errors import ConfigError
from rebec.data.row_formats.base import RowFormat, Rows, Source
from rebec.data.rows import Row, read_row


class TextFormat(RowFormat):
    """Cuts running text into rows. Every token is scored, and only the last row of an epoch has padding."""

    def rows(self, source: Source) -> Rows:
        return Windows(source)


class Windows(Rows):
    """Running text, cut into rows."""

    def __init__(self, source: Source) -> None:
        if source.corpus.holds_examples:
            raise ConfigError(
                f"{source.corpus.where(0)} is an example with an answer, and this row format takes plain text. "
                "Name other data, or leave the input's row_format unset."
            )
        self._corpus = source.corpus
        self._spans = source.spans()
        self._length = source.row_length
        self._starts = [0, *itertools.accumulate(map(len, self._spans))]
        self.tokens = self._starts[-1]
        self.summary = f"{self.tokens:,} tokens"

    def __len__(self) -> int:
        return math.ceil(self.tokens / self._length)

    def row(self, index: int, seed: Sequence[int] = ()) -> Row:
        return read_row(self._corpus, self.spans(index, seed))

    def spans(self, index: int, seed: Sequence[int] = ()) -> list[range]:
        """Returns the ranges of the corpus that make up a row. A `seed` shifts all rows by a random offset.

        The shifted text wraps around, so an epoch still covers every token.
        """
        offset = int(np.random.default_rng(seed).integers(self.tokens)) if seed else 0
        position = offset + index * self._length
        missing = min(self._length, self.tokens - index * self._length)
        pieces = []
        while missing:
            position %= self.tokens
            span = bisect.bisect(self._starts, position) - 1
            piece = self._spans[span][position - self._starts[span] :][:missing]
            pieces.append(piece)
            position += len(piece)
            missing -= len(piece)
        return pieces
