"""Reads CSV and TSV files, as programs write them and as spreadsheets save them."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from rebec.core.errors import ConfigError, did_you_mean
from rebec.data.records.record import MAX_CHARS, MAX_VALUES, Record, too_long, too_many_values
from rebec.data.records.text_files import SAVE_AS_UTF8, format_of, open_text

_HEAD_CHARS = 2**17  # The header lies within so many characters and lines of the start.
_HEAD_LINES = 100
_LINES_AFTER_TITLE = 10
_SEPARATOR_LINE = re.compile(r'"?sep=(.)', re.IGNORECASE)  # Excel takes a table's delimiter from such a first line.
# Tab-separated text in which every quote follows CSV's rules.
_QUOTED_TSV = re.compile(r'(?:(?:"(?:[^"]|"")*+"|[^"\t\n]*+)[\t\n])*+')
_QUOTING = 'Put quotes around a cell that holds {!r}, a line break or a quote, and write each quote in it as "".'


class _Header(NamedTuple):
    """A line that may be the header."""

    lines_above: int
    delimiter: str
    cells: list[str]
    known: frozenset[str]  # The wanted fields among its cells.
    has_quoting: bool = True  # Whether a quote at the start of a cell encloses the cell, rather than being text.

    @property
    def width(self) -> int:
        """The number of cells that are not blank."""
        return sum(bool(cell.strip()) for cell in self.cells)


def read(file: Path, wanted: Sequence[str]) -> Generator[Record, None, None]:
    """Yields each row under the header that is not empty. Every value is text.

    The header is the first line that names one of the `wanted` fields, in any case. It also shows the delimiter.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARS))
    wanted_by_key = {_key(name): name for name in reversed(wanted)}
    header = _find_header(file, wanted)
    if header is None:
        return
    with open_text(file) as stream:
        rows = _rows(file, stream, header)
        place, header_cells = next(rows)
        names = _column_names(place, header_cells, wanted_by_key)
        for place, cells in rows:
            is_header_again = len(names) > 1 and cells == header_cells  # Files that were joined repeat their header.
            if is_header_again or not any(map(str.strip, cells)):
                continue
            if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
                raise ConfigError(
                    f"{place.where} ends at column {len(cells)}, and the header at {len(names)}. Give each row a cell "
                    f"for each column, and remove any notes. {_QUOTING.format(header.delimiter)}"
                )
            yield Record(file, place.line, dict(zip(names, cells, strict=False)), has_cells=True)


