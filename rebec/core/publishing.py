"""Replaces files that Rebec wrote, and touches nothing else.

Several files of a folder are replaced atomically. Swapping whole folders would take the user's files along, and fails
for a mount point. So each file first becomes a symlink to its old content, by way of a single symlink, `current`.
Pointing `current` at the new files switches them all at once, and then each symlink is replaced by its file. A kill
leaves symlinks that work, and the next writer turns them back into files.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from rebec.core import storage
from rebec.core.errors import ConfigError

_STAGE = ".rebec-draft"


def write_named_file(file: Path, content: bytes, signature: re.Pattern[bytes], flag: str) -> None:
    """Writes a file that the user has named in the option `flag`, without overwriting another program's file.

    An existing file is refused unless it is empty or has a match for `signature`, which marks this command's output.
    """
    check_named_file(file, signature, flag)
    with _blaming(file, flag):
        storage.write_whole(file, content)


def check_named_file(file: Path, signature: re.Pattern[bytes], flag: str) -> None:
    """Refuses a file that `write_named_file` would not overwrite, so that a command can ask before it does its work."""
    with _blaming(file, flag):
        old = storage.content_of(file)
    if old and not signature.search(old):
        raise ConfigError(f"{file} exists, and this command did not write it. Move it, or choose another {flag}.")


@contextlib.contextmanager
def _blaming(file: Path, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"{file} cannot be written ({error}). Choose another file for {flag}.") from None


@contextlib.contextmanager
def replacing(folder: Path, stale: Iterable[str] = ()) -> Iterator[Path]:
    """Yields a draft folder. When the block ends, its files replace those of `folder`, and `stale` files are removed.

    The caller must keep other writers out.
    """
    settle(folder)
    draft = folder / _STAGE / "new"
    draft.mkdir(parents=True)
    try:
        yield draft
        for name in files_in(draft):
            with open(draft / name, "rb") as file:
                os.fsync(file.fileno())
        _switch(folder, files_in(draft), stale)
    finally:
        settle(folder)


def write_together(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes `files` into `folder` atomically. A bucket cannot do that, so there they are written in order."""
    with contextlib.nullcontext(folder) if storage.is_remote(folder) else replacing(folder) as draft:
        for name, content in files.items():
            storage.write_whole(draft / name, content)


def files_in(folder: Path) -> list[str]:
    """Returns the sorted relative paths of all files under `folder`."""
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def settle(folder: Path) -> None:
    """Cleans up after `replacing`, even a killed one: turns its symlinks into files, and removes its draft folder."""
    stage = folder / _STAGE
    if storage.is_remote(folder) or not stage.is_dir():
        return
    current = stage / "current"
    if current.is_symlink() and current.resolve().parent == folder.resolve() / _STAGE:
        for name in {*files_in(stage / "old"), *files_in(stage / "new")}:
            if (folder / name).is_symlink() and os.readlink(folder / name) == _link_target(folder, name):
                _move_or_remove(current / name, folder / name)
    shutil.rmtree(stage)


def _switch(folder: Path, names: list[str], stale: Iterable[str]) -> None:
    stage = folder / _STAGE
    names = list(dict.fromkeys([*names, *stale]))
    (stage / "old").mkdir()
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    try:
        _link(stage, stage / "current", "old")
    except OSError:  # This file system has no symlinks. Each single file is still replaced atomically.
        for name in names:
            _move_or_remove(stage / "new" / name, folder / name)
        return
    for name in names:
        if (folder / name).exists():
            _duplicate(folder / name, stage / "old" / name)
        if (folder / name).exists() or (stage / "new" / name).exists():
            _link(stage, folder / name, _link_target(folder, name))
    _link(stage, stage / "current", "new")


def _link_target(folder: Path, name: str) -> str:
    """Returns the relative path from the file `name` in `folder` to its counterpart under `current`."""
    return os.path.relpath(folder.resolve() / _STAGE / "current" / name, (folder / name).parent.resolve())


def _link(stage: Path, path: Path, target: str) -> None:
    """Atomically replaces `path` with a symlink to `target`."""
    os.symlink(target, stage / "link")
    os.replace(stage / "link", path)


def _duplicate(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(file.resolve(), target)
    except OSError:
        shutil.copy2(file, target)


def _move_or_remove(source: Path, target: Path) -> None:
    if source.exists():
        os.replace(source, target)
    else:
        target.unlink(missing_ok=True)
