"""Finds the user's data files."""

import glob
import os
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path

from rebec.layers.errors import ConfigError, did_you_mean
from rebec.layers.hints import Amount

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Mixture = Mapping[Paths, Amount]  # The share of rows that each source gives, in any unit.

_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3"}


def find(paths: Paths | None) -> list[Path]:
    """The files that paths, folders and globs name, each once. None stands for Python's standard library."""
    if paths is None:
        return _standard_library()
    patterns = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not patterns:
        raise ConfigError("The list of data files is empty. Name a file, a folder or a glob.")
    return list(dict.fromkeys(file for pattern in patterns for file in _matches(os.path.expanduser(pattern))))


def _matches(pattern: str) -> list[Path]:
    if "://" in pattern:
        raise ConfigError(f"{pattern} is not on a disk. Copy the data or mount its store, and name that folder.")
    files = []
    for match in [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True)):
        everything = os.path.join(glob.escape(match), "**")  # Leaves out hidden files.
        found = sorted(glob.glob(everything, recursive=True)) if os.path.isdir(match) else [match]
        files += [Path(os.path.abspath(path)) for path in found if os.path.isfile(path)]
    if not files:
        folder, name = os.path.split(pattern)
        siblings = os.listdir(folder or ".") if os.path.isdir(folder or ".") and not os.path.exists(pattern) else []
        advice = did_you_mean(name, siblings) or " Name a file, a folder of them or a glob."
        raise ConfigError(f"No data file is at {pattern!r}.{advice}")
    return files


def _standard_library() -> list[Path]:
    files = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = sorted(set(subfolders) - _NOT_LIBRARY)
        files += [Path(folder, name) for name in sorted(names) if name.endswith(".py")]
    return files
