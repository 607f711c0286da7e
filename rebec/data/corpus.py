"""The tokens of some files as one long sequence. Only what is asked for is read, and all that is read is checked."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from rebec.core.errors import ConfigError
from rebec.data.documents import DocumentReader
from rebec.data.stores import chunks
from rebec.data.stores.chunks import Stretch
from rebec.data.stores.index import Index

_STRETCH_TOKENS = 2**22


@dataclasses.dataclass(frozen=True)
class Shard:
    """A part of a corpus that has an index of its own, and that ends with the end of a document."""

    index: Index
    where: Callable[[int], str]  # Returns the place of one of the shard's documents, for a message.


def no_tokens(paths: Sequence[Path], left_out: Mapping[str, int]) -> ConfigError:
    """Returns the error for files that give no tokens. `left_out` counts the records left out, by reason."""
    first, *others = paths
    subject = f"{first} and the {len(others):,} other files are" if others else f"{first} is"
    reasons = ", ".join(f"{reason}: {count:,}" for reason, count in left_out.items())
    apart = f", apart from records that are left out ({reasons})" if left_out else ""
    return ConfigError(f"{subject} empty{apart}. Name data that holds some text.")


class Corpus:
    """The tokens of one or more shards, laid end to end. Searches keep their results in `search_folder`."""

    def __init__(
        self, shards: Sequence[Shard], reader: DocumentReader, left_out: Mapping[str, int], search_folder: Path
    ) -> None:
        self.reader = reader
        self.left_out = left_out  # The number of records that were left out, by reason.
        self.search_folder = search_folder
        self._shards = shards
        summaries = [shard.index.summary for shard in shards]
        for shard, summary in zip(shards, summaries, strict=True):
            if summary.holds_examples != summaries[0].holds_examples:
                raise chunks.mixed(shards[0].where(0), shard.where(0))
        self._starts = [0, *itertools.accumulate(summary.tokens for summary in summaries)]
        self._first_documents = [0, *itertools.accumulate(summary.documents for summary in summaries)]
        self._summary = chunks.total(summaries)
        self.size = self._summary.tokens
        self.documents = self._summary.documents
        self.holds_examples = self._summary.holds_examples
        self.highest_id = self._summary.highest_id
        self.digest = self._summary.digest  # A checksum of the tokens, whatever files and chunks they lie in.

    def indexes(self) -> list[tuple[Index, int]]:
        """Returns the index of each shard, with the position at which the shard starts."""
        return [(shard.index, start) for shard, start in zip(self._shards, self._starts, strict=False)]

    def offsets(self) -> np.ndarray:
        """Returns the position at which each document starts, followed by the end of the last document."""
        return np.concatenate([[0], *self.ends()])

    def ends(self) -> Iterator[np.ndarray]:
        """Yields the position after each document, in arrays of a few megabytes."""
        return (ends + start for index, start in self.indexes() for ends in index.ends.slices())

    def read(self, start: int, stop: int) -> Stretch:
        """Returns the tokens from `start` up to `stop`. Position -1 reads as the end of a document before the first."""
        size = stop - start
        stretch = Stretch(np.zeros(size, np.int32), np.zeros(size, bool), np.ones(size, bool))
        stretch.is_last[0] = start < 0
        position = max(int(start), 0)
        while position < stop:
            number = bisect.bisect(self._starts, position) - 1
            shard_start = self._starts[number]
            part = self._shards[number].index.read(position - shard_start, int(stop) - shard_start)
            target = slice(position - start, position - start + len(part.tokens))
            stretch.tokens[target], stretch.is_last[target], stretch.is_scored[target] = part
            position += len(part.tokens)
        return stretch

    def stretches(self) -> Iterator[Stretch]:
        """Yields all of the tokens, a few million at a time."""
        for start in range(0, self.size, _STRETCH_TOKENS):
            yield self.read(start, min(start + _STRETCH_TOKENS, self.size))

    def document_at(self, position: int) -> int:
        """Returns the index of the document that holds the token at this position."""
        number = bisect.bisect(self._starts, position) - 1
        ends = self._shards[number].index.ends
        within = bisect.bisect(range(ends.rows), position - self._starts[number], key=ends.row)
        return self._first_documents[number] + within

    def start_of(self, document: int) -> int:
        """Returns the position at which the document with this index starts, or `size` for the one after the last."""
        if document == self.documents:
            return self.size
        number = bisect.bisect(self._first_documents, document) - 1
        within = document - self._first_documents[number]
        return self._starts[number] + (self._shards[number].index.ends.row(within - 1) if within else 0)

    def where(self, document: int) -> str:
        """Returns the file and line of the document with this index, for a message."""
        number = bisect.bisect(self._first_documents, document) - 1
        return self._shards[number].where(int(document) - self._first_documents[number])

    def where_highest_id(self) -> str:
        """Returns the file or the record that holds `highest_id`, for a message."""
        return self.where(self._summary.highest_document)
