"""The labels of records: which spellings mean one class, and which classes or numbers a model must predict."""

import ast
import collections
import contextlib
import json
import logging
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rebec.core.errors import ConfigError
from rebec.data import records
from rebec.data.records import Record
from rebec.layers.class_metrics import MULTI_LABEL, REGRESSION, SINGLE_LABEL, ProblemType

MAX_CLASSES = 100_000
NO_LABEL = "-1"  # This is what `datasets` writes for an example whose class is unknown.

Label = str | list[str]  # One spelling, or a list of them.

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_WHOLE = re.compile(r"(-?\d+)(\.0*)?")
_SEPARATORS = re.compile("[,;|]")

_log = logging.getLogger(__name__)


class Survey(NamedTuple):
    """What the labels of some data ask of a model."""

    problem_type: ProblemType
    names: list[str]  # The name of each of the model's outputs.
    is_declared: bool = False  # Whether the files themselves list the classes.


def field_in(record: Record, field: str) -> str:
    """Returns the field that holds a record's label. The default, `label`, also stands for `labels`."""
    return "labels" if field == "label" and field not in record.fields and "labels" in record.fields else field


def label_of(record: Record, field: str, problem_type: ProblemType | None = None) -> Label:
    """Returns a record's label as text. For several labels, a text such as "a, b" is a list too."""
    field = field_in(record, field)
    value = record.field(field, " LABEL_FIELD names the label's field.")
    if isinstance(value, str) and record.has_cells and problem_type != SINGLE_LABEL:
        value = _list_in_cell(value.strip())
    if isinstance(value, str) and problem_type == MULTI_LABEL:
        value = [part for part in _SEPARATORS.split(value) if part.strip()]
    if isinstance(value, list):
        return [_spelling(item, record, field) for item in value]
    return _spelling(value, record, field)


def key(name: str) -> str:
    """Returns what all spellings of one class have in common, such as those of 1 and "1.0", or true and "true"."""
    name = unicodedata.normalize("NFKC", name).strip().replace("\N{MINUS SIGN}", "-")
    if whole := _WHOLE.fullmatch(name):
        return whole[1]
    return name.capitalize() if name.lower() in ("true", "false") else name


def loosely(name: str) -> str:
    """Returns what labels have in common that may or may not be one class, such as "Good" and "good."."""
    return key(key(name).removesuffix(".")).casefold()


def is_number(name: str) -> bool:
    return bool(_NUMBER.fullmatch(key(name)))


def are_flags(labels: Sequence[Label]) -> bool:
    """Returns whether the labels are lists with a 0 or a 1 for each class, and not lists of classes."""
    if not all(isinstance(label, list) for label in labels) or len({len(label) for label in labels}) != 1:
        return False
    items = {item for label in labels for item in label}
    return len(labels[0]) > 1 and set(map(key, items)) <= {"0", "1", "False", "True"}


def labelled(
    file: Path, field: str, problem_type: ProblemType | None, others: Sequence[str] = ()
) -> Iterator[tuple[Record, Label]]:
    """Yields each record of a file with its label. The fields in `others` are read too."""
    for record in records.read(file, (field, "labels", *others)):
        yield record, label_of(record, field, problem_type)


def declared_names(file: Path, field: str) -> list[str]:
    """Returns the names that a file gives to the class numbers in its labels, if it gives any."""
    return records.class_names(file, field) or (field == "label" and records.class_names(file, "labels")) or []