def _key(name: str) -> str:
    """Returns what the spellings of a column's name have in common, such as those of "Review Text" and review_text."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def _find_header(file: Path, wanted: Sequence[str]) -> _Header | None:
    """Returns the header of a table, or None if the file is blank."""
    with open_text(file) as stream:
        head = stream.read(_HEAD_CHARS)
        if not head.strip() and not stream.read(1):
            return None
    if "\0" in head:
        raise ConfigError(f"{file} holds a NUL byte, so it is not text. {SAVE_AS_UTF8}")
    delimiters = "\t,;|" if format_of(file) == ".tsv" else ",;\t|"
    if named := _SEPARATOR_LINE.match(head):
        delimiters = named[1]
    keys = frozenset(map(_key, wanted))

    def as_header(lines_above: int, line: str, delimiter: str) -> _Header:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        return _Header(lines_above, delimiter, cells, keys.intersection(map(_key, cells)))

    lines = []
    for index, line in enumerate(head.split("\n")[:_HEAD_LINES]):
        readings = [as_header(index, line, delimiter) for delimiter in delimiters]
        lines.append(max(readings, key=lambda reading: (len(reading.known), len(reading.cells))))
    first = next((line for line in lines if line.known), None)
    if first is None:
        cells = max(lines[:_LINES_AFTER_TITLE], key=lambda line: len(line.cells)).cells
        name = wanted[0]
        advice = did_you_mean(name, cells) or f" It starts with a row such as {cells!r:.200}."
        raise ConfigError(
            f"{file} has no header with the column {name!r}.{advice} Add a header row, or name the column in "
            "TEXT_FIELD or LABEL_FIELD."
        )
    following = lines[first.lines_above + 1 :][:_LINES_AFTER_TITLE]
    header = _under_title(first, following, _key(wanted[0])) or first
    if header.delimiter != "\t":
        return header
    whole_lines = head.split("\n")[header.lines_above : -1 if len(head) == _HEAD_CHARS else None]
    return header._replace(has_quoting=_has_quoting(file, whole_lines))


def _under_title(first: _Header, following: Sequence[_Header], main_field: str) -> _Header | None:
    """Returns the real header if `first` is a title that happens to be the name of a field, and otherwise None.

    Under `main_field` alone, the lines may well be texts, so only the next one is considered.
    """
    below = next((line for line in following if (line.width if main_field in first.known else line.known)), None)
    if first.width == 1 and below and below.known and (below.width > 1 or below is not following[0]):
        return below
    return next((line for line in following if line.known > first.known), None)


def _has_quoting(file: Path, lines: Sequence[str]) -> bool:
    """Returns whether tab-separated lines quote cells, as spreadsheets do. Many programs leave quotes as they are."""
    lines = [line for line in lines if line.strip()]
    tab_counts = {line.count("\t") for line in lines}
    if len(tab_counts) != 1 or tab_counts == {0}:  # Without quoting, each line would be a whole row.
        return True
    if not _QUOTED_TSV.fullmatch("\n".join(lines) + "\n"):
        return False
    if unclosed := next((line for line in lines if line.count('"') % 2), None):
        raise ConfigError(
            f"{file} has a quote that closes on a later line, in {unclosed!r:.100}, though each line has all the cells "
            "of a row. So those lines may be one row or several. Save the table as CSV or JSON Lines."
        )
    return True


def _rows(file: Path, stream: IO[str], header: _Header) -> Iterator[tuple[Record, list[str]]]:
    """Yields the header and each later row as the place where it starts, and its cells."""
    lines = iter(lambda: stream.readline(MAX_CHARS + 1), "")
    header_line = next(itertools.islice(lines, header.lines_above, None))
    place = Record(file, header.lines_above + 1, {})
    characters = delimiters = 0  # These count within the current row, which may have many lines.

    def within_limits(line: str) -> str:
        nonlocal characters, delimiters
        characters += len(line)
        delimiters += line.count(header.delimiter)
        if characters > MAX_CHARS:
            raise too_long(place)
        if delimiters > MAX_VALUES:
            raise too_many_values(place)
        return line

    # Who types a space after each comma of the header does so in the rows too. Elsewhere, a space is part of the text.
    is_spaced = header_line.count(header.delimiter) == header_line.count(f"{header.delimiter} ") > 0
    all_lines = map(within_limits, itertools.chain([header_line], lines))
    quote = '"' if header.has_quoting else None
    reader = csv.reader(all_lines, delimiter=header.delimiter, quotechar=quote, skipinitialspace=is_spaced, strict=True)
    try:
        for cells in reader:
            yield place, cells
            place = Record(file, header.lines_above + reader.line_num + 1, {})
            characters = delimiters = 0
    except csv.Error:
        raise ConfigError(
            f"{place.where} has a quote that does not close at the end of its cell. {_QUOTING.format(header.delimiter)}"
        ) from None


def _column_names(place: Record, cells: Sequence[str], wanted_by_key: Mapping[str, str]) -> list[str]:
    """Returns the name of each column up to the last that has one. A wanted column is spelt as it is wanted."""
    names = [wanted_by_key.get(_key(cell), cell.strip()) for cell in cells]
    for name in wanted_by_key.values():
        if names.count(name) > 1:
            raise ConfigError(f"{place.where} has {names.count(name)} columns called {name!r}. Rename all but one.")
    while names and not names[-1]:
        names.pop()
    return names
