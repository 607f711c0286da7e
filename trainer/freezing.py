"""The weights that patterns leave out of training: FREEZE's, and those of the learner's two fields from Pax."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rebec.core.errors import ConfigError
from rebec.layers.weights import Weight

Patterns = str | Sequence[str]


def by_search(weights: Mapping[str, Weight], patterns: Patterns) -> set[str]:
    """A stacked weight goes by its own path, or by those that its layers would have in an unrolled model."""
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
    named = _matching(patterns, [f"params/{path}" for path in weights], re.fullmatch, "matches no whole path")
    return {name.removeprefix("params/") for name in named}


def _matching(patterns: Patterns, names: Sequence[str], match: Callable[..., Any], fault: str) -> set[str]:
    """The names that any of the patterns matches. Each must match some."""
    named: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) and patterns else patterns:
        try:
            matches = {name for name in names if match(pattern, name)}
        except re.error as error:
            raise ConfigError(
                f"The pattern {pattern!r} is not a regular expression: {error}. Any text is written .*"
            ) from None
        if not matches:
            raise ConfigError(f"The pattern {pattern!r} {fault}, such as {max(names)}. `rebec show` lists the weights.")
        named |= matches
    return named
