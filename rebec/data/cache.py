"""From a list of files to their corpus. Data is tokenised once, into a cache that every run shares."""

import collections
import functools
from collections.abc import Sequence
from pathlib import Path

from rebec.data import documents, files, prepared
from rebec.data.corpus import Corpus, Shard, no_tokens
from rebec.data.documents import DocumentReader
from rebec.data.stores import file_groups
from rebec.data.stores.file_groups import Group
from rebec.data.stores.store import Store
from rebec.data.stores.tables import Repair


class Entry:
    """The tokens of a list of data files and prepared corpora. Creating an entry reads and writes no data."""

    def __init__(self, paths: Sequence[Path], reader: DocumentReader, cache_dir: str | None) -> None:
        self.store = Store(reader, cache_dir)
        self.groups = list(file_groups.grouped(paths))
        self._prepared = {
            group: prepared.PreparedCorpus(group.files[0].parent, self.store)
            for group in self.groups
            if files.is_corpus(group.files[0])
        }
        self._raw = [group for group in self.groups if group not in self._prepared]

    def untokenised_bytes(self) -> int:
        return sum(group.size for group in self._raw if not self.store.listing(group))

    def corpus(self, workers: int | None = None) -> Corpus:
        """Returns the tokens of the files, after tokenising whatever the cache lacks in `workers` threads."""
        listings = dict(zip(self._raw, self.store.fill(self._raw, workers), strict=True))
        shards = []
        left_out = collections.Counter[str]()
        for group in self.groups:
            if corpus := self._prepared.get(group):
                shards.append(corpus.shard())
                left_out.update(corpus.left_out)
                continue
            listing = listings[group]
            left_out.update(listing.left_out)
            if listing.layout:
                index = self.store.index(listing.name, listing.layout, functools.partial(self._repair, group))
                shards.append(Shard(index, functools.partial(group.where, self.store.reader)))
        if not shards:
            raise no_tokens([file for group in self.groups for file in group.files], left_out)
        return Corpus(shards, self.store.reader, left_out, self.store.cache_root / "splits")

    def _repair(self, group: Group, position: int | None) -> Repair:
        way_out = (
            f"It could not be made again from {group.files[0]}. Put the data back as it was, and make sure that the "
            "token cache can be written."
        )
        return Repair(lambda: self.store.mend(Group(group.files)), way_out)


def holds_ids(file: Path, text_field: str) -> bool:
    """Returns whether a file holds ready-made token ids, or stands for a corpus that was prepared only from such."""
    if files.is_corpus(file):
        return prepared.read_manifest(file.parent)["holds_ids"]
    return documents.holds_ids(file, text_field)
