"""The token cache: data is tokenised once, in parallel, into chunks that every run shares.

`chunks/` holds the tokens. `lists/` says which chunks a group of files gave, under a name that changes whenever one of
them does. A changed group is read again, and only the chunks that are not there yet are tokenised. That is also how
interrupted work resumes, and how damage is repaired.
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

from rich import filesize

from rebec.core import locks, storage
from rebec.core.advice import option
from rebec.core.errors import ConfigError
from rebec.data import chunks, documents
from rebec.data.chunks import Chunk
from rebec.data.corpus import Corpus
from rebec.data.documents import DocumentReader, Piece

VERSION = 1  # Raise this when the layout changes, or when a file that was read before would give other tokens.

# Older lists of these files were made without checks for damage and padding, so checked lists have other names.
# Checking a file reads it again, but tokenises nothing.
_CHECKED_SUFFIXES = (".xz", ".bz2", ".zst", ".zstd", ".parquet", ".npy")
_SMALL_FILE_BYTES = 2**18
_MEAN_FILES_IN_GROUP = 256
_MAX_DEFAULT_WORKERS = 16  # A single thread reads the files, and cannot keep more workers busy.

_Group = tuple[Path, ...]  # Consecutive files that are tokenised together.

_log = logging.getLogger(__name__)


class Entry:
    """The part of the token cache that belongs to a list of files. Creating an entry reads and writes no data."""

    def __init__(self, files: Sequence[Path], reader: DocumentReader, cache_dir: str | None) -> None:
        self._reader = reader
        self._root = Path(cache_dir or storage.cache_folder()).expanduser() / "tokens" / f"v{VERSION}"
        self._drafts = self._root / "unfinished" / self._key([str(file) for file in files])
        self._stats = {file: file.stat() for file in files}
        # A shared cache may be read by other accounts only if they can read all of the files too.
        read_bits = functools.reduce(operator.and_, (stat.st_mode for stat in self._stats.values()), 0o044)
        self._mode = 0o600 | (read_bits if cache_dir else 0)
        self._left_out: dict[_Group, collections.Counter[str]] = {}
        self._chunks = {group: self._read_list(group) for group in self._grouped(files)}

    def untokenised_bytes(self) -> int:
        return sum(self._stats[file].st_size for group in self._missing_groups() for file in group)

    def corpus(self, workers: int | None = None) -> Corpus:
        """Returns the tokens of the files, after tokenising whatever the cache lacks in `workers` threads."""
        if self._missing_groups():
            with self._locked():
                # Another process may have done the work while this one waited for the lock.
                self._chunks |= {group: self._read_list(group) for group in self._missing_groups()}
                if self._missing_groups():
                    self._build(workers or min(_num_cores(), _MAX_DEFAULT_WORKERS))
        groups = [(group, listed or []) for group, listed in self._chunks.items()]
        left_out = sum(self._left_out.values(), collections.Counter[str]())
        return Corpus(self._root / "chunks", groups, self._reader, left_out)

    def _missing_groups(self) -> list[_Group]:
        return [group for group, listed in self._chunks.items() if listed is None]

    def _grouped(self, files: Sequence[Path]) -> Iterator[_Group]:
        """Yields groups of files to tokenise together. A large file, or one of ids, is a group by itself.

        A hash of the file names decides where a group ends, so a new file changes only one group.
        """
        group: list[Path] = []
        for file in files:
            is_alone = self._stats[file].st_size > _SMALL_FILE_BYTES or file.suffix.lower() in documents.ID_SUFFIXES
            if group and is_alone:
                yield tuple(group)
                group = []
            group.append(file)
            name_ends_group = zlib.crc32(os.fsencode(file.name)) % _MEAN_FILES_IN_GROUP == 0
            if is_alone or name_ends_group or file is files[-1]:
                yield tuple(group)
                group = []

    def _key(self, value: object) -> str:
        identity = [self._reader.tokenizer.fingerprint, self._reader.text_field, value]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]

    def _list_file(self, group: Sequence[Path]) -> Path:
        stats = ((file, self._stats[file]) for file in group)
        key = self._key([(str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats])
        if self._reader.refuses_padding and any(file.suffix.lower() in _CHECKED_SUFFIXES for file in group):
            key = self._key([key, "checked"])
        return self._root / "lists" / f"{key}.json"

    def _read_list(self, group: Sequence[Path]) -> list[Chunk] | None:
        """Returns the cached chunks of a group of files, or None if their list is missing, damaged or out of date."""
        try:
            file = self._list_file(group)
            content = json.loads(file.read_text())
            listed = [Chunk(**fields) for fields in content["chunks"]]
            self._left_out[tuple(group)] = collections.Counter(content.get("left_out", {}))
            written_at = file.stat().st_mtime_ns
            stats = [(self._root / "chunks" / chunk.name).stat() for chunk in listed]
            is_intact = content["checksum"] == self._key([listed, [stat.st_size for stat in stats]])
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return listed if is_intact and all(stat.st_mtime_ns <= written_at for stat in stats) else None

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        def log_wait() -> None:
            _log.info("Another process is tokenising the same data. Waiting for it...")

        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # The cache is read-only. Without a lock, work is at worst done twice.
                self._drafts.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locks.Lock(Path(f"{self._drafts}.held")).held(when_busy=log_wait))
                # This also removes the drafts that a killed process has left.
                stack.callback(shutil.rmtree, self._drafts, ignore_errors=True)
            yield

    def _build(self, workers: int) -> None:
        groups = self._missing_groups()
        files = [file for group in groups for file in group]
        progress = _Progress(files, self.untokenised_bytes(), self._root.parent)
        # Each call waits for a chunk or writes a list. They run in order, and a short queue bounds the memory.
        pending: collections.deque[Callable[[], object]] = collections.deque()
        with contextlib.ExitStack() as stack:
            pool = concurrent.futures.ThreadPoolExecutor(workers)
            stack.callback(pool.shutdown, cancel_futures=True)
            for group in groups:
                futures = []
                for pieces in chunks.cut(self._pieces(group, progress)):
                    futures.append(pool.submit(self._make_chunk, pieces))
                    pending.append(futures[-1].result)
                    while len(pending) > 2 * workers:
                        pending.popleft()()
                pending.append(functools.partial(self._write_list, group, futures))
            for finish in pending:
                finish()

    def _pieces(self, group: Sequence[Path], progress: "_Progress") -> Iterator[Piece]:
        left_out = self._left_out[tuple(group)] = collections.Counter()
        for file in group:
            for piece in progress.track(self._reader.pieces(file), self._stats[file].st_size):
                if str(piece.kind) == "left_out":
                    left_out[piece.data.decode()] += 1
                else:
                    yield piece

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

    def _write_list(self, group: _Group, futures: Sequence[concurrent.futures.Future[Chunk]]) -> None:
        listed = [future.result() for future in futures]
        self._chunks[group] = listed
        with contextlib.suppress(OSError):  # A read-only cache that has all the chunks still serves.
            sizes = [(self._root / "chunks" / chunk.name).stat().st_size for chunk in listed]
            content = {"chunks": [chunk._asdict() for chunk in listed], "checksum": self._key([listed, sizes])}
            self._write(self._list_file(group), json.dumps(content | {"left_out": self._left_out[group]}).encode())

    def _write(self, path: Path, content: bytes) -> None:
        storage.write_whole(path, content, self._drafts, self._mode)


class _Progress:
    """Logs a line for each tenth of the work, at most every 2 seconds and at least every 30."""

    # Whichever process takes the lock first does the work for all.
    _log = logging.LoggerAdapter(_log, {"is_from_any_process": True})

    def __init__(self, files: Sequence[Path], total_bytes: int, folder: Path) -> None:
        self._total_bytes = max(total_bytes, 1)
        self._finished_bytes = 0  # The size on disk of the files that have been read to their end.
        self._text_bytes = 0  # The size of all the pieces so far, after decompression.
        self._last_time = time.monotonic()
        self._last_share = 0.0
        subject = files[0].name if len(files) == 1 else f"{len(files):,} files"
        self._log.info("Tokenising %s (%s) into %s", subject, filesize.decimal(total_bytes), folder)

    def track(self, pieces: Iterable[Piece], file_bytes: int) -> Iterator[Piece]:
        """Yields the pieces of a file of `file_bytes`, and logs the progress, which runs ahead if it is compressed."""
        text_before = self._text_bytes
        for piece in pieces:
            yield piece
            self._text_bytes += len(piece.data)
            seconds = time.monotonic() - self._last_time
            if seconds > 2:
                share = (self._finished_bytes + min(self._text_bytes - text_before, file_bytes)) / self._total_bytes
                if seconds > 30 or share - self._last_share >= 0.1:
                    self._log.info("  about %d%%, %s read", min(99, 100 * share), filesize.decimal(self._text_bytes))
                    self._last_time = time.monotonic()
                    self._last_share = share
        self._finished_bytes += file_bytes


def _num_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
