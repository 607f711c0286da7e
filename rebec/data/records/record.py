"""The one type of record that every format gives, and the limits on its size."""

import json
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rebec.core.errors import ConfigError, did_you_mean

MAX_CHARS = 2**26
MAX_VALUES = 2**22  # In Python, a value that a file spells in 3 bytes takes up to 72.


class Record(NamedTuple):
    """One object of a JSON file, or one row of a table."""

    file: Path
    line: int  # The number of the line, the row or the record, counted from 1.
    fields: dict[str, Any]
    unit: Literal["line", "row", "record"] = "line"  # What `line` counts.
    has_cells: bool = False  # Whether it is a row of CSV or TSV, where every value is text and none is null.

    @property
    def where(self) -> str:
        return f"{self.file}, {self.unit} {self.line}"

    def field(self, name: str, way_out: str = "") -> object:
        """Returns a field's value. If the field is missing, the error ends with `way_out`."""
        if name not in self.fields:
            raise self.lacks(name, way_out)
        return self.fields[name]

    def lacks(self, name: str, way_out: str = "") -> ConfigError:
        """Returns the error for a missing field."""
        advice = did_you_mean(name, self.fields) or f" Its fields are: {', '.join(self.fields)[:200] or 'none'}."
        return ConfigError(f"{self.where} has no field {name!r}.{advice}{way_out}")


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


def too_long(place: Record) -> ConfigError:
    return ConfigError(
        f"{place.where} is over the limit of {MAX_CHARS:,} characters for one record. "
        "Split it into records, or save its text as a .txt file, which may have any size."
    )


def too_many_values(place: Record) -> ConfigError:
    return ConfigError(
        f"{place.where} is over the limit of {MAX_VALUES:,} values for one record. "
        "Split it into records, or remove the fields that training does not need."
    )
