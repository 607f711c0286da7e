"""Inspects an experiment's knobs: which there are, who set each, and which have been read."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from rebec.core.classes import is_shipped
from rebec.core.config import declarations
from rebec.core.config_trees import are_same


class Reads(NamedTuple):
    """The names that have been read from an experiment, from which unused knobs are found."""

    by_class: set[str]  # The names read as attributes, by the experiment's own methods.
    by_rebec: set[str]  # The knobs of BaseExperiment that Rebec itself has read.

    @property
    def by_anyone(self) -> set[str]:
        return self.by_class | self.by_rebec


def is_knob(name: str) -> bool:
    return name.isupper() and name.isidentifier() and not name.startswith("_")


def knob_names(experiment: object) -> list[str]:
    return list(filter(is_knob, dir(experiment)))


def knob_declarations(experiment: Any) -> dict[str, tuple[type, Any]]:
    """Returns the declaring class and the annotation of each of the experiment's annotated attributes."""
    return declarations(experiment.__class__)


def raw_knob(experiment: object, name: str) -> Any:
    """Returns a knob's value, without validating it or recording the read.

    A value that is set on the instance wins, even if the class defines the knob as a property.
    """
    attributes = vars(experiment)
    if name in attributes:
        return attributes[name]
    if not attributes.get("_pinned") or not hasattr(type(experiment), name):
        return object.__getattribute__(experiment, name)
    value = _members(experiment, _first_to_set(experiment, name))[name]
    is_computed = hasattr(type(value), "__get__")
    return value.__get__(experiment, type(experiment)) if is_computed else value


def knob_owner(experiment: object, name: str) -> type | None:
    """Returns the class that gives a knob its value, or None if the instance or a flag sets the knob."""
    return None if name in vars(experiment) else _first_to_set(experiment, name)


def own_knobs(experiment: object, cls: type) -> dict[str, Any]:
    """Returns the knobs that `cls` itself sets, or their replacement from `replace_own_knobs`."""
    return {name: value for name, value in _members(experiment, cls).items() if is_knob(name)}


def replace_own_knobs(experiment: object, tables: Mapping[type, Mapping[str, Any]]) -> None:
    """Makes each class in `tables` set the knobs in its table and no others, for this experiment alone."""
    vars(experiment)["_pinned"] = tables


def replace_value(experiment: object, name: str, value: object) -> None:
    """Gives a knob another value for this experiment alone, as if the class or flag that set it had said so."""
    owner = knob_owner(experiment, name)
    if owner is None:
        vars(experiment)[name] = value
    else:
        tables = vars(experiment).get("_pinned", {})
        replace_own_knobs(experiment, {**tables, owner: {**_members(experiment, owner), name: value}})


def _members(experiment: object, cls: type) -> Mapping[str, Any]:
    return vars(experiment).get("_pinned", {}).get(cls, vars(cls))


def _first_to_set(experiment: object, name: str) -> type:
    return next(cls for cls in type(experiment).__mro__ if name in _members(experiment, cls))


def knob_rank(experiment: object, name: str) -> float:
    """Returns a knob's precedence, where the lowest wins.

    It is -1 for a flag or the instance, the place in the MRO for a user's class, and infinite for a shipped default.
    """
    if name not in dir(experiment):
        return math.inf
    owner = knob_owner(experiment, name)
    if owner is None:
        return -1
    return math.inf if is_shipped(owner) else type(experiment).__mro__.index(owner)


def is_set_by_user(experiment: object, name: str) -> bool:
    return knob_rank(experiment, name) < math.inf


def lost_to_defaults(experiment: object) -> dict[tuple[type, type], list[str]]:
    """Returns the knobs that a user's class sets in vain, because a class of Rebec's is earlier in the MRO.

    The keys are (the user's class, Rebec's class).
    """
    lost: dict[tuple[type, type], list[str]] = {}
    for cls in type(experiment).__mro__:
        if is_shipped(cls):
            continue
        for name, value in own_knobs(experiment, cls).items():
            winner = knob_owner(experiment, name)
            if winner and is_shipped(winner) and not are_same(value, raw_knob(experiment, name)):
                lost.setdefault((cls, winner), []).append(name)
    return lost


def reads(experiment: object) -> Reads:
    """Returns the record of which of the experiment's attributes have been read. Callers add to it in place."""
    return vars(experiment).setdefault("_reads", Reads(set(), set()))


def forget_reads(experiment: object) -> None:
    vars(experiment).pop("_reads", None)
