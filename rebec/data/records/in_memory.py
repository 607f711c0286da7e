"""Saves records that are given in memory as a private file, so that a run reads and names them as it does any file.

The file is named after its content, so the same records always resume the same run.
"""

import datetime
import decimal
import hashlib
import json
import operator
import os
import sys
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import IO, Any

from rebec.core import storage
from rebec.core.errors import ConfigError, require

PREFIX = "in-memory-"

_BATCH_ROWS = 1000
# The rows of a `datasets.Dataset` never change, so it is saved only once for each choice of columns.
_saved_datasets: weakref.WeakKeyDictionary[object, tuple[list[str], Path]] = weakref.WeakKeyDictionary()


def as_paths(data: Any, knob: str) -> Any:
    """Returns the value of a data knob with a path in place of each collection of records, or else `data` itself."""
    if _is_a(data, "datasets", "Dataset"):
        return str(_dataset_file(data, knob))
    if _is_a(data, "pandas", "DataFrame"):
        return str(_json_file(rows(data), knob))
    if _is_a(data, "datasets", "IterableDataset") or isinstance(data, Iterator):
        raise ConfigError(
            f"{knob} is a stream, which a run cannot resume from. Pass a list of it, or save it as JSONL."
        )
    if isinstance(data, list | tuple):
        if data and isinstance(data[0], list | tuple) and data[0] and isinstance(data[0][0], Mapping):
            raise ConfigError(f'{knob} holds lists, and a record is a dict. Write a chat as {{"messages": [...]}}.')
        if any(isinstance(item, Mapping) for item in data):
            return str(_json_file(data, knob))
        items = [as_paths(item, knob) for item in data]
        if any(map(operator.is_not, items, data)):
            return tuple(items) if isinstance(data, tuple) else items
    if isinstance(data, Mapping):
        # Only EVAL_DATA has named sets, so these values are a dataset's splits or a table's columns.
        if knob == "TRAIN_DATA" and any(
            isinstance(item, Iterable) and not isinstance(item, str) for item in data.values()
        ):
            raise ConfigError(
                f"TRAIN_DATA is a dict of {', '.join(map(str, data)):.200}. Pass one split of a dataset, such as "
                "data['train'], or a list with a dict for each record."
            )
        converted = {as_paths(key, knob): as_paths(item, knob) for key, item in data.items()}
        if any(map(operator.is_not, [*converted, *converted.values()], [*data, *data.values()])):
            return converted
    return data


def rows(data: Any) -> Any:
    """Returns the records of a DataFrame, over which a loop would give the columns' names, or else `data` itself."""
    return data.to_dict("records") if _is_a(data, "pandas", "DataFrame") else data


def _is_a(value: object, module: str, name: str) -> bool:
    """Returns whether `value` is of a library's class, without importing the library."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _json_file(records: Iterable[object], knob: str) -> Path:
    encoder = json.JSONEncoder(default=plain)
    lines = []
    for number, record in enumerate(records, 1):
        if not isinstance(record, Mapping):
            raise ConfigError(f"Record {number} of {knob} is a {type(record).__name__}. Make each record a dict.")
        try:
            lines.append(f"{encoder.encode(record)}\n".encode())
        except (TypeError, ValueError, RecursionError) as error:
            raise ConfigError(
                f"Record {number} of {knob} is not JSON: {error}. Remove or convert that field."
            ) from None
    digest = hashlib.sha256()
    for line in lines:
        digest.update(line)
    file = _path(digest.hexdigest(), ".jsonl")
    if file.is_file() and file.stat().st_size == sum(map(len, lines)):
        return file
    return _saved(lambda stream: stream.writelines(lines), ".jsonl")


def plain(value: Any) -> object:
    """Returns what stands in JSON for a value that JSON has no type for."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal | uuid.UUID | PurePath):
        return str(value)
    if hasattr(value, "tolist"):  # The arrays and scalars of NumPy, JAX and PyTorch have this method.
        return value.tolist()
    if _is_a(value, "pandas.api.typing", "NAType"):
        return None
    raise TypeError(f"it holds a {type(value).__name__}")


def _dataset_file(dataset: Any, knob: str) -> Path:
    """Saves a dataset as an Arrow stream, which keeps the types of its columns and the names of its classes."""
    if dataset.format["type"] == "custom":  # The rows are what its transform makes of them.
        return _json_file(dataset, knob)
    columns = dataset.column_names if dataset.format["output_all_columns"] else dataset.format["columns"]
    saved_columns, file = _saved_datasets.get(dataset, (None, None))
    if file and saved_columns == columns and file.is_file():
        return file
    ipc = require("pyarrow.ipc", "parquet")
    tables = dataset.with_format("arrow").select_columns(columns)

    def write(stream: IO[bytes]) -> None:
        with ipc.new_stream(stream, tables.features.arrow_schema) as writer:
            for table in tables.iter(_BATCH_ROWS):
                writer.write_table(table.combine_chunks())

    file = _saved(write, ".arrow")
    _saved_datasets[dataset] = (columns, file)
    return file


def _path(digest: str, suffix: str) -> Path:
    return storage.cache_folder() / "records" / f"{PREFIX}{digest[:24]}{suffix}"


def _saved(write: Callable[[IO[bytes]], None], suffix: str) -> Path:
    """Returns a file with what `write` writes. It appears whole or not at all, and only its owner may read it."""
    folder = _path("", suffix).parent
    try:
        folder.mkdir(0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as drafts:
            draft = Path(drafts, "draft")
            draft.touch(0o600)
            with draft.open("wb") as stream:
                write(stream)
            digest = _digest_of(draft)
            file = _path(digest, suffix)
            if not file.is_file() or _digest_of(file) != digest:  # Replacing a sound file would outdate its tokens.
                os.replace(draft, file)
    except OSError as error:
        raise ConfigError(
            f"The records cannot be saved in {folder}: {error.strerror}. Name another folder in XDG_CACHE_HOME, or "
            "save them as JSONL and name that file."
        ) from None
    return file


def _digest_of(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
