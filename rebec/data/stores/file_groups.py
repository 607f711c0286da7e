"""Groups of data files that are tokenised together, and how to tell that their files have not changed."""

import itertools
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rebec.data import documents, files
from rebec.data.documents import DocumentReader

_SMALL_FILE_BYTES = 2**18
_MEAN_FILES_IN_GROUP = 256


class Stamp(NamedTuple):
    """What reveals an edit that has kept a file's size and modification time."""

    change_time: int
    inode: int
    attributes: list[int]  # The mode, owner, group and number of links. Setting one of them moves the change time too.
    sample: int  # A checksum of the start, the middle and the end of the file.


class Group:
    """Consecutive data files, as they were when the group was created."""

    def __init__(self, members: Sequence[Path]) -> None:
        self.files = tuple(members)
        self._stats = {path: path.stat() for file in members for path in (file, *documents.companions(file))}
        self.sizes = [self._stats[file].st_size for file in members]
        self.size = sum(self.sizes)

    @property
    def version(self) -> list[tuple[str, int, int]]:
        """The path, the size and the modification time of each file."""
        return [(str(path), stat.st_size, stat.st_mtime_ns) for path, stat in self._stats.items()]

    @property
    def shared_read_bits(self) -> int:
        """The permissions to read, for the group and for others, that all of the files grant."""
        bits = 0o044
        for stat in self._stats.values():
            bits &= stat.st_mode
        return bits

    def stamps(self) -> list[Stamp]:
        return [_stamp(path, stat) for path, stat in self._stats.items()]

    def is_unedited_since(self, earlier: Sequence[Stamp]) -> bool:
        """Returns whether the files, which have kept their `version`, have the content that they had at these stamps.

        A new change time counts as an edit, unless `chmod`, `chown` or a new link explains it.
        """
        for (path, stat), old in zip(self._stats.items(), earlier, strict=True):
            if stat.st_ctime_ns == old.change_time:
                continue
            new = _stamp(path, stat)
            if new.attributes == old.attributes or (new.inode, new.sample) != (old.inode, old.sample):
                return False
        return True

    def has_other_change_times(self, earlier: Sequence[Stamp]) -> bool:
        return [stat.st_ctime_ns for stat in self._stats.values()] != [stamp.change_time for stamp in earlier]

    def where(self, reader: DocumentReader, document: int) -> str:
        """Returns the file and line of the group's document with this index, for a message.

        It reads the files again. The cache keeps no line numbers, since they would change with every insertion.
        """
        pieces = itertools.chain.from_iterable(map(reader.pieces, self.files))
        # One piece of ids may hold many documents. They have no lines, and their file is a group by itself.
        pieces_with_lines = itertools.takewhile(lambda piece: piece.kind != "ids", pieces)
        last_pieces = (piece for piece in pieces_with_lines if piece.ends_document and piece.kind != "left_out")
        piece = next(itertools.islice(last_pieces, document, None), None)
        return piece.where if piece else str(self.files[0])


def _stamp(path: Path, stat: os.stat_result) -> Stamp:
    attributes = [stat.st_mode, stat.st_uid, stat.st_gid, stat.st_nlink]
    try:
        sample = zlib.crc32(files.sample(path))
    except OSError:  # The error is reported when the file is read as data.
        sample = -1
    return Stamp(stat.st_ctime_ns, stat.st_ino, attributes, sample)


def grouped(paths: Sequence[Path]) -> Iterator[Group]:
    """Yields the groups of these files. A large file, one of ids, or a prepared corpus is a group by itself.

    A hash of the file names decides where a group ends, so a new file changes only one group.
    """
    members: list[Path] = []
    for file in paths:
        has_tokens = file.suffix.lower() in documents.ID_SUFFIXES or files.is_corpus(file)
        is_alone = has_tokens or file.stat().st_size > _SMALL_FILE_BYTES
        if members and is_alone:
            yield Group(members)
            members = []
        members.append(file)
        if is_alone or zlib.crc32(os.fsencode(file.name)) % _MEAN_FILES_IN_GROUP == 0:
            yield Group(members)
            members = []
    if members:
        yield Group(members)
