"""The folder of an export. A list of what was written lets a later export replace those files, and nothing else."""

import contextlib
import hashlib
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from rebec.core import locks, publishing, storage
from rebec.core.errors import ConfigError

_LIST = ".rebec-export.json"
_LOCK = ".rebec-lock"
_BLOCK_BYTES = 2**22


def check(to: Path, source: str, rivals: Sequence[str]) -> dict[str, int]:
    """Refuses to export to a folder with another model, and returns the checksums of the files it may replace.

    `source` identifies the run and the format, and only an earlier export of the same source may be replaced. `rivals`
    are globs for the files that would show another model to be there.
    """
    if any((folder / "_CHECKPOINT_METADATA").exists() for folder in (to.resolve(), *to.resolve().parents)):
        raise ConfigError(f"{to} lies in a checkpoint, which its run may remove. Choose another --to.")
    earlier_source, listed = _listed(to / _LIST)
    replaceable = {name: listed[name] for name in listed if name == Path(name).name and (to / name).is_file()}
    if replaceable and earlier_source != _tag(source):
        raise ConfigError(f"{to} holds the export of another run, or in another format. Choose another --to.")
    for pattern in rivals:
        for file in to.glob(pattern):
            # Beside an export of ours, the user may have added what is not weights, such as a chat template.
            is_allowed = file.name in replaceable or (replaceable and ".safetensors" not in file.name)
            if file.exists() and not is_allowed:
                raise _foreign(file)
    return replaceable


@contextlib.contextmanager
def drafted(to: Path, source: str, rivals: Sequence[str]) -> Iterator[Path]:
    """Yields a draft folder, whose files atomically replace the earlier export in `to` when the block ends.

    `source` and `rivals` are as in `check`.
    """

    def refuse() -> None:
        raise ConfigError(f"Another process is exporting to {to}. Wait for it, or choose another --to.")

    try:
        to.mkdir(parents=True, exist_ok=True)
        with locks.Lock(to / _LOCK).held(when_busy=refuse):
            replaceable = check(to, source, rivals)
            with publishing.replacing(to, stale=replaceable) as draft:
                yield draft
                written = {name: _checksum(draft / name) for name in publishing.files_in(draft)}
                for name in sorted({*replaceable, *written}):
                    file = to / name
                    if (file.exists() or file.is_symlink()) and not _is_unchanged(file, replaceable):
                        raise _foreign(file)
                (draft / _LIST).write_text(json.dumps({"source": _tag(source), "files": written}, indent=1))
    except OSError as error:
        raise ConfigError(f"{to} cannot be written ({error}). Choose another folder for --to.") from None


def _listed(file: Path) -> tuple[str | None, dict[str, int]]:
    """Reads an export's list of files. Returns the hash of its source and their checksums, or (None, {}) if absent."""
    content = storage.content_of(file)
    if not content:
        return None, {}
    try:
        listed = json.loads(content)
        return listed["source"], dict(listed["files"])
    except (ValueError, KeyError, TypeError):
        raise ConfigError(
            f"{file} cannot be read, so it is not known whose export lies there. Move it and that export's files, "
            "or choose another --to."
        ) from None


def _is_unchanged(file: Path, replaceable: dict[str, int]) -> bool:
    return file.name in replaceable and _checksum(file) == replaceable[file.name]


def _foreign(file: Path) -> ConfigError:
    return ConfigError(
        f"{file} is not from an earlier export of this run, or has changed since. Move it, or choose another --to."
    )


def _tag(source: str) -> str:
    """Returns a hash of the source. An export is given to others, who need not see the paths of this machine."""
    return hashlib.sha256(source.encode(errors="backslashreplace")).hexdigest()[:32]


def _checksum(file: Path) -> int:
    checksum = 0
    with open(file, "rb") as stream:
        while block := stream.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum
