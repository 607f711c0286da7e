"""Reads Parquet and Arrow files with pyarrow, a few megabytes at a time."""

import contextlib
import json
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rebec.core.errors import ConfigError, require
from rebec.data.records import json_files
from rebec.data.records.record import MAX_CHARS, MAX_VALUES, Record, too_long, too_many_values
from rebec.data.records.text_files import blaming, format_of

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

# pyarrow unpacks a whole page or buffer at once, so a file is refused by the sizes that it declares.
_SAFE_BYTES = 2**28  # So much may always be unpacked at once.
_MAX_BYTES = 2**30
_MAX_TEXT_RATIO = 10  # Real text shrinks by less than this.
_MAX_RATIO = 100  # Padded ids and their masks shrink further, but have small pages.
_ROWS_IN_A_PAGE = 1024  # pyarrow looks at a page's size only after writing this many values.
_MAX_BATCH_ROWS = 64
_SLICE_BYTES = 2**22  # So much is turned into Python objects at once, unless one row is larger.
_FRAME_MAGIC = (0xFD2FB528, 0x184D2204)  # A Zstandard frame and an LZ4 frame start with these.
_SCAN_WORDS = 2**20


class _Size(NamedTuple):
    """What rows become in Python. Their bytes in the file do not bound this, since a null or a repeat takes none."""

    values: int
    num_bytes: int


def read_parquet(file: Path, wanted: Sequence[str]) -> Generator[Record, None, None]:
    """Yields the rows of a Parquet file. Columns that are not `wanted` are not read."""
    with _opened_parquet(file) as table:
        names = table.schema_arrow.names
        columns = [name for name in names if name in wanted]

        def batches() -> Iterator["pa.RecordBatch"]:
            for index in range(table.num_row_groups):
                rows = _batch_rows(file, table.metadata.row_group(index), columns)
                yield from table.iter_batches(rows, [index], columns, use_threads=False)

        yield from _records(file, names, batches())


def read_arrow(file: Path, wanted: Sequence[str]) -> Generator[Record, None, None]:
    """Yields the rows of an Arrow stream, as `datasets` saves it, or of an Arrow or Feather file."""
    with _opened_arrow(file) as (schema, batches):
        _check_buffers(file)
        columns = [name for name in schema.names if name in wanted]
        yield from _records(file, schema.names, (_validated(batch.select(columns)) for batch in batches))


def class_names(file: Path, field: str) -> list[str] | None:
    """Returns the names that `datasets` has stored for the class numbers in a column, or None if there are none."""
    if format_of(file) == ".parquet":
        with _opened_parquet(file) as table:
            metadata = table.schema_arrow.metadata
    elif format_of(file) in (".arrow", ".feather"):
        with _opened_arrow(file) as (schema, _):
            metadata = schema.metadata
    else:
        return None
    with contextlib.suppress(KeyError, TypeError, ValueError):
        feature = json.loads(metadata[b"huggingface"])["info"]["features"][field]
        return list(dict(feature).get("feature", feature)["names"])  # A list has an inner feature.
    return None


@contextlib.contextmanager
def _opened_parquet(file: Path) -> Iterator["pq.ParquetFile"]:
    arrow = require("pyarrow", "parquet")
    parquet = require("pyarrow.parquet", "parquet")
    with (
        blaming(file, arrow.ArrowException, UnicodeError),
        parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True) as table,
    ):
        yield table


@contextlib.contextmanager
def _opened_arrow(file: Path) -> Iterator[tuple["pa.Schema", Iterable["pa.RecordBatch"]]]:
    arrow = require("pyarrow", "parquet")
    with blaming(file, arrow.ArrowException, UnicodeError), arrow.memory_map(str(file)) as mapped:
        has_footer = mapped.read(6) == b"ARROW1"
        mapped.seek(0)
        if has_footer:
            reader = arrow.ipc.open_file(mapped)
            yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = arrow.ipc.open_stream(mapped)
            yield reader.schema, reader


def _validated(batch: "pa.RecordBatch") -> "pa.RecordBatch":
    batch.validate(full=True)  # Arrow files have no checksums, and a damaged offset would crash the process.
    return batch


