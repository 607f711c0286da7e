"""A chunk of the token cache: the tokens of a few megabytes of data, in a file that is named after that data.

The file is in the safetensors format. `tokens` holds the ids, `ends` the position after each document's last token,
and `is_scored`, which only examples have, marks their answers. Its metadata gives a summary and a checksum.
"""

import contextlib
import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from rebec.core.errors import ConfigError
from rebec.data.documents import DocumentReader, Piece

# Every chunk but the last holds at least this much data. The mean is about twice as much, and the limit four times.
LEAST_BYTES = 2**21

_PIECE_BYTES = 256  # The memory that a piece takes in addition to its data.
_PRIME = 2**255 - 19


class Chunk(NamedTuple):
    """A summary of one chunk, without its tokens."""

    name: str
    where: str  # The file or the record with which the chunk starts.
    tokens: int
    documents: int
    holds_examples: bool
    highest_id: int
    pieces: int
    digest: int  # The checksums of the chunk's pieces as the digits of one number, modulo a prime.


def digest(chunks: Iterable[Chunk]) -> int:
    """Returns a checksum of all the chunks' pieces. It ignores where chunks were cut, which depends on file names."""
    combined = 0
    for chunk in chunks:
        combined = (combined * pow(2, 32 * chunk.pieces, _PRIME) + chunk.digest) % _PRIME
    return combined


def cut(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Groups pieces into chunks. Content decides where a chunk ends, so an insertion moves only the nearby ends."""
    chunk: list[Piece] = []
    size = 0
    for piece in pieces:
        if chunk and piece.is_example != chunk[0].is_example:
            raise mixed(chunk[0].where, piece.where)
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


def make(pieces: Sequence[Piece], reader: DocumentReader, folder: Path) -> tuple[Chunk, bytes | None]:
    """Tokenises the pieces, and returns their chunk and the bytes of its file.

    If `folder` already holds that file intact, nothing is tokenised, and the bytes are None.
    """
    identity = hashlib.sha256(reader.tokenizer.fingerprint.encode())
    for piece in pieces:
        identity.update(f"{piece.kind} {piece.ends_document} {len(piece.data)} ".encode() + piece.data)
    name = f"{identity.hexdigest()[:32]}.safetensors"
    where = pieces[0].where
    with contextlib.suppress(OSError, ValueError, KeyError, safetensors.SafetensorError):
        with safetensors.safe_open(folder / name, "np") as stored:
            arrays = stored.get_tensors()
            summary, checksum = json.loads(stored.metadata()["summary"])
        if checksum == _checksum(arrays, summary):
            return Chunk(name, where, **summary), None
    arrays, summary = _encode(pieces, reader)
    # The metadata has a single entry, because safetensors would write two in an arbitrary order.
    metadata = {"summary": json.dumps([summary, _checksum(arrays, summary)])}
    return Chunk(name, where, **summary), safetensors.numpy.save(arrays, metadata)


def _encode(pieces: Sequence[Piece], reader: DocumentReader) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    tokens, is_scored, checksums = bytearray(), bytearray(), bytearray()
    ends: list[int] = []
    for encoded in reader.encode_all(pieces):
        ids = encoded.ids.astype("<u4").tobytes()
        mask = encoded.is_scored.tobytes()
        ends += (len(tokens) // 4 + end for end in encoded.ends)
        checksums += zlib.crc32(mask, zlib.crc32(ids, len(encoded.ends))).to_bytes(4)
        tokens += ids
        is_scored += mask
    all_ids = np.frombuffer(tokens, "<u4")
    highest_id = int(all_ids.max(initial=0))
    arrays = {"tokens": all_ids.astype("<u2") if highest_id < 2**16 else all_ids, "ends": np.array(ends, "<i8")}
    if is_scored:
        arrays["is_scored"] = np.frombuffer(is_scored, bool)
    counts = {"tokens": len(all_ids), "documents": len(ends), "pieces": len(pieces), "highest_id": highest_id}
    return arrays, counts | {"holds_examples": bool(is_scored), "digest": int.from_bytes(checksums) % _PRIME}


def _checksum(arrays: Mapping[str, np.ndarray], summary: Mapping[str, object]) -> list[int]:
    return [zlib.crc32(json.dumps(summary).encode()), *(zlib.crc32(arrays[key].data) for key in sorted(arrays))]
