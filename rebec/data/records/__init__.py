"""Reads text and records from users' files, in bounded memory. A mistake is reported with its file and line."""

from collections.abc import Callable, Generator, Sequence
from pathlib import Path

from rebec.core.errors import ConfigError
from rebec.data.records import arrow_files, json_files, tables
from rebec.data.records.arrow_files import class_names
from rebec.data.records.record import Record, checked_text, utf8
from rebec.data.records.text_files import SAVE_AS_UTF8, blaming, format_of, open_text

__all__ = [
    "SAVE_AS_UTF8",
    "Record",
    "blaming",
    "checked_text",
    "class_names",
    "format_of",
    "holds_records",
    "open_text",
    "read",
    "utf8",
]

_READERS: dict[str, Callable[[Path, Sequence[str]], Generator[Record, None, None]]] = {
    ".jsonl": json_files.read,
    ".ndjson": json_files.read,
    ".json": json_files.read,
    ".csv": tables.read,
    ".tsv": tables.read,
    ".parquet": arrow_files.read_parquet,
    ".arrow": arrow_files.read_arrow,
    ".feather": arrow_files.read_arrow,
}


def holds_records(file: Path) -> bool:
    return format_of(file) in _READERS


def read(file: Path, wanted: Sequence[str]) -> Generator[Record, None, None]:
    """Yields the records of a file. Fields that are not `wanted` may be None.

    The header of a CSV or TSV file must name one of the `wanted` fields. If it does not, the error asks for the first.
    """
    if not holds_records(file):
        raise ConfigError(f"{file} holds no records. Save them as one of {', '.join(_READERS)}.")
    return _READERS[format_of(file)](file, wanted)
