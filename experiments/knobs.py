"""What is known of an experiment's knobs: which they are, who set each, and which have been read."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from rebec.core.classes import is_shipped
from rebec.core.config import declarations


class Reads(NamedTuple):
    by_class: set[str]  # As attributes, by the experiment's own methods.
    by_rebec: set[str]  # Added knobs, which Rebec reads for every experiment.

    @property
    def by_anyone(self) -> set[str]:
        return self.by_class | self.by_rebec


def is_knob(name: str) -> bool:
    return name.isupper() and not name.startswith("_")


def knob_names(experiment: object) -> list[str]:
    return list(filter(is_knob, dir(experiment)))


def knob_declarations(experiment: Any) -> dict[str, tuple[type, Any]]:
    return declarations(experiment.__class__)


def raw_knob(experiment: object, name: str) -> Any:
    """A knob's value, unchecked, and without counting as read. The instance's own wins even over a property."""
    own = vars(experiment)
    if name in own:
        return own[name]
    if not own.get("_pinned") or not hasattr(type(experiment), name):
        return object.__getattribute__(experiment, name)
    value = _members(experiment, _first_to_set(experiment, name))[name]
    is_computed = hasattr(type(value), "__get__")
    return value.__get__(experiment, type(experiment)) if is_computed else value


def knob_owner(experiment: object, name: str) -> type | None:
    """The class whose value of a knob counts; None if the instance or a flag sets it."""
    return None if name in vars(experiment) else _first_to_set(experiment, name)


def own_knobs(experiment: object, cls: type) -> dict[str, Any]:
    """The knobs that one of the experiment's classes itself sets, with their pinned values if it has any."""
    return {name: value for name, value in _members(experiment, cls).items() if is_knob(name)}


def replace_own_knobs(experiment: object, tables: Mapping[type, Mapping[str, Any]]) -> None:
    """For this experiment alone, each of these classes sets the knobs in its table and no others."""
    vars(experiment)["_pinned"] = tables


def _members(experiment: object, cls: type) -> Mapping[str, Any]:
    return vars(experiment).get("_pinned", {}).get(cls, vars(cls))


def _first_to_set(experiment: object, name: str) -> type:
    return next(cls for cls in type(experiment).__mro__ if name in _members(experiment, cls))


def knob_rank(experiment: object, name: str) -> float:
    """Where the user set a knob: the lower, the later, with flags last. Infinite if the user did not set it."""
    if name not in dir(experiment):
        return math.inf
    if (owner := knob_owner(experiment, name)) is None:
        return -1
    return math.inf if is_shipped(owner) else type(experiment).__mro__.index(owner)


def is_set_by_user(experiment: object, name: str) -> bool:
    return knob_rank(experiment, name) < math.inf


def reads(experiment: object) -> Reads:
    return vars(experiment).setdefault("_reads", Reads(set(), set()))


def forget_reads(experiment: object) -> None:
    vars(experiment).pop("_reads", None)
