"""Takes tokens from the cache of release 1.0.0, so that a large text need not be tokenised again.

No other code knows that format. Its files are only read, so that release can go on using them.
"""

import contextlib
import hashlib
import json
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from rebec.data.documents import DocumentReader, Piece
from rebec.data.stores import chunks
from rebec.data.stores.chunks import Stretch, Summary


def tokens_of(pieces: Sequence[Piece], reader: DocumentReader, folder: Path) -> tuple[Summary, Stretch] | None:
    """Returns what `chunks.tokenised` would, if the old cache under `folder` holds those tokens, and otherwise None.

    Only plain text is converted. Ids cost nothing to read again, and the tokens of an example may have been wrong.
    """
    old_folder = folder / "v1" / "chunks"
    if not old_folder.is_dir() or any(piece.kind != "text" for piece in pieces):
        return None
    # That release ignored the settings that change a vocabulary, and gave the parts of a long document no context.
    if reader.tokenizer.vocabulary.changes or any(piece.repeated_ids for piece in pieces):
        return None
    identity = hashlib.sha256(reader.tokenizer.source_fingerprint.encode())
    for piece in pieces:
        identity.update(f"{piece.kind} {piece.ends_document} {len(piece.data)} ".encode() + piece.data)
    with contextlib.suppress(OSError, ValueError, KeyError, safetensors.SafetensorError):
        content = (old_folder / f"{identity.hexdigest()[:32]}.safetensors").read_bytes()
        arrays = safetensors.numpy.load(content)
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        summary, checksums = json.loads(header["__metadata__"]["summary"])
        parts = [json.dumps(summary).encode(), arrays["ends"].tobytes(), arrays["tokens"].tobytes()]
        # It could give a second start or end token to a text that has special tokens of its own.
        special_tokens = np.count_nonzero(np.isin(arrays["tokens"], list(reader.tokenizer.special_ids)))
        if checksums == list(map(zlib.crc32, parts)) and special_tokens == len(arrays["ends"]):
            stretch = chunks.stretch_of(arrays["tokens"], arrays["ends"], np.zeros(0, bool))
            return chunks.summarise(stretch, len(pieces), summary["digest"]), stretch
    return None