def survey(paths: Iterable[Path], field: str, problem_type: ProblemType | None) -> Survey:
    """Reads all labels, and returns the model's outputs. With no `problem_type`, the labels decide that too."""
    declared: dict[str, None] = {}
    places: dict[str, Record] = {}  # The first record of each spelling.
    lists: set[tuple[str, ...]] = set()
    for file in paths:
        names = [] if problem_type == REGRESSION else declared_names(file, field)
        declared |= dict.fromkeys(names)
        for record, label in labelled(file, field, problem_type):
            if isinstance(label, list):
                lists.add(tuple(label))
            for name in [] if names else label if isinstance(label, list) else [label]:
                places.setdefault(name, record._replace(fields={}))
            if names or len(places) > MAX_CLASSES:
                break

    numbers = [name for name in places if is_number(name)]
    has_fractions = 2 * len(numbers) > len(places) and any(not _WHOLE.fullmatch(key(name)) for name in numbers)
    if problem_type == REGRESSION or (problem_type is None and has_fractions):
        count = max(map(len, lists), default=1)
        if problem_type is None:
            _log.info("Labels have fractions, so the model predicts a number. PROBLEM_TYPE can make them classes.")
        return Survey(REGRESSION, [field] if count == 1 else [f"{field}_{index}" for index in range(count)])
    if len(places) > MAX_CLASSES:
        raise ConfigError(
            f"{list(places.values())[-1].where} is past the limit of {MAX_CLASSES:,} classes. Check LABEL_FIELD or, "
            f"to predict a number, set PROBLEM_TYPE={REGRESSION}."
        )
    if problem_type is None and not lists:
        _refuse_hidden_forms(places)
    problem_type = problem_type or (MULTI_LABEL if lists else SINGLE_LABEL)
    if not declared and are_flags([list(label) for label in lists]):
        return Survey(problem_type, [str(index) for index in range(len(lists.pop()))])
    if declared:  # The numbers in the other files count the same classes.
        known = {*map(key, declared), *map(str, range(-1, len(declared)))}
        places = {name: place for name, place in places.items() if key(name) not in known}
    found = _classes(places)
    if problem_type == SINGLE_LABEL:
        found = _without_no_label(found, places)
    return Survey(problem_type, [*declared, *found], is_declared=bool(declared))


def _classes(places: dict[str, Record]) -> list[str]:
    """Returns one name for each class among these spellings: numbers by value, and then words."""
    spellings = collections.defaultdict(list)
    first_like: dict[str, str] = {}
    for name, place in places.items():
        spellings[key(name)].append(unicodedata.normalize("NFC", name))
        other = first_like.setdefault(loosely(name), name)
        if key(other) != key(name):
            raise ConfigError(
                f"{places[other].where} has the label {other!r:.60}, and {place.where} has {name!r:.60}, which may or "
                "may not be the same class. Spell them alike, or list every class in LABELS."
            )
    names = [own[0] if len(set(own)) == 1 and not is_number(shared) else shared for shared, own in spellings.items()]
    return sorted(names, key=lambda name: (0, float(name), name) if is_number(name) else (1, 0, name))


def _without_no_label(names: list[str], places: dict[str, Record]) -> list[str]:
    """Returns the names without -1, unless that is a class, as it is among -1 and 1, or on a scale from -2 to 2."""
    if names == [NO_LABEL, "0", "1"]:
        place = next(place for name, place in places.items() if key(name) == NO_LABEL)
        raise ConfigError(
            f"{place.where} has the label -1, which may be a class or may mean no label. Set LABELS=[-1,0,1] to learn "
            "it, or LABELS=[0,1] to leave such records out."
        )
    others = [name for name in names if name != NO_LABEL]
    is_scale = any(is_number(name) and float(name) < 0 for name in others)
    return names if is_scale or len(others) < 2 else others


def _refuse_hidden_forms(places: dict[str, Record]) -> None:
    """Refuses labels that would each become a class, though they seem to be decimal numbers or lists of classes."""
    are_numbers = all(re.fullmatch(r"[-+]?[\d\s.,']+", key(name)) for name in places)
    for name, place in places.items():
        parts = [part.strip() for part in _SEPARATORS.split(name)]
        if len(parts) > 1 and (are_numbers or all(part in places for part in parts)):
            decimals = "Write a number with a decimal point. " if are_numbers else ""
            raise ConfigError(
                f"{place.where} has the label {name!r:.60}, which may be one class or several. {decimals}Set "
                f"PROBLEM_TYPE to {MULTI_LABEL} for several, or to {SINGLE_LABEL} for one."
            )


def _list_in_cell(cell: str) -> object:
    """Returns the list that a cell spells as JSON, Python or NumPy would, or else the cell itself."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return cell
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        has_commas = re.search(r"""['"\d.],""", cell)
        return ast.literal_eval(cell if has_commas else re.sub(r"(?<=')\s+(?=')|(?<=[\d.])\s+(?=[-\d])", ",", cell))
    return cell


def _spelling(value: object, record: Record, field: str) -> str:
    if isinstance(value, float) and math.isfinite(value):
        return str(int(value) if value.is_integer() else value)
    name = str(value).strip() if isinstance(value, int | str) else ""
    if not name:
        raise ConfigError(
            f"{record.where}: {field!r} must be a name, a number or a list of those, not "
            f"{json.dumps(value, default=repr):.60}. Give the record a label, or leave it out."
        )
    return records.checked_text(name, record, repr(field))
