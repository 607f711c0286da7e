"""The token cache: data is tokenised once, in parallel, into chunks that every run shares.

`chunks/` holds the tokens. `lists/` says which chunks a group of files gave, under a name that changes whenever one of
them does. A changed group is read again, and only the chunks that are not there yet are tokenised. That is also how
stopped work resumes, and how damage is mended.
"""

import collections
import concurrent.futures
import contextlib
import functools
import hashlib
import json
import logging
import operator
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich import filesize

from rebec.core import locks, storage
from rebec.core.advice import option
from rebec.core.errors import ConfigError
from rebec.data import chunks, documents
from rebec.data.chunks import Chunk
from rebec.data.corpus import Corpus
from rebec.data.documents import DocumentReader, Piece

VERSION = 1  # A new one is due when the layout changes, or when a file that was read before would give other tokens.

# A list without a mark may hide the damage or the padding of such a file. Reading it again tokenises nothing.
_CHECKED_SUFFIXES = (".xz", ".bz2", ".zst", ".zstd", ".parquet", ".npy")
_SMALL_FILE_BYTES = 2**18
_SMALL_FILES_IN_A_GROUP = 256  # On average.
_MOST_DEFAULT_WORKERS = 16  # One thread reads for all, and cannot feed more.

_log = logging.getLogger(__name__)


