"""The index of a sequence of chunks. It finds a token, a document or a block without reading any other.

Its file holds three tables (see `tables.py`): the chunks with their positions, the blocks in the order of their keys,
and the position after each document. The footer has the summary of all the tokens.
"""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rebec.data.stores import blocks, chunks, tables
from rebec.data.stores.chunks import Chunk, Stretch, Summary
from rebec.data.stores.tables import Repair, Table

CHUNK = np.dtype([("name", "V16"), ("start", "<i8"), ("stop", "<i8"), ("id_bytes", "u1"), ("seed", "<u4")])

_END = np.dtype("<i8")
_PAGES_FOR_A_KEY = 4  # A search reads about this many pages, so for many keys it is quicker to read them all.
_BLOCKS_SORTED_AT_ONCE = 2**22
_OPEN_CHUNKS = 1024  # The number of chunks, over all indexes, whose place and layout are kept in memory.


class Layout(NamedTuple):
    """The footer of an index, from which the places of its tables follow."""

    summary: Summary
    chunks: int
    blocks: int

    def as_json(self) -> dict[str, object]:
        return self._asdict() | {"summary": self.summary._asdict()}

    @classmethod
    def of(cls, content: Mapping[str, Any]) -> "Layout":
        """Returns the layout whose `as_json` is `content`."""
        return cls(Summary(**content["summary"]), content["chunks"], content["blocks"])

    @classmethod
    def read(cls, path: Path) -> "Layout":
        """Returns the footer of the index at `path`, or raises DamagedError or OSError."""
        return cls.of(tables.read_footer(path))


class Index:
    """Reads the tokens of the chunks in `chunk_folder` that the index at `path` lists.

    `repair` says what to do about damage: to the chunk that starts at a given position, or with None to the index.
    """

    def __init__(
        self, path: Path, layout: Layout, chunk_folder: Path, repair: Callable[[int | None], Repair] | None = None
    ) -> None:
        self.path = path
        self.name = path.name
        self.layout = layout
        self.summary = layout.summary
        self._chunk_folder = chunk_folder
        self._repair = repair
        seed = int(self.name[:8], 16)
        own_repair = repair(None) if repair else None
        self.chunks = Table(path, CHUNK, layout.chunks, seed, 0, own_repair)
        self.blocks = Table(path, blocks.BLOCK, layout.blocks, seed + self.chunks.pages, self.chunks.end, own_repair)
        seed = self.blocks.seed + self.blocks.pages
        self.ends = Table(path, _END, self.summary.documents, seed, self.blocks.end, own_repair)

    def read(self, start: int, stop: int) -> Stretch:
        """Returns the tokens from `start` up to `stop`, or up to the end of their chunk if that comes first."""
        number = self.chunks.search("stop", start + 1, self.summary.tokens)
        table, chunk_start, chunk_stop = _opened(self, number)
        return chunks.read(table, start - chunk_start, min(stop, chunk_stop) - chunk_start)

    def chunk(self, number: int) -> tuple[Table, int, int]:
        """Returns the table of a chunk, and the positions at which it starts and stops."""
        name, start, stop, id_bytes, seed = self.chunks.row(number)
        chunk = Chunk(name.hex(), stop - start, id_bytes, self.summary.holds_examples, seed)
        return chunk.table(self._chunk_folder, self._repair(start) if self._repair else None), start, stop

    def lowest_blocks(self, count: int) -> np.ndarray:
        """Returns the blocks that have one of the `count` lowest keys."""
        found = self.blocks.read(0, count + 1)
        while len(found) < self.blocks.rows and len(np.unique(found["key"])) <= count:
            found = self.blocks.read(0, 2 * len(found))
        return blocks.with_lowest_keys(found, count)

    def blocks_with(self, keys: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the blocks that have one of these distinct keys."""
        if len(keys) * _PAGES_FOR_A_KEY >= self.blocks.pages:
            for rows in self.blocks.slices():
                yield rows[np.isin(rows["key"], keys)]
        else:
            for key in keys.tolist():
                yield self.blocks_between(key, key + 1)

    def blocks_between(self, low: int, high: int) -> np.ndarray:
        """Returns the blocks whose keys are from `low` up to `high`."""
        start, stop = (self.blocks.search("key", key, blocks.KEY_LIMIT) for key in (low, high))
        return self.blocks.read(start, stop)


_opened = functools.lru_cache(_OPEN_CHUNKS)(Index.chunk)


def indexed_length(holds_examples: bool) -> int | None:
    """Returns the length of the blocks that an index lists, as `blocks.scan` takes it."""
    return None if holds_examples else blocks.LONGEST


def name_of(parts: Iterable[object]) -> str:
    """Returns a hash that names the index of these chunks, or of the indexes of these names."""
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:32]


def of_chunks(listed: Sequence[Chunk], summary: Summary, folder: Path) -> Iterator[bytes]:
    """Returns the bytes of the index of these chunks, of which the last must end a document. It reads their tokens."""
    starts = [0, *itertools.accumulate(chunk.tokens for chunk in listed)]
    rows, ends = [], []

    def stretches() -> Iterator[Stretch]:
        for chunk, start in zip(listed, starts, strict=False):
            stretch = chunks.read(chunk.table(folder), 0, chunk.tokens)
            rows.append((bytes.fromhex(chunk.name), start, start + chunk.tokens, chunk.id_bytes, chunk.seed))
            ends.append(np.flatnonzero(stretch.is_last) + 1 + start)
            yield stretch

    keyed = blocks.by_key(blocks.scan(stretches(), indexed_length(summary.holds_examples)))
    layout = Layout(summary, len(listed), len(keyed))
    return _encoded(name_of(listed), layout, [np.array(rows, CHUNK)], [keyed], ends)


def merged(indexes: Sequence[Index]) -> Iterator[bytes]:
    """Returns the bytes of one index for the tokens of all these, laid end to end. It reads no chunk."""
    layout = Layout(
        chunks.total(index.summary for index in indexes),
        sum(index.layout.chunks for index in indexes),
        sum(index.layout.blocks for index in indexes),
    )
    placed = list(zip(indexes, [0, *itertools.accumulate(index.summary.tokens for index in indexes)], strict=False))

    def keyed() -> Iterator[np.ndarray]:
        # Keys are spread evenly, so equal ranges of them hold about as many blocks, and each range fits in memory.
        count = -(-layout.blocks // _BLOCKS_SORTED_AT_ONCE)
        for low, high in itertools.pairwise(blocks.KEY_LIMIT * step // count for step in range(count + 1)):
            yield blocks.by_key(blocks.moved(index.blocks_between(low, high), start) for index, start in placed)

    listed = (blocks.moved(rows, start) for index, start in placed for rows in index.chunks.slices())
    ends = (rows + start for index, start in placed for rows in index.ends.slices())
    return _encoded(name_of(index.name for index in indexes), layout, listed, keyed(), ends)


def _encoded(
    name: str, layout: Layout, listed: Iterable[np.ndarray], keyed: Iterable[np.ndarray], ends: Iterable[np.ndarray]
) -> Iterator[bytes]:
    index = Index(Path(name), layout, Path())
    yield from index.chunks.encode(listed)
    yield from index.blocks.encode(keyed)
    yield from index.ends.encode(ends)
    yield tables.footer(layout.as_json(), name)
