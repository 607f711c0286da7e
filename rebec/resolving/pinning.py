"""Records the defaults that a run starts with, and puts them in place of today's when the run is opened again.

The record has a table for each of Rebec's classes, with the knobs or fields that the class itself gives a value. So a
pinned value keeps its old place in the order of inheritance, and whatever won over it then still does.
"""

import inspect
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import fiddle as fdl

from rebec.core.config import declarations
from rebec.core.config_trees import config_fields, configs_in
from rebec.experiments import knobs, values

# Defaults by class and then by name, as the text of a flag. None stands for a value without one, such as a property.
Defaults = Mapping[str, Mapping[str, str | None]]


def record(experiment: object, configs: Iterable[fdl.Buildable[Any]], pinned: Defaults) -> Defaults:
    """Returns the defaults of an experiment's knobs and its configs' fields, by class, for a run to store.

    `pinned` is what the run has stored before. The fields in it keep those values.
    """
    tables: dict[str, dict[str, str | None]] = {}
    for config in configs_in(list(configs)):
        for owner in filter(_has_defaults, _lineage(fdl.get_callable(config))):
            # Two classes may share a name, as a layer and a schedule do, but then they share no field.
            table = tables.setdefault(owner.__qualname__, dict(pinned.get(owner.__qualname__, {})))
            for name, value in _own_fields(owner).items():
                table.setdefault(name, values.to_text(value))
    tables = {owner: table for owner, table in tables.items() if table}
    for cls in filter(_has_defaults, type(experiment).__mro__):
        class_knobs = knobs.own_knobs(experiment, cls)
        tables[cls.__qualname__] = {name: values.to_text(value) for name, value in class_knobs.items()}
    return tables


def pin_knobs(experiment: object, pinned: Defaults) -> None:
    """Replaces the defaults of Rebec's knobs on this experiment with those that a run recorded in `pinned`.

    A knob that is newer than the run keeps today's default.
    """
    lineage = list(filter(_has_defaults, type(experiment).__mro__))
    recorded = {cls: pinned[cls.__qualname__] for cls in lineage if cls.__qualname__ in pinned}
    computed = {name for table in recorded.values() for name, text in table.items() if text is None}
    names = {name for table in recorded.values() for name in table if hasattr(type(experiment), name)} - computed
    tables = {}
    for cls in lineage:
        # A base class that Rebec has added since is emptied of the recorded knobs, so that it overrides none.
        # Any other class that is not in the record is the user's new choice, and keeps its knobs.
        if not any(issubclass(known, cls) for known in recorded):
            continue
        table = {name: value for name, value in vars(cls).items() if knobs.is_knob(name) and name not in names}
        for name, text in recorded.get(cls, {}).items():
            if name in names and text:
                table[name] = _value(cls, name, text, getattr(cls, name, None))
        tables[cls] = table
    knobs.replace_own_knobs(experiment, tables)


def pin_fields(root: fdl.Buildable[Any], pinned: Defaults) -> None:
    """Sets each unset field within `root` to the default that a run recorded in `pinned`, if today's differs."""
    if not pinned:
        return
    for config in configs_in(root):
        configured = fdl.get_callable(config)
        for name, today in config_fields(config).items():
            text = None if name in config.__arguments__ else _pinned_field(configured, name, pinned)
            if text is not None and text != values.to_text(today):
                setattr(config, name, _value(configured, name, text, today))


def held_back(experiment: object) -> list[str]:
    """Returns the knobs that keep the default that their run started with, where today's default differs."""
    names = [name for name in knobs.knob_names(experiment) if knobs.knob_owner(experiment, name) is not None]
    today = {name: values.to_text(getattr(type(experiment), name)) for name in names}
    return [name for name in names if today[name] not in (None, values.to_text(knobs.raw_knob(experiment, name)))]


def _pinned_field(configured: object, name: str, pinned: Defaults) -> str | None:
    for owner in _lineage(configured):
        if not _has_defaults(owner) and name in _own_fields(owner):  # The user's class has a default of its own.
            return None
        if _has_defaults(owner) and name in pinned.get(owner.__qualname__, {}):
            return pinned[owner.__qualname__][name]
    return None


def _value(owner: Any, name: str, text: str, today: object) -> object:
    """Parses a recorded default. If it has not changed, today's own object is returned."""
    if text == values.to_text(today):
        return today
    declared = declarations(owner).get(name)
    return values.parse(text, declared[1] if declared else values.hint_like(today), name)


def _lineage(configured: object) -> tuple[Any, ...]:
    if inspect.isclass(configured):
        return configured.__mro__
    return (configured,) if inspect.isfunction(configured) else ()


def _has_defaults(owner: Any) -> bool:
    """Returns whether this is a class or function of Rebec or Optax, whose defaults a run records.

    The class that `hf:NAME` makes is not in any module, and holds that model's sizes instead of defaults.
    """
    is_ours = str(owner.__module__).startswith(("rebec.", "optax."))
    return is_ours and hasattr(sys.modules.get(owner.__module__), owner.__qualname__.partition(".")[0])


def _own_fields(owner: Any) -> dict[str, object]:
    """Returns the plain defaults of the fields that a class itself declares, or of a function's arguments."""
    if inspect.isclass(owner):
        names = [name for name in inspect.get_annotations(owner) if name not in ("name", "parent")]
        return {name: vars(owner)[name] for name in names if name in vars(owner)}
    arguments = inspect.signature(owner).parameters.values()
    return {argument.name: argument.default for argument in arguments if argument.default is not argument.empty}
