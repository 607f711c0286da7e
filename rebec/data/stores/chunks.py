"""A chunk: the tokens of a few megabytes of data, in a file that is named after that data.

The file holds one table (see `tables.py`), and a summary as its footer. Each row has eight tokens and a byte for each
of their flags, so a single read gives a row of a batch all that it needs.
"""

import functools
import hashlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rebec.core.errors import ConfigError
from rebec.data.documents import DocumentReader, Piece
from rebec.data.stores import tables

# Every chunk but the last holds at least this much data. The mean is about twice as much, and the limit four times.
LEAST_BYTES = 2**21

_PIECE_BYTES = 256  # The memory that a piece takes in addition to its data.
_PRIME = 2**255 - 19
_ROW_TOKENS = 8


class Stretch(NamedTuple):
    """Consecutive tokens, with two flags for each."""

    tokens: np.ndarray
    is_last: np.ndarray  # Whether the token ends its document.
    is_scored: np.ndarray


class Summary(NamedTuple):
    """What is known of some tokens without reading them."""

    tokens: int
    documents: int
    holds_examples: bool
    highest_id: int
    highest_document: int  # The index of the first document that has the highest id.
    pieces: int
    digest: int  # The checksums of the pieces as the digits of one number, modulo a prime.

    def followed_by(self, other: "Summary") -> "Summary":
        """Returns the summary of both, laid end to end. It is the same wherever the tokens were divided."""
        has_highest = self.highest_id >= other.highest_id
        return Summary(
            tokens=self.tokens + other.tokens,
            documents=self.documents + other.documents,
            holds_examples=self.holds_examples,
            highest_id=max(self.highest_id, other.highest_id),
            highest_document=self.highest_document if has_highest else self.documents + other.highest_document,
            pieces=self.pieces + other.pieces,
            digest=(self.digest * pow(2, 32 * other.pieces, _PRIME) + other.digest) % _PRIME,
        )


def total(summaries: Iterable[Summary]) -> Summary:
    return functools.reduce(Summary.followed_by, summaries)


