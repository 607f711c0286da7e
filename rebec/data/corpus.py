"""The tokens of some files as one long sequence, of which only what is read is mapped into memory."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from rebec.core.errors import ConfigError
from rebec.data import chunks
from rebec.data.chunks import Chunk
from rebec.data.documents import DocumentReader

_MAPPED_CHUNKS = 1024


class Stretch(NamedTuple):
    tokens: np.ndarray
    is_last: np.ndarray  # Of its document.
    is_scored: np.ndarray


class Corpus:
    """`groups` gives the chunks that were made of each run of files."""

    def __init__(
        self, folder: Path, groups: Sequence[tuple[Sequence[Path], Sequence[Chunk]]], reader: DocumentReader
    ) -> None:
        self.folder, self._groups, self.reader = folder, groups, reader
        self.chunks = [chunk for _, own in groups for chunk in own]
        if not self.chunks:
            first, *others = (file for files, _ in groups for file in files)
            subject = f"{first} and the {len(others):,} other files are" if others else f"{first} is"
            raise ConfigError(f"{subject} empty. Name data that holds some text.")
        self.holds_examples = self.chunks[0].holds_examples
        if odd := next((chunk for chunk in self.chunks if chunk.holds_examples != self.holds_examples), None):
            raise chunks.mixed(self.chunks[0].where, odd.where)
        self._starts = [0, *itertools.accumulate(chunk.tokens for chunk in self.chunks)]
        self.size, self.documents = self._starts[-1], sum(chunk.documents for chunk in self.chunks)
        self._opened = functools.lru_cache(_MAPPED_CHUNKS)(self._open)

    def _open(self, index: int) -> tuple[Any, np.ndarray]:
        stored = safetensors.safe_open(self.folder / self.chunks[index].name, "np")
        return stored, stored.get_tensor("ends")

    def offsets(self) -> np.ndarray:
        """The start of each document, and the end of the last."""
        return np.concatenate([[0], *self.ends()])

    def ends(self) -> Iterator[np.ndarray]:
        """The position after each document, one chunk at a time."""
        return (self._opened(index)[1] + start for index, start in enumerate(self._starts[:-1]))

    def read(self, start: int, stop: int) -> Stretch:
        """Position -1 stands for the end of a document before the first."""
        read = Stretch(np.zeros(stop - start, np.int32), np.zeros(stop - start, bool), np.ones(stop - start, bool))
        at, read.is_last[0] = max(start, 0), start < 0
        while at < stop:
            index = bisect.bisect(self._starts, at) - 1
            (stored, ends), origin = self._opened(index), self._starts[index]
            low, high = at - origin, min(stop, self._starts[index + 1]) - origin
            into = slice(at - start, origin + high - start)
            read.tokens[into] = stored.get_slice("tokens")[low:high]
            read.is_last[into][ends[slice(*ends.searchsorted([low, high], "right"))] - 1 - low] = True
            if self.holds_examples:
                read.is_scored[into] = stored.get_slice("is_scored")[low:high]
            at = origin + high
        return read

    def where(self, example: int) -> str:
        """Reads the files again, since the cache keeps no line numbers: they would change with every insertion."""
        for files, own in self._groups:
            if example < (count := sum(chunk.documents for chunk in own)):
                pieces = itertools.chain.from_iterable(map(self.reader.pieces, files))
                return next(itertools.islice((x for x in pieces if x.ends_document), example, None)).where
            example -= count
        raise IndexError(example)
