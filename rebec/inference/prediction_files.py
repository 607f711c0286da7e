"""Reads a file of texts to classify, and writes its records again with their predictions."""

import base64
import csv
import io
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rebec.core import publishing, storage
from rebec.core.errors import ConfigError, require
from rebec.data import labelled_texts, records
from rebec.data.records import Record
from rebec.inference import prompt_files
from rebec.inference.classifying import Prediction, Reading

MAX_RECORDS = 2**22

_FIELDS = ("predicted_label", "probabilities")
_SIGNATURE = re.compile(_FIELDS[0].encode())
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def checked(name: str, to: str | None) -> tuple[Path, Path | None]:
    """Returns the files that --input and --to name, and refuses those that cannot serve. It reads no record."""
    file = Path(name).expanduser()
    if not file.is_file():
        raise ConfigError(
            f"--input={name} is no file. Name a file of records, or a .txt file with a text on each line."
        )
    if to is None:
        return file, None
    target = storage.as_path(to)
    if not storage.is_remote(target) and target.exists() and target.samefile(file):
        raise ConfigError(f"--to={to} is the input, which is never overwritten. Choose another file.")
    suffix = target.suffix.lower()
    if suffix not in _SUFFIXES or (suffix == ".parquet" and file.suffix.lower() != suffix):
        raise ConfigError(f"--to={to} must end in {', '.join(_SUFFIXES[:-1])} or, if the input does, in .parquet.")
    publishing.check_named_file(target, _SIGNATURE, "--to")
    return file, target


def read(file: Path, reading: Reading, with_all_fields: bool) -> list[Record]:
    """Returns the records of a file, or one for each line of a .txt file that is not blank."""
    if records.format_of(file) == ".txt":
        found = prompt_files.lines(file, reading.text_field)
    else:
        wanted = [reading.text_field, *filter(None, [reading.pair_field]), *labelled_texts.KNOWN_FIELDS]
        if with_all_fields:  # A reader may skip the columns that are not wanted, or let one hide its namesake.
            wanted += [name for record in itertools.islice(records.read(file, wanted), 1) for name in record.fields]
        found = records.read(file, wanted)
    all_records = list(itertools.islice(found, MAX_RECORDS + 1))
    if not all_records:
        raise ConfigError(f"{file} holds no text to classify.")
    if len(all_records) > MAX_RECORDS:
        raise ConfigError(f"{file} is over the limit of {MAX_RECORDS:,} records. Split it.")
    return all_records


def write(target: Path, all_records: Sequence[Record], predictions: Sequence[Prediction]) -> None:
    """Writes each record with `predicted_label` and `probabilities`. If those names are taken, they get a number."""
    taken = dict.fromkeys(name for record in all_records for name in record.fields)
    endings = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    ending = next(ending for ending in endings if taken.keys().isdisjoint(name + ending for name in _FIELDS))
    columns = zip(_FIELDS, zip(*predictions, strict=True), strict=True)
    added = {name + ending: values for name, values in columns if values[0] is not None}
    rows = [
        record.fields | {name: values[index] for name, values in added.items()}
        for index, record in enumerate(all_records)
    ]
    match target.suffix.lower():
        case ".parquet":
            content = _with_columns(all_records[0].file, added)
        case ".csv" | ".tsv" as suffix:
            content = _encoded(_as_table(rows, [*taken, *added], "," if suffix == ".csv" else "\t"))
        case ".json":
            content = _encoded(_as_json(rows) + "\n")
        case _:
            content = _encoded("".join(_as_json(row) + "\n" for row in rows))
    publishing.write_named_file(target, content, _SIGNATURE, "--to")


def _with_columns(file: Path, columns: dict[str, Any]) -> bytes:
    """Returns a Parquet file with more columns. Its own keep their types."""
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    table = parquet.ParquetFile(file).read()
    for name, values in columns.items():
        table = table.append_column(name, arrow.array(values))
    parquet.write_table(table, content := io.BytesIO())
    return content.getvalue()


def _as_table(rows: Sequence[dict[str, Any]], names: Sequence[str], delimiter: str) -> str:
    def cell(value: object) -> object:
        return _as_json(value) if isinstance(value, list | dict) else _as_text(value) if type(value) is bytes else value

    writer = csv.DictWriter(table := io.StringIO(), names, delimiter=delimiter)
    writer.writeheader()
    writer.writerows({name: cell(value) for name, value in row.items()} for row in rows)
    return table.getvalue()


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=_as_text)


def _as_text(value: object) -> str:
    """Returns the text for a value that JSON lacks, such as a date or bytes."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # Half of a character, which JSON can spell, is spelt so again.