class Chunk(NamedTuple):
    """What it takes to read a chunk's file."""

    name: str
    tokens: int
    id_bytes: int
    holds_examples: bool
    seed: int

    @classmethod
    def of(cls, name: str, summary: Summary) -> "Chunk":
        id_bytes = 2 if summary.highest_id < 2**16 else 4
        seed = zlib.crc32(f"{name} {summary.digest}".encode())
        return cls(name, summary.tokens, id_bytes, summary.holds_examples, seed)

    def table(self, folder: Path, repair: tables.Repair | None = None) -> tables.Table:
        dtype = _row_dtype(self.id_bytes, self.holds_examples)
        rows = -(-self.tokens // _ROW_TOKENS)
        return tables.Table(tables.path_of(folder, self.name), dtype, rows, self.seed, repair=repair)


def read(table: tables.Table, start: int, stop: int) -> Stretch:
    """Returns the tokens of a chunk's table from `start` up to `stop`."""
    rows = table.read(start // _ROW_TOKENS, -(-stop // _ROW_TOKENS))
    wanted = slice(start % _ROW_TOKENS, start % _ROW_TOKENS + stop - start)

    def flags(name: str) -> np.ndarray:
        return np.unpackbits(rows[name])[wanted].view(bool)

    is_scored = flags("is_scored") if "is_scored" in (table.dtype.names or ()) else np.ones(stop - start, bool)
    return Stretch(rows["tokens"].reshape(-1)[wanted], flags("is_last"), is_scored)


def cut(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Groups pieces into chunks. Content decides where a chunk ends, so an insertion moves only the nearby ends."""
    chunk: list[Piece] = []
    size = 0
    first = None
    for piece in pieces:
        first = first or piece
        if piece.is_example != first.is_example:
            raise mixed(first.where, piece.where)
        chunk.append(piece)
        piece_size = len(piece.data) + _PIECE_BYTES
        size += piece_size
        if size >= 4 * LEAST_BYTES or (size >= LEAST_BYTES and zlib.crc32(piece.data) % LEAST_BYTES < piece_size):
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def mixed(one: str, other: str) -> ConfigError:
    """Returns the error for a source that holds both plain text and examples, given a place of each kind."""
    return ConfigError(
        f"Of {one} and {other}, one is plain text and one an example with an answer. Leave one kind out, or keep them "
        "in separate files and weigh those, as in TRAIN_DATA={'text.txt': 1, 'chats.jsonl': 1}."
    )


def name_of(pieces: Sequence[Piece], reader: DocumentReader) -> str:
    """Returns the name of the chunk of these pieces: a hash of all that decides their tokens."""
    identity = hashlib.sha256(reader.identity.encode())
    for piece in pieces:
        identity.update(f"{piece.kind} {piece.ends_document} {piece.repeated_ids} {len(piece.data)} ".encode())
        identity.update(piece.data)
    return identity.hexdigest()[:32]


def stored_summary(folder: Path, name: str) -> Summary | None:
    """Returns the summary of a chunk after checking all of its file, or None if the file is damaged or missing."""
    try:
        summary = Summary(**tables.read_footer(tables.path_of(folder, name)))
        table = Chunk.of(name, summary).table(folder)
        table.read(0, table.rows)
    except (OSError, tables.DamagedError):
        return None
    return summary


def tokenised(pieces: Sequence[Piece], reader: DocumentReader) -> tuple[Summary, Stretch]:
    """Returns the summary and the tokens of the chunk of these pieces."""
    tokens, is_scored, checksums = bytearray(), bytearray(), bytearray()
    ends: list[int] = []
    for encoded in reader.encode_all(pieces):
        ids = encoded.ids.astype("<u4").tobytes()
        mask = encoded.is_scored.tobytes()
        ends += (len(tokens) // 4 + end for end in encoded.ends)
        checksums += zlib.crc32(mask, zlib.crc32(ids, len(encoded.ends))).to_bytes(4)
        tokens += ids
        is_scored += mask
    stretch = stretch_of(np.frombuffer(tokens, "<u4"), np.array(ends, np.int64), np.frombuffer(is_scored, bool))
    return summarise(stretch, len(checksums) // 4, int.from_bytes(checksums) % _PRIME), stretch


def stretch_of(tokens: np.ndarray, ends: np.ndarray, is_scored: np.ndarray) -> Stretch:
    """Returns the tokens with their flags, given the position after each document. Text has an empty `is_scored`."""
    is_last = np.zeros(len(tokens), bool)
    is_last[ends - 1] = True
    return Stretch(tokens, is_last, is_scored)


def summarise(stretch: Stretch, pieces: int, digest: int) -> Summary:
    """Returns the summary of a result of `stretch_of`, which was made from so many pieces."""
    highest = int(stretch.tokens.argmax()) if len(stretch.tokens) else 0
    return Summary(
        tokens=len(stretch.tokens),
        documents=int(np.count_nonzero(stretch.is_last)),
        holds_examples=len(stretch.is_scored) > 0,
        highest_id=int(stretch.tokens.max(initial=0)),
        highest_document=int(np.count_nonzero(stretch.is_last[:highest])),
        pieces=pieces,
        digest=digest,
    )


def encode(name: str, summary: Summary, stretch: Stretch) -> bytes:
    """Returns the bytes of a chunk's file."""
    table = Chunk.of(name, summary).table(Path())
    rows = np.zeros(table.rows, table.dtype)
    rows["tokens"] = np.pad(stretch.tokens, (0, -summary.tokens % _ROW_TOKENS)).reshape(-1, _ROW_TOKENS)
    rows["is_last"] = np.packbits(stretch.is_last)
    if summary.holds_examples:
        rows["is_scored"] = np.packbits(stretch.is_scored)
    return b"".join([*table.encode([rows]), tables.footer(summary._asdict(), name)])


@functools.cache
def _row_dtype(id_bytes: int, holds_examples: bool) -> np.dtype:
    flags = ["is_last", "is_scored"] if holds_examples else ["is_last"]
    return np.dtype([("tokens", f"<u{id_bytes}", _ROW_TOKENS), *((name, "u1") for name in flags)])
