"""What is known of an experiment's knobs: which they are, who set each, and which have been read."""

import math
from typing import Any, NamedTuple

from rebec.layers.config import declarations


class Reads(NamedTuple):
    by_class: set[str]  # As attributes, by the experiment's own methods.
    by_rebec: set[str]  # Added knobs, which Rebec reads for every experiment.

    @property
    def by_anyone(self) -> set[str]:
        return self.by_class | self.by_rebec


def is_knob(name: str) -> bool:
    return name.isupper() and not name.startswith("_")


def is_shipped(cls: type) -> bool:
    return cls.__module__.startswith("rebec.")


def knob_names(experiment: object) -> list[str]:
    return list(filter(is_knob, dir(experiment)))


def knob_declarations(experiment: Any) -> dict[str, tuple[type, Any]]:
    return declarations(experiment.__class__)


def raw_knob(experiment: object, name: str) -> Any:
    """A knob's value, unchecked, and without counting as read. The instance's own wins even over a property."""
    own = vars(experiment)
    return own[name] if name in own else object.__getattribute__(experiment, name)


def knob_owner(experiment: object, name: str) -> type | None:
    """The class whose value of a knob counts; None if the instance or a flag sets it."""
    return None if name in vars(experiment) else next(cls for cls in type(experiment).__mro__ if name in vars(cls))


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
