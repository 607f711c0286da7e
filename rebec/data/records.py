"""Reads text and records from users' files, in bounded memory. A mistake is reported with its file and line."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import sys
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from rebec.core.errors import ConfigError, did_you_mean, require
from rebec.data.streams import Decompressor, MultiStreamReader

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_RECORD_CHARS = 2**26
SAVE_AS_UTF8 = "Save it as UTF-8, or leave it out with a glob."

_DECOMPRESSORS: dict[str, Callable[[], Decompressor]] = {
    ".zst": zstd.ZstdDecompressor,
    ".zstd": zstd.ZstdDecompressor,
    ".bz2": bz2.BZ2Decompressor,
    ".xz": lzma.LZMADecompressor,
}
_COMPRESSED = (".gz", *_DECOMPRESSORS)
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_PARQUET_ROWS = 64


class Record(NamedTuple):
    """One line of a JSONL file, or one row of a Parquet file."""

    file: Path
    line: int  # The number of the line or the row, counted from 1.
    fields: dict[str, Any]

    @property
    def where(self) -> str:
        return f"{self.file}, {'row' if format_of(self.file) == '.parquet' else 'line'} {self.line}"

    def field(self, name: str, way_out: str = "") -> object:
        """Returns a field's value. If the field is missing, the error ends with `way_out`."""
        if name not in self.fields:
            advice = did_you_mean(name, self.fields) or f" Its fields are: {', '.join(self.fields)[:200] or 'none'}."
            raise ConfigError(f"{self.where} has no field {name!r}.{advice}{way_out}")
        return self.fields[name]

    def text(self, name: str) -> str:
        way_out = " TEXT_FIELD names the field with the text; an example has prompt and completion, or messages."
        return checked_text(self.field(name, way_out), self, repr(name))


def checked_text(value: object, record: Record, what: str) -> str:
    """Returns `value` if it is valid text. Otherwise it raises an error that calls the value `what`."""
    if not isinstance(value, str):
        raise ConfigError(f"{record.where}: {what} must be text, not {json.dumps(value, default=repr):.60}.")
    utf8(value, record, what)
    return value


def utf8(text: str, record: Record, what: str) -> bytes:
    """Returns a record's text as UTF-8. A lone surrogate, which JSON can spell, is refused in an error about `what`."""
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise ConfigError(f"{record.where}: {what} holds {half}, which is half of a character. Remove it.") from None


def format_of(file: Path) -> str:
    """Returns a file's suffix in lower case, without that of its compression: ".jsonl" for "a.jsonl.gz"."""
    return (file.with_suffix("") if file.suffix.lower() in _COMPRESSED else file).suffix.lower()


def holds_records(file: Path) -> bool:
    return format_of(file) in (*_JSON_LINES, ".parquet")


def read(file: Path, wanted: Collection[str]) -> Iterator[Record]:
    """Yields the records of a JSONL or Parquet file. Fields that are not `wanted` may be None."""
    if not holds_records(file):
        raise ConfigError(f"{file} holds no records. Save them as .jsonl, .jsonl.gz, .jsonl.zst or .parquet.")
    return _parquet(file, wanted) if format_of(file) == ".parquet" else _json_lines(file)


@contextlib.contextmanager
def open_text(file: Path) -> Iterator[IO[str]]:
    """Opens a UTF-8 file, without its byte order mark and with plain line ends. Any other encoding is refused."""
    try:
        with _decoded(file) as stream:
            yield stream
    except UnicodeDecodeError:
        raise ConfigError(f"{file}, line {_undecodable_line(file)} is not UTF-8. {SAVE_AS_UTF8}") from None


@contextlib.contextmanager
def _decoded(file: Path) -> Iterator[IO[str]]:
    suffix = file.suffix.lower()
    with blaming(file, EOFError, zlib.error, zstd.ZstdError, lzma.LZMAError), open(file, "rb") as stored:
        content: Any = gzip.GzipFile(fileobj=stored) if suffix == ".gz" else stored
        if suffix in _DECOMPRESSORS:
            content = io.BufferedReader(MultiStreamReader(stored, _DECOMPRESSORS[suffix]), 2**16)
        with io.TextIOWrapper(content, encoding="utf-8-sig") as stream:
            yield stream


def _undecodable_line(file: Path) -> int:
    """Returns the first line that is not UTF-8. The decoder's error gives only an offset in its last block of bytes."""
    line = 1
    try:
        with _decoded(file) as stream:
            while text := stream.readline(2**16):
                line += text.count("\n")
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
    return line


@contextlib.contextmanager
def blaming(file: Path, *errors: type[Exception]) -> Iterator[None]:
    """Turns an OSError, or any of `errors`, into a ConfigError which says that `file` cannot be read."""
    errors += (OSError,)
    try:
        yield
    except ConfigError:
        raise
    except errors as error:
        cause = str(getattr(error, "strerror", None) or error).strip().rstrip(".")
        raise ConfigError(f"{file} cannot be read: {cause}. Replace it, or leave it out with a glob.") from None


def _json_lines(file: Path) -> Iterator[Record]:
    with open_text(file) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_CHARS + 1), ""), 1):
            if len(line.removesuffix("\n")) > MAX_RECORD_CHARS:
                raise _too_long(Record(file, number, {}))
            if text := line.strip():
                yield Record(file, number, _parse(text, file, number))


def _parse(line: str, file: Path, number: int) -> dict[str, Any]:
    try:
        fields = json.loads(line)
        if isinstance(fields, dict):
            return fields
        problem = "it is not an object"
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except (ValueError, RecursionError) as error:
        problem = str(error)
    if line.startswith("["):
        raise ConfigError(f"{file}, line {number} starts a JSON array. Put one record on each line: jq -c '.[]' FILE")
    raise ConfigError(
        f"{file}, line {number} is no JSON record: {problem}. "
        'Save it as UTF-8, with a record such as {"text": "..."} on each line.'
    )


def _parquet(file: Path, wanted: Collection[str]) -> Iterator[Record]:
    arrow = require("pyarrow", "parquet")
    parquet = require("pyarrow.parquet", "parquet")
    with (
        blaming(file, arrow.ArrowException, UnicodeError),
        parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True) as table,
    ):
        columns = [name for name in table.schema_arrow.names if name in wanted]
        batches = table.iter_batches(_PARQUET_ROWS, columns=columns, use_threads=False)
        absent = dict.fromkeys(table.schema_arrow.names)  # Unread columns are None, so that a message can list them.
        # If no column is wanted, pyarrow gives no rows, so empty ones stand in.
        rows = (row for batch in batches for row in batch.to_pylist() or [{}] * len(batch))
        for number, row in enumerate(rows, 1):
            record = Record(file, number, absent | _without_nulls(row))
            if any(isinstance(value, str) and len(value) > MAX_RECORD_CHARS for value in row.values()):
                raise _too_long(record)
            yield record


def _without_nulls(value: Any) -> Any:
    """Drops the null fields of objects, since Parquet gives every object in a column all the fields that any has."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _too_long(record: Record) -> ConfigError:
    return ConfigError(
        f"{record.where} is over the limit of {MAX_RECORD_CHARS:,} characters for one record. "
        "Split it into records, one on each line, or save its text as a .txt file, which may have any size."
    )
