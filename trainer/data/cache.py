"""The token cache: text is tokenised once, into arrays that every run maps into memory.

An entry is a folder with three files. `tokens.bin` holds all documents, each followed by the end token.
`offsets.bin` holds the start of each document and the end of the last, as little-endian int64. `manifest.json`
gives the format's version, the tokens' type, the counts, and a fingerprint of the content.
"""

import dataclasses
import hashlib
import json
import logging
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import platformdirs

from rebec.layers.errors import ConfigError
from rebec.trainer.data import files
from rebec.trainer.data.tokenizers import Tokenizer

VERSION = 1

_log = logging.getLogger(__name__)


def default_folder() -> Path:
    return platformdirs.user_cache_path("rebec")


@dataclasses.dataclass(frozen=True)
class Corpus:
    tokens: np.ndarray
    offsets: np.ndarray
    fingerprint: str  # The same for the same text, wherever its files lie.


def load(sources: Sequence[Path], tokenizer: Tokenizer, cache_dir: str | None) -> Corpus:
    """The tokens of these files, from the cache unless one has changed."""
    identity = [
        VERSION,
        tokenizer.fingerprint,
        *((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in sources),
    ]
    key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]
    entry = Path(cache_dir or default_folder()).expanduser() / "tokens" / key
    try:
        return _open(entry)
    except (OSError, ValueError, KeyError):  # Absent or damaged; either way it can be made again.
        shutil.rmtree(entry, ignore_errors=True)
    try:
        _build(entry, sources, tokenizer)
    except OSError as error:
        raise ConfigError(
            f"The token cache {entry.parent} cannot be written: {error.strerror}. Pass --cache_dir."
        ) from None
    return _open(entry)


def _open(entry: Path) -> Corpus:
    manifest = json.loads((entry / "manifest.json").read_text())
    tokens = np.memmap(entry / "tokens.bin", manifest["dtype"], "r", shape=manifest["tokens"])
    offsets = np.memmap(entry / "offsets.bin", "<i8", "r", shape=manifest["documents"] + 1)
    return Corpus(np.asarray(tokens), np.asarray(offsets), manifest["fingerprint"])


def _build(entry: Path, sources: Sequence[Path], tokenizer: Tokenizer) -> None:
    _log.info("Tokenising %d file%s into %s", len(sources), "s" * (len(sources) != 1), entry.parent)
    entry.parent.mkdir(parents=True, exist_ok=True)
    dtype, digest, offsets = "<u2", hashlib.sha256(), [0]
    with tempfile.TemporaryDirectory(dir=entry.parent, prefix="unfinished-") as scratch:
        draft = Path(scratch, entry.name)
        draft.mkdir()
        with open(draft / "tokens.bin", "wb") as out:

            def write(ids: np.ndarray) -> int:
                data = ids.astype(dtype).tobytes()
                digest.update(data)
                out.write(data)
                return len(ids)

            has_text = False
            for file in sources:
                length = 0
                for piece in files.read_pieces(file):
                    length += write(tokenizer.encode(piece))
                    has_text = has_text or not piece.isspace()
                if length:
                    offsets.append(offsets[-1] + length + write(np.array([tokenizer.end_id])))
        if not has_text:
            others = f" and the {len(sources) - 1} other files are" if len(sources) > 1 else " is"
            raise ConfigError(f"{sources[0]}{others} empty. Name data that holds some text.")
        np.array(offsets, "<i8").tofile(draft / "offsets.bin")
        counts = {"tokens": offsets[-1], "documents": len(offsets) - 1}
        manifest = {"version": VERSION, "dtype": dtype, **counts, "fingerprint": digest.hexdigest()}
        (draft / "manifest.json").write_text(json.dumps(manifest))
        try:
            draft.rename(entry)
        except OSError:
            if not entry.exists():  # Otherwise another run has just made the same entry.
                raise