def _batch_rows(file: Path, group: "pq.RowGroupMetaData", columns: Sequence[str]) -> int:
    """Returns how many rows of a Parquet row group may be unpacked at once, or refuses the file."""
    rows = max(1, group.num_rows)
    prefixes = tuple(f"{name}." for name in columns)
    chunks = [
        chunk
        for chunk in map(group.column, range(group.num_columns))
        if f"{chunk.path_in_schema}.".startswith(prefixes)
    ]
    packed = sum(chunk.total_compressed_size for chunk in chunks)
    # A list of equal numbers is stored as one, so the number of values counts too.
    unpacked = sum(max(chunk.total_uncompressed_size, chunk.num_values) for chunk in chunks)
    row_bytes = unpacked // rows
    for chunk in chunks:
        if chunk.has_dictionary_page and chunk.physical_type == "BYTE_ARRAY":
            # Texts are stored once in a dictionary, so each value may be as long as the whole of that.
            share = (chunk.data_page_offset - chunk.dictionary_page_offset) / max(1, chunk.total_compressed_size)
            row_bytes += int(max(0, share) * chunk.total_uncompressed_size * chunk.num_values / rows)
    page_bytes = unpacked // rows * min(rows, _ROWS_IN_A_PAGE)
    if unpacked > max(_SAFE_BYTES, _MAX_RATIO * packed) or page_bytes > _most_at_once(packed):
        raise _unpacks_too_far(file, unpacked)
    if row_bytes > 4 * _MAX_BYTES:
        raise _unpacks_too_far(file, row_bytes)
    return max(1, min(_MAX_BATCH_ROWS, _SAFE_BYTES // 4 // max(1, row_bytes)))


def _check_buffers(file: Path) -> None:
    """Refuses an Arrow file whose compressed buffers unpack too far. Each is an aligned frame, after its length."""
    size = file.stat().st_size
    for start in range(0, size // 8, _SCAN_WORDS):
        words = np.fromfile(file, "<u8", _SCAN_WORDS + 1, offset=8 * start)
        lengths = words[:-1][np.isin(words[1:] & 0xFFFFFFFF, _FRAME_MAGIC)]
        if not start and not lengths.size:  # The file is not compressed.
            return
        lengths = lengths[lengths < 2**40]  # A larger number is other data that looks like a frame.
        unpacked = int(lengths.max(initial=0))
        if unpacked > _most_at_once(size):
            raise _unpacks_too_far(file, unpacked)


def _most_at_once(packed: int) -> int:
    """Returns how large a page or a buffer may be, among data that takes `packed` bytes in the file."""
    return min(_MAX_BYTES, max(_SAFE_BYTES, _MAX_TEXT_RATIO * packed))


def _unpacks_too_far(file: Path, size: int) -> ConfigError:
    return ConfigError(
        f"{file} is over the limit for what is unpacked at once, with up to {size >> 20:,} MiB. Save it in smaller "
        "row groups or batches, or as JSONL."
    )


def _records(file: Path, names: Sequence[str], batches: Iterable["pa.RecordBatch"]) -> Iterator[Record]:
    absent = dict.fromkeys(names)  # Unread columns are None, so that a message can list them.
    place = Record(file, 1, {}, "row")
    for batch in batches:
        types = dict(zip(batch.schema.names, batch.schema.types, strict=True))
        if len(types) < batch.num_columns:
            raise ConfigError(f"{file} has two columns with the same name. Rename one.")
        for part, size in _slices(batch):
            if size.values > MAX_VALUES:
                raise too_many_values(place)
            if size.num_bytes > 4 * MAX_CHARS:
                raise too_long(place)
            # If no column is wanted, pyarrow gives no rows, so empty ones stand in.
            for row in part.to_pylist() or [{}] * part.num_rows:
                fields = {name: _as_json(value, types[name], place) for name, value in row.items()}
                yield Record(file, place.line, absent | fields, "row")
                place = Record(file, place.line + 1, {}, "row")


def _slices(batch: "pa.RecordBatch") -> Iterator[tuple["pa.RecordBatch", _Size]]:
    """Yields the batch in parts with their sizes. Each part is small or has a single row."""
    rows = batch.num_rows
    arrays = [nested for column in batch.columns for nested in _with_nested(column)]
    size = _Size(sum(map(len, arrays)), sum(map(_num_bytes, arrays)))
    if rows <= 1 or size.num_bytes + 16 * (rows + size.values) <= _SLICE_BYTES:
        yield batch, size
    else:
        yield from _slices(batch.slice(0, rows // 2))
        yield from _slices(batch.slice(rows // 2))


def _with_nested(array: "pa.Array") -> Iterator["pa.Array"]:
    """Yields an array and all of the arrays within it."""
    import pyarrow as pa

    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    yield array
    if isinstance(array, pa.StructArray):
        for field in array.flatten():
            yield from _with_nested(field)
    elif isinstance(array, pa.MapArray):
        yield from _with_nested(array.values[array.offsets[0].as_py() : array.offsets[-1].as_py()])
    elif isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        yield from _with_nested(array.flatten())


def _num_bytes(array: "pa.Array") -> int:
    """Returns the size of an array without those within it.

    A text that is stored once and used often counts each time.
    """
    import pyarrow as pa
    from pyarrow import compute

    if isinstance(array, pa.DictionaryArray) and array.type.value_type in (pa.string(), pa.large_string()):
        return compute.binary_length(array.dictionary).take(array.indices).sum().as_py() or 0
    if isinstance(array, pa.StringViewArray) and len(array):  # Each view is four numbers, and the first is its length.
        views = np.frombuffer(array.buffers()[1], "<u4", 4 * len(array), 16 * array.offset)
        return int(views[::4].sum())
    return 0 if array.type.num_fields else array.nbytes


def _as_json(value: Any, kind: "pa.DataType", place: Record) -> Any:
    """Returns a value of the type `kind` as the same record in a JSON file would have it."""
    if isinstance(value, str) and len(value) > MAX_CHARS:
        raise too_long(place)
    if isinstance(value, dict):  # Every object of a column has all the fields that any has, so nulls are dropped.
        return {name: _as_json(item, kind.field(name).type, place) for name, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # A map comes as a list of pairs.
        return {name: _as_json(item, kind.item_type, place) for name, item in value}
    if isinstance(value, list) and not all(isinstance(item, int) for item in value):
        return [_as_json(item, kind.value_type, place) for item in value]
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        try:
            return json_files.parse(value, place)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ConfigError(f"{place.where} has a JSON value that cannot be read: {error}. Mend it.") from None
    return value
