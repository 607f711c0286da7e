"""Files that may lie on a disk or in Google Cloud Storage, which is the object store that Orbax supports."""

import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from etils import epath

from rebec.layers.errors import ConfigError


def is_remote(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith("gs://")


def as_path(path: str | os.PathLike[str]) -> Path:
    if is_remote(path):
        return cast(Path, epath.Path(path))
    if "://" in os.fspath(path):
        raise ConfigError(f"{path} is neither a local path nor a gs:// one. Mount that store, and name its folder.")
    return Path(path).expanduser()


class _LocalPath(type(epath.Path("/"))):  # type: ignore[misc]
    def glob(self, pattern: str) -> Iterator[epath.Path]:
        """Its parent reads brackets in the folder's own name as a pattern, and then Orbax saves nothing that loads."""
        return map(type(self), Path(self).glob(pattern))


def absolute(path: str | os.PathLike[str]) -> epath.Path:
    return epath.Path(path) if is_remote(path) else _LocalPath(os.path.abspath(as_path(path)))


def is_installed(file: str) -> bool:
    """Whether a file of code is Python's or a library's."""
    is_library = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return is_library or Path(file).is_relative_to(sysconfig.get_path("stdlib"))


def entries(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.exists() else []


def write_whole(path: Path, content: bytes) -> None:
    """A kill at any moment leaves the old file or the new one."""
    if is_remote(path):  # An object appears whole or not at all.
        path.write_bytes(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(draft := path.with_name(f".{path.name}.unfinished"), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def copy(source: Path, target: Path) -> None:
    """Copies a file or a folder, if it exists."""
    if source.is_dir():
        for entry in source.iterdir():
            copy(entry, target / entry.name)
    elif source.exists():
        write_whole(target, source.read_bytes())
