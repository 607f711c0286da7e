"""Reads JSON records: one after another, or all in one array, which is never held in memory whole."""

import itertools
import json
import re
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from rebec.core.errors import ConfigError
from rebec.data.records.record import MAX_CHARS, MAX_VALUES, Record, too_long, too_many_values
from rebec.data.records.text_files import open_text

_BLOCK_CHARS = 2**18
_LONGEST_TOKEN = 16  # A keyword, an exponent or an escape that a block cuts off fails this near to the block's end.
_NOT_SPACE = re.compile(r"\S")
# This matches up to the next comma or opening bracket that is outside of a string.
_UP_TO_A_VALUE = re.compile(r'(?:"(?:[^"\\]++|\\.?)*+"?|[^",\[{]++)*+(?:[,\[{]|\Z)', re.DOTALL)
_DECODER = json.JSONDecoder()


def read(file: Path, wanted: Sequence[str]) -> Generator[Record, None, None]:
    """Yields the records of a JSON file with all of their fields, whichever are `wanted`."""
    with open_text(file) as stream:
        scanner = _Scanner(stream)
        if scanner.peek() == "[":
            yield from _items(file, scanner)
            return
        if scanner.is_at_indented_object():
            numbers = itertools.count(1)
            while scanner.peek():
                place = Record(file, next(numbers), {}, "record")
                yield place._replace(fields=scanner.take_object(place))
            return
    with open_text(file) as stream:
        yield from _lines(file, stream)


def parse(text: str, place: Record) -> Any:
    """Returns the value that `text` spells, unless it is over the limit. Invalid JSON raises a JSONDecodeError."""
    _check_size(text, place)
    return json.loads(text)


def _check_size(text: str, place: Record) -> None:
    if len(text) > MAX_CHARS:
        raise too_long(place)
    # Counting every comma and bracket is much faster than leaving out those in strings, and nearly always enough.
    if len(text) > MAX_VALUES and sum(map(text.count, ",[{")) > MAX_VALUES:
        beyond_limit = itertools.islice(_UP_TO_A_VALUE.finditer(text), MAX_VALUES, None)
        if next(beyond_limit, None):
            raise too_many_values(place)


def _lines(file: Path, stream: IO[str]) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_CHARS + 1), ""), 1):
        place = Record(file, number, {})
        if len(line.removesuffix("\n")) > MAX_CHARS:
            raise too_long(place)
        if not (text := line.strip()):
            continue
        _check_size(text, place)
        try:
            fields = json.loads(text)
        except json.JSONDecodeError as error:
            raise _no_record(place, f"{error.msg.removesuffix(' at')} at column {error.colno}") from None
        except (ValueError, RecursionError) as error:
            raise _no_record(place, str(error)) from None
        if not isinstance(fields, dict):
            raise _no_record(place, "it is not an object")
        yield Record(file, number, fields)


class _Scanner:
    """Takes characters and JSON objects from the start of a stream, and holds little more than the next of them."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._text = ""
        self._position = 0

    def peek(self) -> str:
        """Skips white space and returns the next character, or nothing at the end of the stream."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            self._text = self._stream.read(_BLOCK_CHARS)
            self._position = 0
            if not self._text:
                return ""
        self._position = found.start()
        return found[0]

    def is_at_indented_object(self) -> bool:
        """Returns whether a brace comes next, with nothing after it on its line."""
        return self.peek() == "{" and self._text.startswith("{\n", self._position)

    def take(self, character: str) -> bool:
        """Moves past `character` if it comes next, and returns whether it did."""
        is_next = self.peek() == character
        if is_next:
            self._position += 1
        return is_next

    def take_object(self, place: Record) -> dict[str, Any]:
        if self.peek() != "{":
            raise _no_record(place, "it is not an object" if self.peek() else "the file ends before its array does")
        while True:
            try:
                fields, self._position = _DECODER.raw_decode(self._text, self._position)
                return fields
            except json.JSONDecodeError as error:
                is_cut_off = error.msg.startswith("Unterminated") or error.pos + _LONGEST_TOKEN >= len(self._text)
                problem = error.msg.removesuffix(" at").removesuffix(" starting")
            except (ValueError, RecursionError) as error:
                raise _no_record(place, str(error)) from None
            if not (is_cut_off and self._read_more(place)):
                raise _no_record(place, problem)

    def _read_more(self, place: Record) -> bool:
        """Reads on in an unfinished object, and returns whether the stream had more."""
        unfinished = self._text[self._position :]
        _check_size(unfinished, place)
        # Each attempt parses the object from its start, so the steps grow, as far as the limits allow.
        size = min(max(len(unfinished), _BLOCK_CHARS), 2 * MAX_VALUES, MAX_CHARS + 1 - len(unfinished))
        more = self._stream.read(size)
        self._text = unfinished + more
        self._position = 0
        return bool(more)


def _items(file: Path, scanner: _Scanner) -> Iterator[Record]:
    scanner.take("[")
    place = Record(file, 0, {}, "record")
    while not scanner.take("]"):
        place = place._replace(line=place.line + 1)
        if place.line > 1 and scanner.peek() and not scanner.take(","):
            raise _no_record(place, "no comma comes before it")
        if scanner.peek() == "]":
            raise ConfigError(f"{file} has a comma after its last record, which JSON does not allow. Remove it.")
        yield place._replace(fields=scanner.take_object(place))
    if scanner.peek():
        raise ConfigError(f"{file} goes on after its JSON array ends. Put all of the records in one array.")


def _no_record(place: Record, problem: str) -> ConfigError:
    return ConfigError(
        f"{place.where} is no JSON record: {problem}. "
        'Save it as UTF-8, with a record such as {"text": "..."} on each line, or with one array of them.'
    )
