"""Tables on disk, of which any rows can be read and checked without the rest.

A table is stored in pages of about 4 KiB, each followed by its CRC-32. A file holds one or more tables, and then a
footer of JSON. No file is mapped or stays open, so any number of them can be in use, and one that is cut short gives
an error instead of a bus error.
"""

import dataclasses
import functools
import json
import logging
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rebec.core import storage
from rebec.core.errors import ConfigError

_PAGE_BYTES = 4096
_CHECKSUM_BYTES = 4
_TRAILER = struct.Struct("<II")  # The length and the checksum of the footer.
_SLICE_ROWS = 2**18
_CACHED_PAGES = 1024  # The pages that searches keep in memory, over all tables.
_GUESSES = 6  # A search interpolates this many times, and then bisects.

_log = logging.getLogger(__name__)


class DamagedError(Exception):
    """A file does not hold what was written to it."""


class Repair(NamedTuple):
    """What to do about a file that is damaged or missing."""

    mend: Callable[[], None]  # Writes the file again, if that is possible.
    way_out: str  # What the user can do otherwise.


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Rows of one dtype, which start `offset` bytes into a file."""

    path: str | Path
    dtype: np.dtype
    rows: int
    seed: int  # Every checksum starts from this, so that the pages of another table do not pass for this one's.
    offset: int = 0
    repair: Repair | None = None  # Without this, damage raises DamagedError or OSError.

    @property
    def page_rows(self) -> int:
        return _PAGE_BYTES // self.dtype.itemsize

    @property
    def pages(self) -> int:
        return -(-self.rows // self.page_rows)

    @property
    def end(self) -> int:
        """The offset of the first byte after the table."""
        return self.offset + self.rows * self.dtype.itemsize + self.pages * _CHECKSUM_BYTES

    def encode(self, arrays: Iterable[np.ndarray]) -> Iterator[bytes]:
        """Yields the bytes of the table whose rows are these arrays, laid end to end."""
        size = self.page_rows * self.dtype.itemsize
        number = 0
        rest = b""
        for array in arrays:
            content = rest + np.asarray(array, self.dtype).tobytes()
            whole = len(content) - len(content) % size
            for start in range(0, whole, size):
                page = content[start : start + size]
                yield page + self._checksum(page, number)
                number += 1
            rest = content[whole:]
        if rest:
            yield rest + self._checksum(rest, number)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns the rows from `start` up to `stop`, after checking the pages that hold them."""
        if self.repair is None:
            return self._read(start, stop)
        try:
            return storage.retried(lambda: self._read(start, stop))
        except (OSError, DamagedError) as error:
            problem = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else "is damaged"
        try:
            self.repair.mend()
            rows = self._read(start, stop)
        except (OSError, DamagedError, ConfigError):
            raise ConfigError(f"{self.path} {problem}. {self.repair.way_out}") from None
        _log.warning("%s was damaged or missing, and has been made again.", self.path)
        return rows

    def slices(self) -> Iterator[np.ndarray]:
        """Yields all of the rows, in arrays of a few megabytes."""
        for start in range(0, self.rows, _SLICE_ROWS):
            yield self.read(start, start + _SLICE_ROWS)

    def row(self, index: int) -> Any:
        """Returns one row, as a tuple if it has fields."""
        number, place = divmod(index, self.page_rows)
        return _cached_page(self, number).item(place)

    def search(self, field: str, value: int, limit: int) -> int:
        """Returns how many rows have less than `value` in `field`, by which the table is sorted.

        If the field's values are spread evenly from 0 to `limit`, this reads about three pages of a table of any size.
        """
        low, high = 0, self.pages  # The pages before `low` are below the value, and those from `high` on are not.
        low_value, high_value = 0, limit
        attempts = 0
        while low < high:
            if attempts < _GUESSES:
                number = low + (high - low) * (value - low_value) // (high_value - low_value + 1)
            else:
                number = (low + high) // 2
            attempts += 1
            values = _cached_page(self, number)[field]
            first, last = values.item(0), values.item(-1)
            if last < value:
                low, low_value = number + 1, last
            elif first >= value:
                high, high_value = number, first
            else:  # NumPy would compare a Python integer with uint64 values as floats.
                return number * self.page_rows + int(values.searchsorted(values.dtype.type(value)))
        return min(low * self.page_rows, self.rows)

    def _read(self, start: int, stop: int) -> np.ndarray:
        stop = min(stop, self.rows)
        if start >= stop:
            return np.zeros(0, self.dtype)
        page_rows = self.page_rows
        stride = page_rows * self.dtype.itemsize + _CHECKSUM_BYTES
        numbers = range(start // page_rows, -(-stop // page_rows))
        offset = self.offset + numbers.start * stride
        size = min(len(numbers) * stride, self.end - offset)
        with open(self.path, "rb", buffering=_PAGE_BYTES) as file:
            file.seek(offset)
            content = file.read(size)
        if len(content) < size:
            raise DamagedError(self.path)
        pages = []
        for number, position in zip(numbers, range(0, size, stride), strict=True):
            stored = content[position : position + stride]
            pages.append(stored[:-_CHECKSUM_BYTES])
            if stored[-_CHECKSUM_BYTES:] != self._checksum(pages[-1], number):
                raise DamagedError(self.path)
        skipped = numbers.start * page_rows
        return np.frombuffer(b"".join(pages), self.dtype)[start - skipped : stop - skipped]

    def _checksum(self, page: bytes, number: int) -> bytes:
        return zlib.crc32(page, (self.seed + number) % 2**32).to_bytes(_CHECKSUM_BYTES, "little")


@functools.lru_cache(_CACHED_PAGES)
def _cached_page(table: Table, number: int) -> np.ndarray:
    return table.read(number * table.page_rows, (number + 1) * table.page_rows)


def footer(content: Mapping[str, object], name: str) -> bytes:
    """Returns the bytes that end the file of this name."""
    text = json.dumps(content).encode()
    return text + _TRAILER.pack(len(text), zlib.crc32(name.encode() + text))


def read_footer(path: Path) -> dict[str, Any]:
    """Returns the content of a file's footer, or raises DamagedError or OSError."""
    with open(path, "rb", buffering=_PAGE_BYTES) as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _PAGE_BYTES))
        tail = file.read()
    if len(tail) < _TRAILER.size:
        raise DamagedError(path)
    size, checksum = _TRAILER.unpack(tail[-_TRAILER.size :])
    text = tail[-_TRAILER.size - size : -_TRAILER.size]
    if zlib.crc32(path.name.encode() + text) != checksum:
        raise DamagedError(path)
    return json.loads(text)


def record(content: Mapping[str, object]) -> bytes:
    """Returns the bytes of a JSON file that carries a checksum of its content."""
    return json.dumps({**content, "checksum": storage.checksum_of_json(content)}, indent=1).encode()


def read_record(path: Path) -> dict[str, Any]:
    """Returns the content of a file that `record` made, or raises DamagedError or OSError."""
    try:
        content = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise DamagedError(path) from None
    if content.pop("checksum", None) != storage.checksum_of_json(content):
        raise DamagedError(path)
    return content


def path_of(folder: Path, name: str) -> Path:
    """Returns where a file that is named by a hash lies. Subfolders keep millions of files out of one folder."""
    return folder.joinpath(name[:3], name)
