"""A prepared corpus: a folder of tokens that is a dataset in its own right.

It is a store (see `stores/store.py`) with one index of all its chunks, which a small manifest names. So opening it
takes the same time at any size. `sources.json` says which files the tokens came from, and is read only to repair damage
or to name a record in a message.
"""

import bisect
import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rebec.core import storage
from rebec.core.errors import ConfigError
from rebec.data import documents, files
from rebec.data.corpus import Shard, no_tokens
from rebec.data.documents import DocumentReader
from rebec.data.stores import chunks, index, tables
from rebec.data.stores.chunks import Summary
from rebec.data.stores.file_groups import Group
from rebec.data.stores.index import Index, Layout
from rebec.data.stores.store import VERSION, Listing, Store
from rebec.data.stores.tables import Repair
from rebec.data.tokenizers import Tokenizer

_SOURCES = "sources.json"
_KNOBS = {"text_field": "TEXT_FIELD", "token_dtype": "TOKEN_DTYPE"}  # The reader's settings that users declare.
_HARMLESS = ("logs", "lost+found")  # What a folder may hold before a corpus is prepared in it, besides hidden files.

_log = logging.getLogger(__name__)


class Share(NamedTuple):
    """One of several tasks that prepare a corpus together."""

    task: int = 0
    tasks: int = 1

    def of(self, groups: Sequence[Group]) -> list[Group]:
        """Returns this task's groups. Each task has consecutive ones, of about the same size in all."""
        starts = [0, *itertools.accumulate(group.size + 1 for group in groups)]
        middles = (start + group.size // 2 for start, group in zip(starts, groups, strict=False))
        owners = (middle * self.tasks // starts[-1] for middle in middles)
        return [group for group, owner in zip(groups, owners, strict=True) if owner == self.task]


class _Source(NamedTuple):
    """A group of files that gave some of a corpus's tokens."""

    files: list[str]
    sizes: list[int]
    name: str  # The name of the group's own index.
    first_token: int
    first_document: int

    def group(self) -> Group:
        """Returns the files, or raises OSError if they are gone or have clearly changed."""
        group = Group([Path(file) for file in self.files])
        if group.sizes != self.sizes:
            raise FileNotFoundError(self.files[0])
        return group


class PreparedCorpus:
    """The finished corpus in `folder`. It is refused unless it was made as the token cache `cache` would make it."""

    def __init__(self, folder: Path, cache: Store) -> None:
        self._folder = folder
        self._manifest = read_manifest(folder)
        self.left_out: dict[str, int] = self._manifest["left_out"]
        self._layout = Layout.of(self._manifest["layout"])
        self._has_same_tokenizer = cache.reader.tokenizer.fingerprint == self._manifest["tokenizer"]
        self._check(cache.reader)
        self._store = Store(dataclasses.replace(cache.reader, **self._manifest["reader"]), cache.cache_dir, folder)

    def shard(self) -> Shard:
        return Shard(self._store.index(self._manifest["index"], self._layout, self._repair), self._where)

    def _check(self, reader: DocumentReader) -> None:
        # The chat template has no bearing on plain text, which may be mixed with chats that need another one.
        has_other_examples = self._layout.summary.holds_examples and not self._has_same_tokenizer
        if has_other_examples or _vocabulary_hash(reader.tokenizer) != self._manifest["vocabulary"]:
            raise ConfigError(
                f"{self._folder} was prepared with another tokenizer, which was then "
                f"{self._manifest['tokenizer_name']!r}. Set TOKENIZER, EXTRA_TOKENS and CHAT_TEMPLATE as they were, or "
                "prepare the data again."
            )
        defaults = _settings(DocumentReader(reader.tokenizer))
        for field, knob in _KNOBS.items():
            declared, stored = _settings(reader)[field], self._manifest["reader"][field]
            if declared not in (defaults[field], stored):
                raise ConfigError(
                    f"{self._folder} was prepared with {knob}={stored!r}, so {knob}={declared!r} cannot apply to it. "
                    "Leave the knob out, or prepare the data again."
                )

    @functools.cached_property
    def _sources(self) -> list[_Source]:
        return [_Source(**source) for source in tables.read_record(self._folder / _SOURCES)["sources"]]

    def _where(self, document: int) -> str:
        with contextlib.suppress(OSError, tables.DamagedError, ConfigError):
            source = self._sources[bisect.bisect(self._sources, document, key=lambda each: each.first_document) - 1]
            return source.group().where(self._store.reader, document - source.first_document)
        return f"{self._folder}, document {document + 1:,}"

    def _repair(self, position: int | None) -> Repair:
        way_out = (
            f"Restore it from a copy of the corpus. Or put back the data that {self._folder / _SOURCES} lists, and let "
            "Rebec write to the corpus."
        )
        if not self._has_same_tokenizer:  # Chunks are named after the whole tokenizer, so these could not be made.
            return Repair(lambda: None, f"{way_out} That needs the chat template with which it was prepared.")
        return Repair(self._mend_index if position is None else functools.partial(self._mend_chunk, position), way_out)

    def _mend_chunk(self, position: int) -> None:
        source = self._sources[bisect.bisect(self._sources, position, key=lambda each: each.first_token) - 1]
        self._store.mend(source.group())

    def _mend_index(self) -> None:
        with self._store.locked("manifest") as drafts:
            mode = (self._folder / files.CORPUS_MANIFEST).stat().st_mode & 0o666
            _write_index(self._store, self._sources, drafts, mode)


def read_manifest(folder: Path) -> dict[str, Any]:
    """Returns the manifest of a finished corpus, and refuses any other."""
    file = folder / files.CORPUS_MANIFEST
    way_out = f"Run `rebec prepare --to={folder}` on its data, which tokenises only what is missing."
    try:
        manifest = storage.retried(lambda: tables.read_record(file))
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}. Ask its owner for access.") from None
    except tables.DamagedError:
        raise ConfigError(f"{file} is damaged. {way_out}") from None
    if manifest["version"] != VERSION:
        raise ConfigError(f"{folder} was prepared by a newer Rebec, in format {manifest['version']}. Upgrade Rebec.")
    if "index" not in manifest:
        raise ConfigError(f"The corpus {folder} is unfinished. Wait for its tasks, unless they have ended. {way_out}")
    return manifest


def check_target(store: Store, groups: Sequence[Group]) -> None:
    """Refuses to prepare these files in the store's folder if that holds other files, or another finished corpus."""
    folder = store.root
    for group in groups:
        if files.is_corpus(group.files[0]):
            raise ConfigError(f"{group.files[0].parent} is a prepared corpus already. Name only raw data, or copy it.")
    if folder.is_file():
        raise ConfigError(f"{folder} is a file. Name a new folder with --to.")
    names = [path.name for path in storage.entries(folder)]
    others = [name for name in names if name not in _HARMLESS and not name.startswith(".")]
    # Another task may have begun since the folder was listed. It writes the manifest before anything else.
    if others and not (folder / files.CORPUS_MANIFEST).exists():
        raise ConfigError(f"{folder} holds other files, such as {others[0]}. Name a new or empty folder with --to.")
    _refuse_another(folder, version=VERSION, data=_identity(store, groups))


def _refuse_another(folder: Path, **expected: object) -> None:
    """Refuses a manifest with other values in these fields. Runs rely on a finished corpus, so it never changes."""
    with contextlib.suppress(OSError, tables.DamagedError):
        manifest = tables.read_record(folder / files.CORPUS_MANIFEST)
        if any(manifest.get(name, value) != value for name, value in expected.items()):
            raise ConfigError(
                f"{folder} holds a corpus of other data or of another tokenizer. Delete it, or name a new folder "
                "with --to. TRAIN_DATA can list several corpora."
            )


def write(
    store: Store, groups: Sequence[Group], tokenizer_name: str, share: Share, workers: int | None
) -> Summary | None:
    """Tokenises one task's share of the files into the store's folder. The last task to do so finishes the corpus.

    Returns the summary of the corpus, or None if other tasks still have work to do.
    """
    file = store.root / files.CORPUS_MANIFEST
    mode = store.mode(groups)
    check_target(store, groups)
    if not file.exists():
        with store.locked("manifest") as drafts:
            if not file.exists():  # From now on, the folder is taken for a corpus, and never for raw data.
                store.write(file, [tables.record({"version": VERSION})], drafts, mode)
    own = share.of(groups)
    known = dict(zip(own, store.fill(own, workers), strict=True))
    listings = []
    for group in groups:
        listing = known.get(group) or store.listing(group)
        if listing is None:
            return None
        listings.append(listing)
    with store.locked("manifest") as drafts:
        manifest = _finish(store, groups, listings, drafts, mode)
        manifest["tokenizer_name"] = tokenizer_name
        store.write(file, [tables.record(manifest)], drafts, mode)
    return Layout.of(manifest["layout"]).summary


def _finish(
    store: Store, groups: Sequence[Group], listings: Sequence[Listing], drafts: Path, mode: int
) -> dict[str, Any]:
    """Writes the list of sources and the index of the whole corpus, and returns its manifest."""
    left_out = collections.Counter[str]()
    for listing in listings:
        left_out.update(listing.left_out)
    pairs = zip(groups, listings, strict=True)
    filled = [(group, listing.name, listing.layout.summary) for group, listing in pairs if listing.layout]
    if not filled:
        raise no_tokens([file for group in groups for file in group.files], left_out)
    first_group, _, first_summary = filled[0]
    sources = []
    tokens = count = 0
    for group, name, summary in filled:
        if summary.holds_examples != first_summary.holds_examples:
            raise chunks.mixed(first_group.where(store.reader, 0), group.where(store.reader, 0))
        sources.append(_Source([str(file) for file in group.files], group.sizes, name, tokens, count))
        tokens += summary.tokens
        count += summary.documents
    name = _index_name(sources)
    _refuse_another(store.root, index=name)
    content = tables.record({"sources": [source._asdict() for source in sources]})
    store.write(store.root / _SOURCES, [content], drafts, mode)
    if not _has_footer(store.index_file(name)):
        _write_index(store, sources, drafts, mode)
    return {
        "version": VERSION,
        "tokenizer": store.reader.tokenizer.fingerprint,
        "vocabulary": _vocabulary_hash(store.reader.tokenizer),
        "reader": _settings(store.reader),
        "data": _identity(store, groups),
        "holds_ids": all(
            documents.holds_ids(file, store.reader.text_field) for group in groups for file in group.files
        ),
        "left_out": left_out,
        "index": name,
        "layout": Layout.read(store.index_file(name)).as_json(),
    }


def _index_name(sources: Sequence[_Source]) -> str:
    return index.name_of(source.name for source in sources)


def _write_index(store: Store, sources: Sequence[_Source], drafts: Path, mode: int) -> None:
    """Writes the index of the whole corpus, from the indexes of its sources."""
    _log.info("Indexing %s", store.root)
    file = store.index_file(_index_name(sources))
    store.write(file, index.merged([_source_index(store, source) for source in sources]), drafts, mode)


def _source_index(store: Store, source: _Source) -> Index:
    file = store.index_file(source.name)
    repair = Repair(lambda: store.mend(source.group()), f"Put {source.files[0]} back as it was, to make it again.")
    if not _has_footer(file):
        repair.mend()
    return store.index(source.name, Layout.read(file), lambda _: repair)


def _has_footer(file: Path) -> bool:
    with contextlib.suppress(OSError, tables.DamagedError):
        return bool(Layout.read(file))
    return False


def _identity(store: Store, groups: Sequence[Group]) -> str:
    """Returns a hash of the reader's settings and of the files' paths and sizes, which `touch` does not change."""
    return index.name_of([store.reader.identity, *(([*map(str, group.files)], group.sizes) for group in groups)])


def _vocabulary_hash(tokenizer: Tokenizer) -> str:
    """Returns a hash of all that decides the ids of a plain text."""
    settings = json.dumps([tokenizer.vocabulary.changes, tokenizer.end_id], sort_keys=True)
    return hashlib.sha256(tokenizer.vocabulary.content + settings.encode()).hexdigest()


def _settings(reader: DocumentReader) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(reader) if field.name != "tokenizer")
    return {name: getattr(reader, name) for name in names}
