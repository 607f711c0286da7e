"""Turns the values to try for each knob into the knobs of each trial, by grid search or by random search."""

import ast
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rebec.core.errors import ConfigError
from rebec.experiments import values

MAX_TRIALS = 1000  # This is also the longest job array that Slurm accepts by default.

_MAX_SAMPLES = 100 * MAX_TRIALS
_LISTS = (list, tuple, range, np.ndarray)
# For each kind of range, the map to the scale on which it is uniform, and the inverse map.
_SCALES: dict[str, tuple[Callable[[float], float], Callable[[float], float]]] = {
    "uniform": (float, float),
    "log_uniform": (math.log, math.exp),
}

Knobs = dict[str, str]  # One trial's value for each knob, as a Python literal, which is how flags give values.
Identity = tuple[tuple[str, str], ...]  # A trial's knobs, in a form that does not depend on their order or spelling.
Space = Mapping[str, object]  # The values to try for each knob: a list, or the text of a range.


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
        items = [values.parse(word, Any, name) if isinstance(word, str) else word for word in words]
        space[name] = text if is_range(text) else items
    return space


def spaces(declared: Space | Sequence[Space] | None, flags: Space) -> list[Space]:
    """Returns a search space for each dict in `declared`, the SWEEP knob, updated with the --vary `flags`."""
    if declared is None or isinstance(declared, Mapping):
        return [{**(declared or {}), **flags}]

    def as_spec(value: object) -> object:
        return value if is_range(value) or isinstance(value, _LISTS) else [value]

    return [{**{name: as_spec(value) for name, value in rung.items()}, **flags} for rung in declared or [{}]]


def is_range(spec: object) -> bool:
    return isinstance(spec, str) and ":" in spec and "uniform" in spec.partition(":")[0]


def listed(name: str, spec: object) -> list[object]:
    """Returns `spec`, the values to try for the knob `name`, as a list. It raises if that is no usable list."""
    if not isinstance(spec, _LISTS) or not 0 < len(spec) <= _MAX_SAMPLES:
        raise ConfigError(
            f"The sweep gives {name} {spec!r:.60}. Give a list of 1 to {_MAX_SAMPLES:,} values, or a range such as "
            "'log_uniform:1e-4:1e-2'."
        )
    return list(spec)


def grid(*spaces: Space) -> list[Knobs]:
    """Returns every combination of the values within each space, with the last knob changing fastest."""
    tables = [{name: _values(name, spec) for name, spec in space.items()} for space in spaces]
    size = sum(math.prod(map(len, table.values())) for table in tables)
    if size > MAX_TRIALS:
        raise ConfigError(f"The grid has {size:,} trials, and the limit is {MAX_TRIALS:,}. Draw some with --trials=N.")
    trials = (dict(zip(table, row, strict=True)) for table in tables for row in itertools.product(*table.values()))
    return list(_distinct(trials))


def drawn(spaces: Sequence[Space], count: int, seed: int, repeated: str | None = None) -> list[Knobs]:
    """Returns `count` distinct trials, sampled from the spaces in turn. A larger `count` begins with the same trials.

    The knob `repeated` is not sampled: each of the `count` settings gets a trial for every one of its values.
    """
    if count > MAX_TRIALS:
        raise ConfigError(f"{count:,} trials are over the limit of {MAX_TRIALS:,}. Ask for fewer.")
    samples = itertools.chain.from_iterable(zip(*(_samples(space, seed, repeated) for space in spaces), strict=True))
    settings: dict[Identity, list[Knobs]] = {}
    for setting, repeats in itertools.islice(samples, _MAX_SAMPLES):
        settings.setdefault(identity(setting), [setting | repeat for repeat in repeats])
        if len(settings) == count:
            break
    else:
        raise ConfigError(
            f"These values give only {len(settings)} different trials, not {count}. Ask for fewer, or add some."
        )
    trials = list(itertools.chain(*settings.values()))
    if len(trials) > MAX_TRIALS:
        raise ConfigError(f"With every {repeated}, {len(trials):,} trials are over the limit of {MAX_TRIALS:,}.")
    return trials


def identity(knobs: Knobs) -> Identity:
    return tuple(sorted((name, canonical(text)) for name, text in knobs.items()))


@functools.lru_cache(maxsize=MAX_TRIALS)
def canonical(text: str) -> str:
    """Returns a literal with its whole numbers written as integers, so that 1 and 1.0 are one value."""
    return repr(_with_integers(ast.literal_eval(text)))


def described(knobs: Knobs) -> str:
    return ", ".join(f"{name}={text}" for name, text in knobs.items()) or "the experiment as it is"


def _with_integers(value: object) -> object:
    if isinstance(value, list | tuple):
        return type(value)(map(_with_integers, value))
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**63 else value


def _distinct(trials: Iterable[Knobs]) -> Iterable[Knobs]:
    first: dict[Identity, Knobs] = {}
    for knobs in trials:
        first.setdefault(identity(knobs), knobs)
    return first.values()


def _samples(space: Space, seed: int, repeated: str | None) -> Iterator[tuple[Knobs, list[Knobs]]]:
    """Yields random knob values without end, each time with a list of all the values of the knob `repeated`.

    A knob's random numbers depend only on `seed` and its name, so they are the same in every space.
    """
    options = {name: _options(name, spec) for name, spec in space.items() if name != repeated}
    streams = {name: random.Random(f"{seed} {name}") for name in options}
    repeats = grid({repeated: space[repeated]} if repeated else {})
    while True:
        # Only `random()` is guaranteed to give the same numbers in every version of Python.
        yield {name: _pick(options[name], stream.random()) for name, stream in streams.items()}, repeats


def _pick(options: list[str] | _Range, quantile: float) -> str:
    if not isinstance(options, _Range):
        return options[int(quantile * len(options))]
    forward, inverse = _SCALES[options.scale]
    value = inverse((1 - quantile) * forward(options.low) + quantile * forward(options.high))
    # Six digits are short enough to read, and leave out the last bits, in which machines differ.
    return repr(float(f"{value:.6g}"))


def _options(name: str, spec: object) -> list[str] | _Range:
    return _range(name, str(spec)) if is_range(spec) else _values(name, spec)


def _values(name: str, spec: object) -> list[str]:
    """Returns one knob's distinct values as Python literals, each as it was first spelt."""
    if is_range(spec):
        raise ConfigError(f"{name} is a range, which has no grid. Say how many trials to draw with --trials=N.")
    texts: dict[str, str] = {}
    for text in map(values.to_text, listed(name, spec)):
        if text is None:
            raise ConfigError(
                f"The sweep gives {name} a value that no flag could give. Use numbers, text, lists or classes, "
                "or vary a knob of your own that chooses between the values."
            )
        texts.setdefault(canonical(text), text)
    return list(texts.values())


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
