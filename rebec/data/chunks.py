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

LEAST_BYTES = 2**21  # Of data in a chunk, unless it is the last. They hold about twice that, and at most four times.

_PIECE_BYTES = 256  # What a piece takes in memory, beside its data.
_PRIME = 2**255 - 19


class Chunk(NamedTuple):
    """The summary of one."""

    name: str
    where: str  # The file, or the record, with which it starts.
    tokens: int
    documents: int
    holds_examples: bool
    highest_id: int
    pieces: int
    digest: int  # The checksums of its pieces as the digits of one number, modulo a prime.


def digest(chunks: Iterable[Chunk]) -> int:
    """Of all their pieces. It is the same wherever the chunks were cut, which depends on the names of files."""
    whole = 0
    for chunk in chunks:
        whole = (whole * pow(2, 32 * chunk.pieces, _PRIME) + chunk.digest) % _PRIME
    return whole


def cut(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """The content says where a chunk ends, so that an insertion moves only the ends that are near it."""
    chunk: list[Piece] = []
    size = 0
    for piece in pieces:
        if chunk and piece.is_example != chunk[0].is_example:
            raise mixed(chunk[0].where, piece.where)
        chunk.append(piece)
        size += (own := len(piece.data) + _PIECE_BYTES)
        if size >= 4 * LEAST_BYTES or (size >= LEAST_BYTES and zlib.crc32(piece.data) % LEAST_BYTES < own):
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def mixed(one: str, other: str) -> ConfigError:
    return ConfigError(
        f"Of {one} and {other}, one is plain text and one an example with an answer. Leave one kind out, or keep them "
        "in separate files and weigh those, as in TRAIN_DATA={'text.txt': 1, 'chats.jsonl': 1}."
    )


def make(pieces: Sequence[Piece], reader: DocumentReader, folder: Path) -> tuple[Chunk, bytes | None]:
    """The summary, and the file's content unless the folder already holds it, undamaged."""
    identity = hashlib.sha256(reader.tokenizer.fingerprint.encode())
    for piece in pieces:
        identity.update(f"{piece.kind} {piece.ends_document} {len(piece.data)} ".encode() + piece.data)
    name, where = f"{identity.hexdigest()[:32]}.safetensors", pieces[0].where
    with contextlib.suppress(OSError, ValueError, KeyError, safetensors.SafetensorError):
        with safetensors.safe_open(folder / name, "np") as stored:
            arrays, (summary, checksum) = stored.get_tensors(), json.loads(stored.metadata()["summary"])
        if checksum == _checksum(arrays, summary):
            return Chunk(name, where, **summary), None
    arrays, summary = _encode(pieces, reader)
    metadata = {"summary": json.dumps([summary, _checksum(arrays, summary)])}  # Two entries would come in any order.
    return Chunk(name, where, **summary), safetensors.numpy.save(arrays, metadata)


def _encode(pieces: Sequence[Piece], reader: DocumentReader) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    tokens, is_scored, checksums = bytearray(), bytearray(), bytearray()
    ends: list[int] = []
    for encoded in map(reader.encode, pieces):
        ids, mask = encoded.ids.astype("<u4").tobytes(), encoded.is_scored.tobytes()
        ends += (len(tokens) // 4 + end for end in encoded.ends)
        checksums += zlib.crc32(mask, zlib.crc32(ids, len(encoded.ends))).to_bytes(4)
        tokens += ids
        is_scored += mask
    wide = np.frombuffer(tokens, "<u4")
    highest_id = int(wide.max(initial=0))
    arrays = {"tokens": wide.astype("<u2") if highest_id < 2**16 else wide, "ends": np.array(ends, "<i8")}
    if is_scored:
        arrays["is_scored"] = np.frombuffer(is_scored, bool)
    counts = {"tokens": len(wide), "documents": len(ends), "pieces": len(pieces), "highest_id": highest_id}
    return arrays, counts | {"holds_examples": bool(is_scored), "digest": int.from_bytes(checksums) % _PRIME}


def _checksum(arrays: Mapping[str, np.ndarray], summary: Mapping[str, Any]) -> list[int]:
    return [zlib.crc32(json.dumps(summary).encode()), *(zlib.crc32(arrays[key].data) for key in sorted(arrays))]
