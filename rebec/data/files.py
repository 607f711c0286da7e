"""Finds the user's data files: each once, and none silently left out."""

import collections
import contextlib
import filecmp
import fnmatch
import functools
import hashlib
import itertools
import os
import re
import sysconfig
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path

from rebec.core.errors import ConfigError, did_you_mean
from rebec.core.hints import Amount
from rebec.data import side_files
from rebec.data.records import in_memory

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Mixture = Mapping[Paths, Amount]  # The share of rows that each source gives, in any unit.

MIN_SHARE = 1e-12
CORPUS_MANIFEST = "corpus.rebec"  # This file marks the folder of a prepared corpus, and stands for all of it.

_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3"}
_SAMPLE_BYTES = 2**14
_WILDCARD = re.compile(r"[*?[]")


def shares(paths: Paths | Mixture | None) -> list[tuple[Paths | None, float]]:
    """Returns each source with its share of the rows. A source of weight 0 is left out."""
    if not isinstance(paths, Mapping):
        return [(paths, 1.0)]
    total = sum(paths.values())
    if not total:
        raise ConfigError(f"The mixture {paths} is empty. Give some data a weight above 0.")
    weights = {source: weight for source, weight in paths.items() if weight}
    if min(weights.values()) / total < MIN_SHARE:
        raise ConfigError(
            f"The weights of the mixture {paths} give a source less than {MIN_SHARE:g} of the rows, or are too large "
            "to add. Use weights that are closer to 1, or 0 to leave a source out."
        )
    return [(source, weight / total) for source, weight in weights.items()]


def find(paths: Paths | None) -> list[Path]:
    """Returns the files that paths, folders and globs name, each once. None stands for Python's standard library."""
    if paths is None:
        return _standard_library()
    patterns = entries(paths)
    if not patterns:
        raise ConfigError("The list of data files is empty. Name a file, a folder or a glob.")
    by_identity: dict[Hashable, Path] = {}
    for pattern in patterns:
        for file in _matches(os.path.expanduser(pattern)):
            by_identity.setdefault(identity(file), file)
    return list(by_identity.values())


def entries(paths: Paths | Mixture) -> list[str | os.PathLike[str]]:
    """Returns each file, folder or glob that `paths` names, except in sources of weight 0."""
    if isinstance(paths, Mapping):
        return [entry for source, weight in paths.items() if weight for entry in entries(source)]
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def identities(paths: Paths | Mixture) -> set[Hashable]:
    """Returns the `identity` of each file that `paths` names."""
    return {identity(file) for entry in entries(paths) for file in find(entry)}


def are_same(paths: Paths | Mixture | None, others: Paths | Mixture | None) -> bool:
    """Returns whether `paths` and `others` name exactly the same files."""
    if paths is None or others is None:
        return paths == others
    return identities(paths) == identities(others)


def names_all_of(paths: Paths | Mixture | None, others: Paths | Mixture | None) -> bool:
    """Returns whether the files of `others` are exactly those of one or more whole entries of `paths`.

    An entry is a file, a folder or a glob. None, the default text, matches only None.
    """
    if paths is None or others is None:
        return paths == others
    wanted = identities(others)
    covered = set()
    for entry in entries(paths):
        with contextlib.suppress(ConfigError):  # An evaluation does not need the training files to be there.
            entry_files = identities(entry)
            if entry_files <= wanted:
                covered |= entry_files
    return covered == wanted


def in_two_sources(files_by_source: Sequence[Sequence[Path]]) -> Path | None:
    """Returns a file that two of these lists share, or None if they share none."""
    if len(files_by_source) < 2:
        return None
    seen = set()
    for file in itertools.chain(*files_by_source):
        key = identity(file)
        if key in seen:
            return file
        seen.add(key)
    return None


def identity(file: Path) -> Hashable:
    """Returns a key that all links to a file share. Only hard links use inodes, since some mounts make those up."""
    stat = file.stat()
    return (stat.st_dev, stat.st_ino, stat.st_size) if stat.st_nlink > 1 else real_path(file)


def copies(candidates: Sequence[Path], originals: Sequence[Path]) -> list[Path]:
    """Returns the candidates that are among the originals, or that have the same bytes as an original."""
    by_size = collections.defaultdict(list)
    for file in originals:
        by_size[file.stat().st_size].append(file)

    @functools.cache
    def head(file: Path) -> bytes:
        with file.open("rb") as stream:
            return hashlib.sha256(stream.read(4096)).digest()

    def is_copy(file: Path, other: Path) -> bool:
        with contextlib.suppress(OSError):  # The error is reported when the file is read as data.
            if head(file) == head(other):
                return identity(file) == identity(other) or filecmp.cmp(file, other, shallow=False)
        return False

    return [file for file in candidates if any(is_copy(file, other) for other in by_size[file.stat().st_size])]


