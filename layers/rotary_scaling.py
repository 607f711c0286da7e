"""The ways to slow rotary positions down for a longer context: linear, Llama 3.1's, YaRN and LongRoPE.

A scaling is a dict with the keys of `rope_scaling` in Transformers. Without a type, it is Llama 3.1's.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rebec.core.errors import ConfigError

Scaling = Mapping[str, float | bool | Sequence[float] | str]

LENGTH = "original_max_position_embeddings"  # The context length before the scaling.
TYPE_KEYS = ("rope_type", "type")  # Older files, and Qwen's model cards, have the second.


class Keys(NamedTuple):
    """The keys of one type of scaling."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


KEYS = {
    "linear": Keys(("factor",)),
    "llama3": Keys(("factor", "low_freq_factor", "high_freq_factor", LENGTH)),
    "yarn": Keys(("factor", LENGTH), ("beta_fast", "beta_slow", "truncate", "attention_factor")),
    "longrope": Keys(("short_factor", "long_factor", LENGTH), ("factor", "attention_factor")),
}


def type_of(scaling: Mapping[str, Any] | None) -> str | None:
    """Returns the scaling's `rope_type`, or None if there is no scaling."""
    return str(scaling.get("rope_type", scaling.get("type", "llama3"))) if scaling else None


def problem(scaling: Mapping[str, Any]) -> str | None:
    """Returns the words that complete "it must ..." if the scaling is not valid, or None if it is."""
    rope_type = type_of(scaling)
    if rope_type not in KEYS:
        return f"have one of {', '.join(KEYS)} as its rope_type"
    required, optional = KEYS[rope_type]
    given = {key: value for key, value in scaling.items() if key not in TYPE_KEYS}
    if not set(required) <= given.keys() <= {*required, *optional}:
        others = f"may give {', '.join(optional)}" if optional else "nothing else"
        return f"give {', '.join(required)}, and {others}, for the rope_type {rope_type}"
    for key, value in given.items():
        if key == "truncate":
            is_valid, expected = isinstance(value, bool), "true or false"
        elif key in ("short_factor", "long_factor"):
            is_valid = isinstance(value, list | tuple) and all(map(_is_positive, value))
            expected = "a list of numbers above 0"
        else:
            least = 1 if key == LENGTH else 0
            is_valid, expected = _is_positive(value) and value > least, f"a number above {least}"
        if not is_valid:
            return f"give {key} as {expected}"
    if rope_type == "llama3" and given["high_freq_factor"] <= given["low_freq_factor"]:
        return f"give {', '.join(required)}, with high_freq_factor above low_freq_factor"
    return None


def stretched(timescales: np.ndarray, scaling: Mapping[str, Any], base: float, is_long: bool = False) -> np.ndarray:
    """Returns the timescale of each pair of a head's elements after scaling.

    `base` is the ratio that the timescales span. `is_long` asks for LongRoPE's timescales beyond the original length.
    """
    if words := problem(scaling):
        raise ConfigError(f"ROTARY_SCALING={dict(scaling)!r:.200} must {words}.")
    match type_of(scaling):
        case "linear":
            return timescales * scaling["factor"]
        case "llama3":  # Pairs that made few turns over the original context are slowed, and those with many are not.
            turns = scaling[LENGTH] / (2 * np.pi * timescales)
            limits = [scaling["low_freq_factor"], scaling["high_freq_factor"]]
            return timescales / np.interp(turns, limits, [1 / scaling["factor"], 1])
        case "yarn":
            return timescales / _yarn_speeds(timescales, scaling, base)
    key = "long_factor" if is_long else "short_factor"
    if len(scaling[key]) != len(timescales):
        raise ConfigError(
            f"ROTARY_SCALING has {len(scaling[key])} numbers in its {key}. It needs {len(timescales)}, one for each "
            "pair of a head's elements that rotates."
        )
    return timescales * np.asarray(scaling[key])


def gain(scaling: Mapping[str, Any] | None) -> float:
    """Returns the number that multiplies the rotated elements of both queries and keys."""
    if not scaling or type_of(scaling) not in ("yarn", "longrope"):
        return 1.0
    if "attention_factor" in scaling:
        return scaling["attention_factor"]
    growth = math.log(max(scaling.get("factor", 1), 1))
    if type_of(scaling) == "yarn":
        return 1 + 0.1 * growth
    return math.sqrt(1 + growth / math.log(scaling[LENGTH]))


def _yarn_speeds(timescales: np.ndarray, scaling: Mapping[str, Any], base: float) -> np.ndarray:
    """Returns each pair's share of its old speed, which falls from 1 to 1 / factor between two of the pairs."""
    pairs = len(timescales)

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(scaling[LENGTH] / (2 * math.pi * turns * timescales[0])) / math.log(base)

    first = pair_that_makes(scaling.get("beta_fast", 32))
    last = pair_that_makes(scaling.get("beta_slow", 1))
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    progress = np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)
    return 1 - progress + progress / scaling["factor"]


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf
