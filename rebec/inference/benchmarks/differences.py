"""Compares two models item by item. Pairing the items removes their difficulty from the noise."""

import math
import statistics
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import scipy.special

from rebec.core import terminal
from rebec.inference.benchmarks.results import Result, aggregate
from rebec.inference.benchmarks.suite import Suite

_RESAMPLES = 1000
_RESAMPLES_OF_TEXTS = 200  # A metric such as BLEU reads every text again for each resample.
_FEWEST_CHANGED = 6  # Five items all fall on one side once in 16 times, which is more often than 5%.


class Difference(NamedTuple):
    """How a metric differs between a model and the one that it is compared against."""

    value: float
    against: float
    difference: float  # This is `value - against`.
    low: float  # The ends of the difference's 95% interval. They are NaN if there is none, as for one item.
    high: float
    changed_items: int
    may_be_noise: bool
    verdict: str


def compare(suite: Suite, ours: Mapping[str, Result], theirs: Mapping[str, Result]) -> dict[str, dict[str, Difference]]:
    """Returns the differences between two results of `suite.run`, by task and metric.

    A mean over items gets Student's interval. Any other metric, and a group, gets that of a paired bootstrap.
    """
    found = {}
    resampled: dict[str, dict[str, np.ndarray]] = {}
    changed: dict[str, dict[str, int]] = {}
    for name, result in ours.items():  # Groups come after their tasks.
        other = theirs[name]
        keys = [key for key in result.values if key in other.values]
        if result.items:
            with suite.guarded(name):
                resampled[name] = {key: _resampled(name, result, other, key) for key in keys}
            changed[name] = {key: _num_changed(result, other, key) for key in keys}
        else:
            resampled[name] = suite.combine(name, ours, resampled)
            changed[name] = {key: sum(changed[task].get(key, 0) for task in suite.members(name)) for key in keys}
        found[name] = {
            result.names[key]: _difference(result, other, key, resampled[name][key], changed[name][key]) for key in keys
        }
    return found


def _num_changed(ours: Result, theirs: Result, key: str) -> int:
    return sum(repr(one.get(key)) != repr(other.get(key)) for one, other in zip(ours.items, theirs.items, strict=True))


def _paired_terms(ours: Result, theirs: Result, key: str) -> np.ndarray | None:
    """Returns each item's difference, if the metric is a mean over items."""
    first, second = ours.terms(key), theirs.terms(key)
    return np.subtract(first, second) if first and second else None


def _resampled(task: str, ours: Result, theirs: Result, key: str) -> np.ndarray:
    """Returns the difference on each resample of the items. Both models get the same items each time."""
    generator = np.random.default_rng(zlib.crc32(task.encode()))  # A group's tasks must be drawn independently.
    count = len(ours.items)
    if (terms := _paired_terms(ours, theirs, key)) is not None:
        return np.array([terms[generator.integers(count, size=count)].mean() for _ in range(_RESAMPLES)])
    resamples = _RESAMPLES_OF_TEXTS if _has_text(ours.items[0].get(key)) else _RESAMPLES
    advance = terminal.progress("Drew", resamples, f"resamples of {task}")
    differences = []
    for _ in range(resamples):
        drawn = generator.integers(count, size=count).tolist()
        first, second = (
            aggregate(ours.aggregations[key], [side.items[i] for i in drawn], key) for side in (ours, theirs)
        )
        differences.append(first - second)
        advance(1)
    return np.resize(differences, _RESAMPLES)  # A group adds up its tasks' arrays, so they must be equally long.


def _has_text(score: object) -> bool:
    return any(map(_has_text, score)) if isinstance(score, list | tuple) else isinstance(score, str)


def _difference(ours: Result, theirs: Result, key: str, resampled: np.ndarray, changed: int) -> Difference:
    difference = ours.values[key] - theirs.values[key]
    terms = _paired_terms(ours, theirs, key)
    if ours.num_items < 2 or not np.isfinite(resampled).all():
        low = high = math.nan
    elif terms is None:
        low, high = np.percentile(resampled, [2.5, 97.5]).tolist()
    else:
        error = statistics.stdev(terms.tolist()) / math.sqrt(len(terms))
        margin = float(scipy.special.stdtrit(len(terms) - 1, 0.975)) * error
        low, high = difference - margin, difference + margin

    is_clear = changed >= _FEWEST_CHANGED and (low > 0 or high < 0)
    if not changed:
        verdict = "Every item has the same score."
    elif changed < _FEWEST_CHANGED:
        verdict = f"This may be noise: only {changed} of the items changed."
    elif math.isnan(low):
        verdict = "This may be noise: the metric is not always finite, so it has no interval."
    elif not is_clear:
        verdict = "This may be noise: the interval includes 0."
    else:
        is_higher, wanted = difference > 0, ours.higher_is_better.get(key)
        word = (
            ("higher" if is_higher else "lower") if wanted is None else ("better" if is_higher == wanted else "worse")
        )
        verdict = f"This is {word}, by more than noise."
    return Difference(ours.values[key], theirs.values[key], difference, low, high, changed, not is_clear, verdict)
