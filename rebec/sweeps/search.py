"""Turns the values to try for each knob into the knobs of each trial, by grid search or by random search."""

import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rebec.core.errors import ConfigError
from rebec.experiments import values

MAX_TRIALS = 1000  # This is also the longest job array that Slurm accepts by default.

_MAX_SAMPLES = 100 * MAX_TRIALS
# For each kind of range, the map to the scale on which it is uniform, and the inverse map.
_SCALES: dict[str, tuple[Callable[[float], float], Callable[[float], float]]] = {
    "uniform": (float, float),
    "log_uniform": (math.log, math.exp),
}

Knobs = dict[str, str]  # One trial's value for each knob, as a Python literal, which is how flags give values.


class _Range(NamedTuple):
    scale: str
    low: float
    high: float


def from_flags(texts: Sequence[str]) -> dict[str, object]:
    """Returns the search space, in the form of the SWEEP knob, for values of --vary such as "LEARNING_RATE=1,2"."""
    space: dict[str, object] = {}
    for assignment in texts:
        name, _, text = assignment.partition("=")
        if not name or not text or name in space:
            raise ConfigError(f"Give --vary once for each knob, with its values: --vary={name or 'KNOB'}=a,b,c.")
        words = values.parse(f"[{text}]", Any, name)
        listed = [values.parse(word, Any, name) if isinstance(word, str) else word for word in words]
        space[name] = text if _is_range(text) else listed
    return space


def grid(space: Mapping[str, object]) -> list[Knobs]:
    """Returns every combination of the values in `space`, with the last knob changing fastest."""
    lists = []
    for name, spec in space.items():
        options = _options(name, spec)
        if isinstance(options, _Range):
            raise ConfigError(f"{name} is a range, which has no grid. Say how many trials to draw with --trials=N.")
        lists.append(options)
    size = math.prod(map(len, lists))
    if size > MAX_TRIALS:
        raise ConfigError(f"The grid has {size:,} trials, and the limit is {MAX_TRIALS:,}. Draw some with --trials=N.")
    return [dict(zip(space, combination, strict=True)) for combination in itertools.product(*lists)]


def drawn(space: Mapping[str, object], count: int, seed: int) -> list[Knobs]:
    """Returns `count` distinct trials, sampled at random. A larger `count` begins with the same trials."""
    if count > MAX_TRIALS:
        raise ConfigError(f"{count:,} trials are over the limit of {MAX_TRIALS:,}. Ask for fewer.")
    streams = [(_options(name, spec), random.Random(f"{seed} {name}")) for name, spec in space.items()]
    distinct: dict[tuple[str, ...], None] = {}  # An ordered set.
    for _ in range(_MAX_SAMPLES):
        # Only `random()` is guaranteed to give the same numbers in every version of Python.
        combination = tuple(_pick(options, stream.random()) for options, stream in streams)
        distinct[combination] = None
        if len(distinct) == count:
            return [dict(zip(space, combination, strict=True)) for combination in distinct]
    raise ConfigError(
        f"These values give only {len(distinct)} different trials, not {count}. Ask for fewer, or add some."
    )


def _pick(options: list[str] | _Range, quantile: float) -> str:
    if not isinstance(options, _Range):
        return options[int(quantile * len(options))]
    forward, inverse = _SCALES[options.scale]
    value = inverse((1 - quantile) * forward(options.low) + quantile * forward(options.high))
    # Six digits are short enough to read, and leave out the last bits, in which machines differ.
    return repr(float(f"{value:.6g}"))


def _is_range(text: str) -> bool:
    return "uniform" in text.partition(":")[0] and ":" in text


def _options(name: str, spec: object) -> list[str] | _Range:
    """Returns one knob's range, or its distinct values as Python literals."""
    if isinstance(spec, str) and _is_range(spec):
        return _range(name, spec)
    if not isinstance(spec, list | tuple | range | np.ndarray) or not 0 < len(spec) <= _MAX_SAMPLES:
        raise ConfigError(
            f"The sweep gives {name} {spec!r:.60}. Give a list of 1 to {_MAX_SAMPLES:,} values, or a range such as "
            "'log_uniform:1e-4:1e-2'."
        )
    texts = dict.fromkeys(map(values.to_text, spec))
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
        forward, _ = _SCALES[scale]
        if -math.inf < forward(low) < forward(high) < math.inf:
            return _Range(scale, low, high)
    except (KeyError, ValueError):
        pass
    raise ConfigError(f"{name}={text} must be uniform:LOW:HIGH, or log_uniform:LOW:HIGH above 0, with LOW below HIGH.")
