"""A folder of tokens, such as the token cache or a prepared corpus, and how data files are tokenised into it.

`chunks/` holds the tokens, and `indexes/` an index of the chunks of each group of files. `lists/` says which index a
group gave, under a name that changes whenever one of its files does. A changed group is read again, and only the
chunks that are not there yet are tokenised. That is also how interrupted work resumes, and how damage is repaired.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rich import filesize

from rebec.core import locks, storage
from rebec.core.advice import option
from rebec.core.errors import ConfigError
from rebec.data.documents import DocumentReader, Piece
from rebec.data.stores import chunks, index, old_caches, tables
from rebec.data.stores.chunks import Chunk, Summary
from rebec.data.stores.file_groups import Group, Stamp
from rebec.data.stores.index import Index, Layout
from rebec.data.stores.tables import Repair

VERSION = 2  # Raise this when the layout changes, or when a file that was read before would give other tokens.

_MAX_DEFAULT_WORKERS = 16  # A single thread reads the files, and cannot keep more workers busy.

_log = logging.getLogger(__name__)


class Listing(NamedTuple):
    """What a group of files gave."""

    name: str  # The name of the group's index.
    layout: Layout | None  # This is None if the files hold no tokens, and so have no index.
    left_out: dict[str, int]  # The number of records that were left out, by reason.
    stamps: list[Stamp]


@dataclasses.dataclass(frozen=True)
class Store:
    """The tokens that `reader` makes, in the prepared corpus at `corpus_folder`, or else in the token cache."""

    reader: DocumentReader
    cache_dir: str | None
    corpus_folder: Path | None = None

    @functools.cached_property
    def cache_root(self) -> Path:
        return Path(self.cache_dir or storage.cache_folder()).expanduser() / "tokens" / f"v{VERSION}"

    @property
    def root(self) -> Path:
        return self.corpus_folder or self.cache_root

    def listing(self, group: Group) -> Listing | None:
        """Returns what the group gave, or None if its list is missing, damaged or out of date."""
        try:
            content = tables.read_record(self._list_file(group))
        except (OSError, tables.DamagedError):
            return None
        stamps = [Stamp(*stamp) for stamp in content["stamps"]]
        if not group.is_unedited_since(stamps):
            return None
        layout = Layout.of(content["layout"]) if content["layout"] else None
        return Listing(content["name"], layout, content["left_out"], stamps)

    def fill(self, groups: Sequence[Group], workers: int | None = None) -> list[Listing]:
        """Returns what each group gives, after tokenising whatever the store lacks in `workers` threads."""
        listings = {group: listing for group in groups if (listing := self.listing(group))}
        for group, listing in listings.items():
            if group.has_other_change_times(listing.stamps):  # A later edit must not pass for the same `chmod`.
                self._write_list(group, listing._replace(stamps=group.stamps()))
        if missing := [group for group in groups if group not in listings]:
            with self.locked(self._key([group.version for group in groups])) as drafts:
                # Another process may have done the work while this one waited for the lock.
                listings |= {group: listing for group in missing if (listing := self.listing(group))}
                if missing := [group for group in missing if group not in listings]:
                    listings |= self._build(missing, drafts, workers)
        return [listings[group] for group in groups]

    def mend(self, group: Group) -> None:
        """Reads the group's files again, and writes its index and each of its chunks that is damaged or missing."""
        with self.locked(self._key([group.version])) as drafts:
            self._build([group], drafts, workers=None, replaces_index=True)

    def index(self, name: str, layout: Layout, repair: Callable[[int | None], Repair]) -> Index:
        return Index(self.index_file(name), layout, self.root / "chunks", repair)

    def index_file(self, name: str) -> Path:
        return tables.path_of(self.root / "indexes", name)

    def mode(self, groups: Iterable[Group]) -> int:
        """Returns the permissions for tokens. Other accounts may read them only if they can read the data too."""
        read_bits = 0o044 if self.cache_dir or self.corpus_folder else 0
        for group in groups:
            read_bits &= group.shared_read_bits
        return 0o600 | read_bits

    def write(self, path: Path, content: Iterable[bytes], drafts: Path, mode: int) -> None:
        """Writes a file whole or not at all, by way of a draft in the folder that `locked` gave."""
        try:
            storage.write_whole(path, content, drafts, mode)
        except OSError as error:
            kind, flag = ("corpus", "--to") if self.corpus_folder else ("token cache", option("--cache_dir"))
            raise ConfigError(
                f"The {kind} {self.root} cannot be written: {error.strerror}. Name another folder with {flag}."
            ) from None

    @contextlib.contextmanager
    def locked(self, task: str) -> Iterator[Path]:
        """Keeps other processes from doing the same task within this block. It yields a folder for drafts."""

        def log_wait() -> None:
            _log.info("Another process is tokenising the same data. Waiting for it...")

        drafts = self.root / ".unfinished" / task
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # The store is read-only. Without a lock, work is at worst done twice.
                drafts.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locks.Lock(Path(f"{drafts}.held")).held(when_busy=log_wait))
                # This also removes the drafts that a killed process has left.
                stack.callback(shutil.rmtree, drafts, ignore_errors=True)
            yield drafts

    def _key(self, value: object) -> str:
        return hashlib.sha256(json.dumps([self.reader.identity, value]).encode()).hexdigest()[:32]

    def _list_file(self, group: Group) -> Path:
        return tables.path_of(self.root / "lists", self._key(group.version))

    def _write_list(self, group: Group, listing: Listing) -> None:
        content = listing._asdict() | {"layout": listing.layout.as_json() if listing.layout else None}
        with contextlib.suppress(OSError):  # A read-only cache that has all the chunks still serves.
            storage.write_whole(self._list_file(group), tables.record(content), mode=self.mode([group]))

    def _build(
        self, groups: Sequence[Group], drafts: Path, workers: int | None, replaces_index: bool = False
    ) -> dict[Group, Listing]:
        workers = workers or min(_num_cores(), _MAX_DEFAULT_WORKERS)
        progress = _Progress(groups, self.root)
        listings = {}

        def finish(
            group: Group, futures: Sequence[concurrent.futures.Future[tuple[str, Summary]]], left_out: dict[str, int]
        ) -> None:
            made = [future.result() for future in futures]
            name, layout = self._make_index(made, drafts, self.mode([group]), replaces_index)
            listings[group] = Listing(name, layout, left_out, group.stamps())
            self._write_list(group, listings[group])

        # Each call waits for a chunk or finishes a group. They run in order, and a short queue bounds the memory.
        pending: collections.deque[Callable[[], object]] = collections.deque()
        with contextlib.ExitStack() as stack:
            pool = concurrent.futures.ThreadPoolExecutor(workers)
            stack.callback(pool.shutdown, cancel_futures=True)
            for group in groups:
                futures = []
                left_out = collections.Counter[str]()
                for pieces in chunks.cut(self._pieces(group, progress, left_out)):
                    futures.append(pool.submit(self._make_chunk, pieces, drafts, self.mode([group])))
                    pending.append(futures[-1].result)
                    while len(pending) > 2 * workers:
                        pending.popleft()()
                pending.append(functools.partial(finish, group, futures, left_out))
            for call in pending:
                call()
        return listings

    def _pieces(self, group: Group, progress: "_Progress", left_out: collections.Counter[str]) -> Iterator[Piece]:
        for file, size in zip(group.files, group.sizes, strict=True):
            for piece in progress.track(self.reader.pieces(file), size):
                if piece.kind == "left_out":
                    left_out[piece.data.decode()] += 1
                else:
                    yield piece

    def _make_chunk(self, pieces: Sequence[Piece], drafts: Path, mode: int) -> tuple[str, Summary]:
        """Returns the name and the summary of the pieces' chunk. It tokenises them only if no cache has them."""
        name = chunks.name_of(pieces, self.reader)
        if summary := chunks.stored_summary(self.root / "chunks", name):
            return name, summary
        cached = self.cache_root / "chunks"
        if self.corpus_folder and (summary := chunks.stored_summary(cached, name)):
            content = tables.path_of(cached, name).read_bytes()
        else:
            old = old_caches.tokens_of(pieces, self.reader, self.cache_root.parent)
            summary, stretch = old or chunks.tokenised(pieces, self.reader)
            content = chunks.encode(name, summary, stretch)
        self.write(tables.path_of(self.root / "chunks", name), [content], drafts, mode)
        return name, summary

    def _make_index(
        self, made: Sequence[tuple[str, Summary]], drafts: Path, mode: int, replaces: bool
    ) -> tuple[str, Layout | None]:
        listed = [Chunk.of(name, summary) for name, summary in made]
        name = index.name_of(listed)
        if not listed:
            return name, None
        file = self.index_file(name)
        if not replaces:
            with contextlib.suppress(OSError, tables.DamagedError):
                return name, Layout.read(file)
        total = chunks.total(summary for _, summary in made)
        self.write(file, index.of_chunks(listed, total, self.root / "chunks"), drafts, mode)
        return name, Layout.read(file)


class _Progress:
    """Logs a line for each tenth of the work, at most every 2 seconds and at least every 30."""

    # Whichever process takes the lock first does the work for all.
    _log = logging.LoggerAdapter(_log, {"is_from_any_process": True})

    def __init__(self, groups: Sequence[Group], folder: Path) -> None:
        files = [file for group in groups for file in group.files]
        total_bytes = sum(group.size for group in groups)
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
