"""Compares examples by content, and tells copies of one example from examples that are equal by chance."""

import hashlib
from collections.abc import Callable

import jax
import numpy as np

from rebec.core.errors import ConfigError
from rebec.core.hints import Batch
from rebec.data.base import as_arrays, num_rows

WAY_OUT = (
    "In TRAIN_DATA's config, set equal_by_chance=True if equal examples are separate observations, as in discrete "
    "data, or equal_by_chance=False if they are copies, which must not be both trained on and scored."
)

_FEW_REPEATS = 0.05  # If a smaller share of examples equals another, treating them as copies loses little.
_MANY_IN_THREES = 0.1  # If a larger share comes three times or more, treating them as copies may ruin the data.
_EXAMPLES_PER_VALUE = 10  # A feature is discrete if each of its values has this many examples on average.
_DEPENDENCE = 4  # Features that depend on each other may be equal this much more often than independent ones.


def checksums(batch: Batch) -> np.ndarray:
    """Returns two 64-bit hashes for each example, as [B, 2]: one of its content, and one of its `weights`."""
    batch = as_arrays(batch)
    rows = num_rows(batch)
    weights = _hashes(_columns(batch.pop("weights")), rows) if "weights" in batch else np.zeros(rows, np.uint64)
    if "labels" in batch:
        batch["labels"] = jax.tree.map(_regardless_of_dtype, batch["labels"])
    return np.stack([_hashes(_columns(batch), rows), weights], axis=1)


def numbered(content: np.ndarray) -> np.ndarray:
    """Returns each checksum plus the number of equal ones before it, so that equal examples differ."""
    order = content.argsort(kind="stable")
    result = content.copy()
    result[order] += _equal_before(content[order]).astype(np.uint64)
    return result


def are_chance(content: np.ndarray, sample: Callable[[], Batch]) -> bool:
    """Returns whether equal examples are so by chance, and refuses data for which that is unclear and matters.

    `content` has each example's checksum, and `sample` reads some of the examples. It is chance if every feature is
    discrete, and if drawing each feature by itself would give about as many equal examples.
    """
    counts = _counts(content)
    repeats = _share(counts, 2)
    if repeats < _FEW_REPEATS:
        return False
    batch = as_arrays(sample())
    batch.pop("weights", None)
    rows = num_rows(batch)
    before = np.concatenate([_equal_before(np.sort(column, axis=0)) for column in _columns(batch)], axis=1)
    is_discrete = (before == 0).sum(axis=0).max() * _EXAMPLES_PER_VALUE <= rows
    chance_of_equal_pair = np.prod((2 * before.sum(axis=0) + rows) / rows**2)
    if is_discrete and _DEPENDENCE * chance_of_equal_pair * counts.sum() >= repeats:
        return True
    if _share(counts, 3) > _MANY_IN_THREES:
        raise ConfigError(f"{repeats:.0%} of TRAIN_DATA's examples equal another, for no clear reason. {WAY_OUT}")
    return False


def refuse_more_than_chance(training: np.ndarray, evaluation: np.ndarray, name: str) -> None:
    """Refuses an evaluation set that has far more of the training examples than new data would, by their checksums."""
    expected = _share(_counts(training), 2)  # A new example is as likely to have an equal as each of these is.
    found = np.isin(evaluation, training).mean()
    if found > expected + 0.05 + 4 * np.sqrt(expected * (1 - expected) / len(evaluation)):
        raise ConfigError(
            f"{found:.0%} of the examples of the set {name} are in TRAIN_DATA too, and chance explains about "
            f"{expected:.0%}. {WAY_OUT}"
        )


def _counts(content: np.ndarray) -> np.ndarray:
    """Returns how often each distinct example occurs. Data that is repeated as a whole counts once."""
    counts = np.unique(content, return_counts=True)[1]
    return counts // np.gcd.reduce(counts)


def _share(counts: np.ndarray, times: int) -> float:
    """Returns the share of examples that occur at least so many times."""
    return counts[counts >= times].sum() / counts.sum()


def _equal_before(values: np.ndarray) -> np.ndarray:
    """Returns how many equal values come before each, in an array that is sorted along its first axis."""
    places = np.arange(len(values)).reshape(-1, *[1] * (values.ndim - 1))
    is_first = values != np.roll(values, 1, axis=0)
    return places - np.maximum.accumulate(places * is_first, axis=0)


def _columns(entries: Batch) -> list[np.ndarray]:
    """Returns each entry as a matrix with a row for each example, in the dtype that the model would get."""
    return [
        np.ascontiguousarray(entry, jax.dtypes.canonicalize_dtype(entry.dtype)).reshape(len(entry), -1)
        for entry in jax.tree.leaves(entries)
    ]


def _hashes(columns: list[np.ndarray], rows: int) -> np.ndarray:
    content = np.concatenate([np.empty((rows, 0), np.uint8), *(column.view(np.uint8) for column in columns)], axis=1)
    return np.frombuffer(b"".join(hashlib.blake2b(row, digest_size=8).digest() for row in content), "<u8")


def _regardless_of_dtype(labels: np.ndarray) -> np.ndarray:
    """Returns labels in a form in which True, 1 and 1.0 have the same bytes."""
    if labels.dtype.kind != "f":
        return labels if labels.dtype.kind in "cV" else labels.astype(np.int32)
    labels = labels.astype(np.float32)
    with np.errstate(invalid="ignore"):
        whole = labels.astype(np.int32)
    return np.where(whole == labels, whole, labels.view(np.int32))
