"""The tokens of some files as one long sequence, of which only what is read is mapped into memory."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors

from rebec.core.errors import ConfigError
from rebec.data import chunks
from rebec.data.chunks import Chunk
from rebec.data.documents import DocumentReader

_MAPPED_CHUNKS = 1024


class Stretch(NamedTuple):
    """Consecutive tokens of a corpus, with two flags for each."""

    tokens: np.ndarray
    is_last: np.ndarray  # Whether the token ends its document.
    is_scored: np.ndarray


class Corpus:
    """The tokens of a list of files, laid end to end. `groups` pairs each group of files with its chunks."""

    def __init__(
        self,
        folder: Path,
        groups: Sequence[tuple[Sequence[Path], Sequence[Chunk]]],
        reader: DocumentReader,
        left_out: Mapping[str, int],
    ) -> None:
        self.left_out = left_out  # The number of records that were left out, by reason.
        self.folder = folder
        self.reader = reader
        self._groups = groups
        self.chunks = [chunk for _, group_chunks in groups for chunk in group_chunks]
        if not self.chunks:
            first, *others = (file for files, _ in groups for file in files)
            subject = f"{first} and the {len(others):,} other files are" if others else f"{first} is"
            raise ConfigError(f"{subject} empty. Name data that holds some text.")
        self.holds_examples = self.chunks[0].holds_examples
        for chunk in self.chunks:
            if chunk.holds_examples != self.holds_examples:
                raise chunks.mixed(self.chunks[0].where, chunk.where)
        self._starts = [0, *itertools.accumulate(chunk.tokens for chunk in self.chunks)]
        self.size = self._starts[-1]
        self.documents = sum(chunk.documents for chunk in self.chunks)
        self.digest = chunks.digest(self.chunks)  # A checksum of the tokens.
        self.highest_id = max(chunk.highest_id for chunk in self.chunks)
        self._opened = functools.lru_cache(_MAPPED_CHUNKS)(self._open)

    def _open(self, index: int) -> tuple[safetensors.safe_open, np.ndarray]:
        stored = safetensors.safe_open(self.folder / self.chunks[index].name, "np")
        return stored, stored.get_tensor("ends")

    def offsets(self) -> np.ndarray:
        """Returns the position at which each document starts, followed by the end of the last document."""
        return np.concatenate([[0], *self.ends()])

    def ends(self) -> Iterator[np.ndarray]:
        """Yields the position after each document, in one array for each chunk."""
        return (self._opened(index)[1] + start for index, start in enumerate(self._starts[:-1]))

    def read(self, start: int, stop: int) -> Stretch:
        """Returns the tokens from `start` up to `stop`. Position -1 reads as the end of a document before the first."""
        size = stop - start
        stretch = Stretch(np.zeros(size, np.int32), np.zeros(size, bool), np.ones(size, bool))
        stretch.is_last[0] = start < 0
        position = max(start, 0)
        while position < stop:
            index = bisect.bisect(self._starts, position) - 1
            stored, ends = self._opened(index)
            chunk_start = self._starts[index]
            low = position - chunk_start
            high = min(stop, self._starts[index + 1]) - chunk_start
            target = slice(position - start, chunk_start + high - start)
            stretch.tokens[target] = stored.get_slice("tokens")[low:high]
            first_end, last_end = ends.searchsorted([low, high], "right")
            stretch.is_last[target][ends[first_end:last_end] - 1 - low] = True
            if self.holds_examples:
                stretch.is_scored[target] = stored.get_slice("is_scored")[low:high]
            position = chunk_start + high
        return stretch

    def where_highest_id(self) -> str:
        """Returns the file or the record that holds `highest_id`, for a message."""
        return max(self.chunks, key=lambda chunk: chunk.highest_id).where

    def where(self, document: int) -> str:
        """Returns the file and line of the document with this index, for a message.

        It reads the files again. The cache keeps no line numbers, since they would change with every insertion.
        """
        for files, group_chunks in self._groups:
            count = sum(chunk.documents for chunk in group_chunks)
            if document < count:
                pieces = itertools.chain.from_iterable(map(self.reader.pieces, files))
                last_pieces = (piece for piece in pieces if piece.ends_document and str(piece.kind) != "left_out")
                piece = next(itertools.islice(last_pieces, document, None), None)
                return piece.where if piece else str(files[0])  # One piece of ids may hold many documents.
            document -= count
        raise IndexError(document)