def sample(file: Path) -> bytes:
    """Returns a file's size and bytes from its start, middle and end, which identify it without reading all of it."""
    with file.open("rb") as stream:
        size = stream.seek(0, os.SEEK_END)
        parts = []
        for start in (0, size // 2, max(0, size - _SAMPLE_BYTES)):
            stream.seek(start)
            parts.append(stream.read(_SAMPLE_BYTES))
    return size.to_bytes(8) + b"".join(parts)


def is_corpus(file: Path) -> bool:
    return file.name == CORPUS_MANIFEST


def real_path(file: Path) -> bytes:
    return os.fsencode(os.path.realpath(file))


def _matches(pattern: str) -> list[Path]:
    if "://" in pattern:
        raise ConfigError(f"{pattern} is not on a disk. Copy the data or mount its store, and name that folder.")
    if not os.path.lexists(pattern) and os.path.isfile(f"{pattern}.idx"):  # Megatron names its two files by their stem.
        pattern += ".bin"
    files = []
    try:
        matches = [pattern] if os.path.lexists(pattern) else sorted(_glob("", Path(pattern).parts))
        for match in matches:
            paths = sorted(_walk(match)) if os.path.isdir(match) else [match]
            files += [Path(os.path.abspath(path)) for path in paths if _is_file(path)]
    except OSError as error:
        raise ConfigError(
            f"{error.filename} cannot be read: {error.strerror}. Mend it, or leave it out with a narrower glob."
        ) from None
    files = side_files.data_among(files)
    if not files:
        folder, name = os.path.split(pattern)
        if name.startswith(in_memory.PREFIX):
            raise ConfigError(
                f"The run's records were given in memory, and their copy {pattern} is gone. Pass them to rebec.train "
                "again, which restores it, or name other data in TRAIN_DATA or EVAL_DATA."
            )
        if pattern.startswith("{"):
            raise ConfigError(f"{pattern} is no file, and no mixture such as {{'a.txt': 3, 'b.txt': 1}}. Mend it.")
        siblings = os.listdir(folder or ".") if os.path.isdir(folder or ".") and not os.path.exists(pattern) else []
        advice = did_you_mean(name, siblings) or " Name a file, a folder of them or a glob."
        raise ConfigError(f"No data file is at {pattern!r}.{advice}")
    return files


def _is_file(path: str) -> bool:
    os.stat(path)  # This raises an error for a broken link, which `isfile` would pass over.
    return os.path.isfile(path)


def _glob(folder: str, parts: Sequence[str]) -> Iterator[str]:
    """Yields the paths that match. `glob.glob` would skip unreadable folders, and follow links in circles."""
    if not parts:
        yield folder
        return
    first, *rest = parts
    if first == "**":
        matches = [folder or ".", *_walk(folder)] if rest else [folder or "."]
    elif _WILDCARD.search(first):
        names = fnmatch.filter(_listed(folder, with_hidden=first.startswith(".")), first)
        matches = [os.path.join(folder, name) for name in names]
    else:
        matches = [os.path.join(folder, first)]
        try:
            os.lstat(matches[0])
        except (FileNotFoundError, NotADirectoryError):
            return
    for match in matches:
        if not rest or os.path.isdir(match):
            yield from _glob("" if match == "." and rest else match, rest)


def _walk(folder: str, ancestors: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Yields every path under a folder that is not hidden. Links that lead back up the tree are left out."""
    real = Path(os.path.realpath(folder))
    ancestors |= {real, *real.parents}
    for path in (os.path.join(folder, name) for name in _listed(folder)):
        if not os.path.isdir(path):
            yield path
        elif Path(os.path.realpath(path)) not in ancestors:
            yield path
            yield from _walk(path, ancestors)


def _listed(folder: str, with_hidden: bool = False) -> list[str]:
    names = os.listdir(folder or ".")
    if CORPUS_MANIFEST in names:
        return [CORPUS_MANIFEST]
    return [name for name in names if name != "lost+found" and (with_hidden or not name.startswith("."))]


def _standard_library() -> list[Path]:
    files = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = sorted(set(subfolders) - _NOT_LIBRARY)
        files += [Path(folder, name) for name in sorted(names) if name.endswith(".py")]
    return files
