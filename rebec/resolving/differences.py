"""Lists what differs between two tables of settings, with each change once.

A table maps config paths to values, and is what a run stores. So a run is compared as it was trained, whatever has
become of its code or of the defaults.
"""

import json
from collections.abc import Mapping
from typing import Any

from fiddle import diffing

from rebec.core import tags
from rebec.core.classes import descendants
from rebec.core.config import Settings
from rebec.core.config_trees import config_fields
from rebec.experiments import inputs
from rebec.layers import BaseLayer, Config
from rebec.runs import settings
from rebec.runs.settings import Change

Table = Mapping[str, Any]

_KNOB_OF_A_FILE = {"paths": "TRAIN_DATA", "tokenizer": "TOKENIZER"}


def between(old: Table, new: Table) -> list[Change]:
    """Returns the changes from `old` to `new`, in the order of `new`.

    A setting that only `old` has is not listed. It went away with its config, whose change is listed instead.
    """
    # Values are compared as text, so that a list changes as a whole.
    texts = [{path: as_text(value) for path, value in table.items()} for table in (old, new)]
    differing = [operation.target[0].key for operation in diffing.build_diff(*texts).changes]
    touched = {path for path in differing if not _is_filled_in(new if path in new else old, path)}
    inside_touched = tuple(path + separator for path in touched for separator in ".[")
    # A config may move into another, as a stack does into a pipeline. These are its old values, by class and field.
    moved: dict[tuple[object, str], list[object]] = {}
    for path in old:
        if path not in new and path.startswith(inside_touched):
            moved.setdefault(_field(old, path), []).append(old[path])

    def change_at(path: str) -> Change | None:
        if path in old:
            is_same = old[path] == new[path] or _is_same_file(old, new, path)
            is_implied = path.startswith(inside_touched) and _is_default(old, path) and _is_default(new, path)
            return None if is_same or is_implied else Change(path, old[path], new[path])
        if earlier := moved.get(_field(new, path)):
            return None if new[path] in earlier else Change(path, earlier[0], new[path])
        is_unknown = path.endswith(".fingerprint")  # Only a run has read its data.
        if new[path] is None or is_unknown or _is_default(new, path):
            return None
        return Change(path, None, new[path])

    changes = [change_at(path) for path in new if path in touched]
    return [change for change in changes if change]


def as_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def _field(table: Table, path: str) -> tuple[object, str]:
    """Returns the name of the class that has this setting, and the name of the field."""
    owner, _, field = path.rpartition(".")
    return table.get(owner), field


def _is_filled_in(table: Table, path: str) -> bool:
    """Returns whether Rebec fills in this setting by copying another, so that its change need not be listed.

    The model's own fields do not count, since its layers' mesh fields are copied from them.
    """
    owner = path.rpartition(".")[0]
    return owner != "model" and settings.is_named_like_tagged(table, path, tags.FilledIn)


def _is_same_file(old: Table, new: Table, path: str) -> bool:
    """Returns whether the data has only moved, or is named by a relative and an absolute path."""
    field = path.rpartition(".")[2]
    names_a_file = field in _KNOB_OF_A_FILE and tags.Bookkeeping in settings.tags_in(new, path)
    if not (names_a_file and old[path] and new[path]):
        return False
    fingerprint = path.removesuffix(field) + "fingerprint"
    if fingerprint in old and old[fingerprint] == new.get(fingerprint):
        return True
    return inputs.absolute(_KNOB_OF_A_FILE[field], old[path]) == inputs.absolute(_KNOB_OF_A_FILE[field], new[path])


def _is_default(table: Table, path: str) -> bool:
    class_name, field = _field(table, path)
    known = (*descendants(BaseLayer), *descendants(Settings))
    cls = next((cls for cls in reversed(known) if cls.__name__ == class_name), None)
    defaults = config_fields(Config(cls)) if cls else {}
    return field in defaults and settings.flatten(defaults[field], path)[path] == table[path]
