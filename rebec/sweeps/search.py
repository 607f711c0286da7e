"""From the values to try for each knob to the knobs of each trial."""

import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rebec.core.errors import ConfigError
from rebec.experiments import values

MAX_TRIALS = 1000  # Also the longest array that Slurm takes by default.

_MAX_DRAWS = 100 * MAX_TRIALS
_SCALES: dict[str, tuple[Callable[[float], float], Callable[[float], float]]] = {
    "uniform": (float, float),
    "log_uniform": (math.log, math.exp),
}

Knobs = dict[str, str]  # Values as Python literals, which is how flags give them.


class _Range(NamedTuple):
    scale: str
    low: float
    high: float


def from_flags(texts: Sequence[str]) -> dict[str, Any]:
    """What SWEEP would be for these --vary flags."""
    space: dict[str, Any] = {}
    for name, _, text in (each.partition("=") for each in texts):
        if not name or not text or name in space:
            raise ConfigError(f"Give --vary once for each knob, with its values: --vary={name or 'KNOB'}=a,b,c.")
        words = values.parse(f"[{text}]", Any, name)
        listed = [values.parse(word, Any, name) if isinstance(word, str) else word for word in words]
        space[name] = text if _is_range(text) else listed
    return space


def grid(space: Mapping[str, Any]) -> list[Knobs]:
    """Every combination, with the last knob changing fastest."""
    lists = []
    for name, given in space.items():
        if isinstance(options := _options(name, given), _Range):
            raise ConfigError(f"{name} is a range, which has no grid. Say how many trials to draw with --trials=N.")
        lists.append(options)
    if (size := math.prod(map(len, lists))) > MAX_TRIALS:
        raise ConfigError(f"The grid has {size:,} trials, and the limit is {MAX_TRIALS:,}. Draw some with --trials=N.")
    return [dict(zip(space, combination, strict=True)) for combination in itertools.product(*lists)]


def drawn(space: Mapping[str, Any], count: int, seed: int) -> list[Knobs]:
    """`count` different trials. A larger count gives the same ones first."""
    if count > MAX_TRIALS:
        raise ConfigError(f"{count:,} trials are over the limit of {MAX_TRIALS:,}. Ask for fewer.")
    streams = [(_options(name, given), random.Random(f"{seed} {name}")) for name, given in space.items()]
    found: dict[tuple[str, ...], None] = {}
    for _ in range(_MAX_DRAWS):
        # `random()` alone is promised to give the same numbers in every version of Python.
        found[tuple(_pick(options, stream.random()) for options, stream in streams)] = None
        if len(found) == count:
            return [dict(zip(space, combination, strict=True)) for combination in found]
    raise ConfigError(f"These values give only {len(found)} different trials, not {count}. Ask for fewer, or add some.")


def _pick(options: list[str] | _Range, share: float) -> str:
    if not isinstance(options, _Range):
        return options[int(share * len(options))]
    there, back = _SCALES[options.scale]
    value = back((1 - share) * there(options.low) + share * there(options.high))
    return repr(float(f"{value:.6g}"))  # Short enough to read, and free of the last bits, in which machines differ.


def _is_range(text: str) -> bool:
    return "uniform" in text.partition(":")[0] and ":" in text


def _options(name: str, given: Any) -> list[str] | _Range:
    if isinstance(given, str) and _is_range(given):
        return _range(name, given)
    if not isinstance(given, list | tuple | range | np.ndarray) or not 0 < len(given) <= _MAX_DRAWS:
        raise ConfigError(
            f"The sweep gives {name} {given!r:.60}. Give a list of 1 to {_MAX_DRAWS:,} values, or a range such as "
            "'log_uniform:1e-4:1e-2'."
        )
    texts = dict.fromkeys(map(values.to_text, given))
    if None in texts:
        raise ConfigError(
            f"The sweep gives {name} a value that no flag could give. Use numbers, text, lists or classes, "
            "or vary a knob of your own that chooses between the values."
        )
    return list(map(str, texts))


def _range(name: str, text: str) -> _Range:
    scale, *ends = text.split(":")
    try:
        low, high = map(float, ends)
        if -math.inf < _SCALES[scale][0](low) < _SCALES[scale][0](high) < math.inf:
            return _Range(scale, low, high)
    except (KeyError, ValueError):
        pass
    raise ConfigError(f"{name}={text} must be uniform:LOW:HIGH, or log_uniform:LOW:HIGH above 0, with LOW below HIGH.")
