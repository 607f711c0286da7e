"""Finds the weights that patterns name: those in FREEZE, and those in the learner's `bprop_variable_` fields."""

import re
from collections.abc import Callable, Mapping, Sequence

from rebec.core.errors import ConfigError
from rebec.layers.weights import Weight

Patterns = str | Sequence[str]


def by_search(weights: Mapping[str, Weight], patterns: Patterns) -> set[str]:
    """Returns the paths of the weights in which `re.search` finds any of the patterns.

    A pattern may name a stacked weight by its own path, or by the paths of all its layers in an unrolled model.
    """
    names = [name for path, weight in weights.items() for name in (path, *weight.unrolled_paths)]
    named = _matching(patterns, names, re.search, "in FREEZE is found in no weight's path")
    frozen = {path for path, weight in weights.items() if named.intersection(weight.unrolled_paths)}
    if partly := sorted(path for path in frozen if not named.issuperset(weights[path].unrolled_paths)):
        raise ConfigError(
            f"FREEZE names only some of the layers that are stacked in {partly[0]}. Name all or none of them, or "
            "unroll the model: USE_REPEATED_LAYER=False, and no pipeline."
        )
    return frozen | named.intersection(weights)


def by_whole_path(weights: Mapping[str, Weight], patterns: Patterns) -> set[str]:
    """Returns the paths of the weights that a pattern matches in full. As in Pax, a pattern starts with "params/"."""
    named = _matching(patterns, [f"params/{path}" for path in weights], re.fullmatch, "matches no whole path")
    return {name.removeprefix("params/") for name in named}


def _matching(
    patterns: Patterns, names: Sequence[str], match: Callable[[str, str], re.Match[str] | None], complaint: str
) -> set[str]:
    """Returns the names that any pattern matches. A pattern that matches no name is refused with the `complaint`."""
    if isinstance(patterns, str):
        patterns = [patterns] if patterns else []
    named: set[str] = set()
    for pattern in patterns:
        try:
            matches = {name for name in names if match(pattern, name)}
        except re.error as error:
            raise ConfigError(
                f"The pattern {pattern!r} is not a regular expression: {error}. To match any text, write .*"
            ) from None
        if not matches:
            raise ConfigError(
                f"The pattern {pattern!r} {complaint}, such as {max(names)}. `rebec show` lists the weights."
            )
        named |= matches
    return named