class Entry:
    """The part of the cache that holds some files. Making one reads no data, and writes nothing."""

    def __init__(self, files: Sequence[Path], reader: DocumentReader, cache_dir: str | None) -> None:
        self._reader = reader
        self._root = Path(cache_dir or storage.cache_folder()).expanduser() / "tokens" / f"v{VERSION}"
        self._drafts = self._root / "unfinished" / self._key([str(file) for file in files])
        self._stats = {file: file.stat() for file in files}
        # A cache that others share shows them no data that they could not read anyway.
        readers = functools.reduce(operator.and_, (stat.st_mode for stat in self._stats.values()), 0o044)
        self._mode = 0o600 | (readers if cache_dir else 0)
        self._made = {group: self._listed(group) for group in self._grouped(files)}

    def untokenised_bytes(self) -> int:
        return sum(self._stats[file].st_size for group in self._due() for file in group)

    def corpus(self, workers: int | None = None) -> Corpus:
        """Tokenises whatever the cache lacks."""
        if self._due():
            with self._locked():
                # Another process may have been first.
                self._made |= {group: self._listed(group) for group in self._due()}
                if self._due():
                    self._build(workers or min(_cores(), _MOST_DEFAULT_WORKERS))
        return Corpus(self._root / "chunks", [(group, made or []) for group, made in self._made.items()], self._reader)

    def _due(self) -> list[tuple[Path, ...]]:
        return [group for group, made in self._made.items() if made is None]

    def _grouped(self, files: Sequence[Path]) -> Iterator[tuple[Path, ...]]:
        """Small files share chunks. Their names say where a group ends, so that one more file changes one group."""
        group: list[Path] = []
        for file in files:
            is_alone = self._stats[file].st_size > _SMALL_FILE_BYTES or file.suffix.lower() in documents.ID_SUFFIXES
            if group and is_alone:
                yield tuple(group)
                group = []
            group.append(file)
            if is_alone or file is files[-1] or zlib.crc32(os.fsencode(file.name)) % _SMALL_FILES_IN_A_GROUP == 0:
                yield tuple(group)
                group = []

    def _key(self, value: Any) -> str:
        identity = [self._reader.tokenizer.fingerprint, self._reader.text_field, value]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]

    def _list_file(self, group: Sequence[Path]) -> Path:
        stats = ((file, self._stats[file]) for file in group)
        key = self._key([(str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats])
        if self._reader.refuses_padding and any(file.suffix.lower() in _CHECKED_SUFFIXES for file in group):
            key = self._key([key, "checked"])
        return self._root / "lists" / f"{key}.json"

    def _listed(self, group: Sequence[Path]) -> list[Chunk] | None:
        """None if the list is absent or damaged, or if a chunk has gone or been touched since the list was written."""
        try:
            content = json.loads((file := self._list_file(group)).read_text())
            listed, written = [Chunk(**fields) for fields in content["chunks"]], file.stat().st_mtime_ns
            stats = [(self._root / "chunks" / chunk.name).stat() for chunk in listed]
            is_whole = content["checksum"] == self._key([listed, [stat.st_size for stat in stats]])
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return listed if is_whole and all(stat.st_mtime_ns <= written for stat in stats) else None

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        def say_so() -> None:
            _log.info("Another process is tokenising the same data. Waiting for it...")

        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # The cache is read-only. Without a lock, work is at worst done twice.
                self._drafts.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locks.Lock(Path(f"{self._drafts}.held")).held(when_busy=say_so))
                stack.callback(shutil.rmtree, self._drafts, ignore_errors=True)  # With what a kill has left there.
            yield

    def _build(self, workers: int) -> None:
        due = self._due()
        progress = _Progress([file for group in due for file in group], self.untokenised_bytes(), self._root.parent)
        waits: collections.deque[Callable[[], Any]] = collections.deque()  # In order, and few, which bounds memory.
        with contextlib.ExitStack() as stack:
            pool = concurrent.futures.ThreadPoolExecutor(workers)
            stack.callback(pool.shutdown, cancel_futures=True)
            for group in due:
                futures = []
                for pieces in chunks.cut(self._pieces(group, progress)):
                    futures.append(pool.submit(self._make_chunk, pieces))
                    waits.append(futures[-1].result)
                    while len(waits) > 2 * workers:
                        waits.popleft()()
                waits.append(functools.partial(self._write_list, group, futures))
            for wait in waits:
                wait()

    def _pieces(self, group: Sequence[Path], progress: "_Progress") -> Iterator[Piece]:
        for file in group:
            yield from progress.following(self._reader.pieces(file), self._stats[file].st_size)

    def _make_chunk(self, pieces: Sequence[Piece]) -> Chunk:
        chunk, content = chunks.make(pieces, self._reader, self._root / "chunks")
        try:
            if content is not None:
                self._write(self._root / "chunks" / chunk.name, content)
        except OSError as error:
            raise ConfigError(
                f"The token cache {self._root.parent} cannot be written: {error.strerror}. "
                f"Name another folder with {option('--cache_dir')}."
            ) from None
        return chunk

    def _write_list(self, group: tuple[Path, ...], futures: Sequence[concurrent.futures.Future[Chunk]]) -> None:
        made = self._made[group] = [future.result() for future in futures]
        with contextlib.suppress(OSError):  # A read-only cache that has all the chunks still serves.
            sizes = [(self._root / "chunks" / chunk.name).stat().st_size for chunk in made]
            content = {"chunks": [chunk._asdict() for chunk in made], "checksum": self._key([made, sizes])}
            self._write(self._list_file(group), json.dumps(content).encode())

    def _write(self, path: Path, content: bytes) -> None:
        storage.write_whole(path, content, self._drafts, self._mode)


class _Progress:
    """Writes a line for each tenth of the work, unless that goes quickly, and at least two a minute."""

    _log = logging.LoggerAdapter(_log, {"is_from_any_process": True})  # The first to come does the work for all.

    def __init__(self, files: Sequence[Path], total_bytes: int, folder: Path) -> None:
        self._total, self._done, self._text = max(total_bytes, 1), 0, 0
        self._last_time, self._last_share = time.monotonic(), 0.0
        subject = files[0].name if len(files) == 1 else f"{len(files):,} files"
        self._log.info("Tokenising %s (%s) into %s", subject, filesize.decimal(total_bytes), folder)

    def following(self, pieces: Iterable[Piece], file_bytes: int) -> Iterator[Piece]:
        before = self._text
        for piece in pieces:
            yield piece
            self._text += len(piece.data)
            if (silence := time.monotonic() - self._last_time) > 2:
                share = (self._done + min(self._text - before, file_bytes)) / self._total  # Early, if it is compressed.
                if silence > 30 or share - self._last_share >= 0.1:
                    self._log.info("  about %d%%, %s read", min(99, 100 * share), filesize.decimal(self._text))
                    self._last_time, self._last_share = time.monotonic(), share
        self._done += file_bytes


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
