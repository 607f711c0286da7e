"""Gives a model its first weights from a source, such as another run, in whichever form its layers are stacked."""

import functools
import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from rebec.core.errors import ConfigError
from rebec.core.hints import Arrays
from rebec.layers.weights import StoredPaths, Weight, without_layer_index
from rebec.weights.bound_model import BoundModel

_NAMES_SHOWN = 5

_log = logging.getLogger(__name__)


class Source(NamedTuple):
    """Stored weights that a model can start from."""

    name: str  # As INIT_FROM gives it.
    # Takes the records of the model's weights, and returns the stored arrays by parameter path. Either may be stacked.
    read: Callable[[Mapping[str, Weight]], dict[str, np.ndarray]]


def _shard(weight: Weight, slices: Sequence[np.ndarray], index: tuple[slice, ...]) -> np.ndarray:
    """Returns a copy of a weight's shard at `index`, reading only that part of `slices`, each layer's stored array."""
    stack_rank = len(weight.stack)
    layers = np.arange(len(slices)).reshape(weight.stack_shape)[index[:stack_rank]]
    parts = [slices[layer][index[stack_rank:]] for layer in np.ravel(layers).tolist()]
    return np.array(parts, weight.hparams.dtype).reshape(layers.shape + parts[0].shape)


def matched_slices(
    stored: Mapping[str, np.ndarray], weights: Mapping[str, Weight], skip: Sequence[str]
) -> dict[str, list[np.ndarray]]:
    """Maps each weight's path to its stored arrays, one per stacked layer, unless a regex in `skip` matches it.

    It refuses weights that are missing, left over or of another shape, and names them.
    """
    slices = _unrolled(stored, weights)
    known = {name for weight in weights.values() for name in weight.unrolled_paths}
    skipped: set[str] = set()
    for pattern in skip:
        matches = {name for name in {*known, *slices} if re.search(pattern, name)}
        if not matches:
            raise ConfigError(f"INIT_SKIP's {pattern!r} is in no unrolled weight's path, such as {max(known)}.")
        skipped |= matches
    wanted = {path: weight for path, weight in weights.items() if not skipped.issuperset(weight.unrolled_paths)}
    if partly := [path for path, weight in wanted.items() if skipped.intersection(weight.unrolled_paths)]:
        raise ConfigError(
            f"INIT_SKIP names only some of the layers that are stacked in {partly[0]}. Name all or none; or start an "
            "unrolled model from these weights, and this one from that."
        )
    shapes = {name: tuple(weight.hparams.shape) for weight in wanted.values() for name in weight.unrolled_paths}
    problems = {
        "missing": [name for name in shapes if name not in slices],
        "not in the model": [name for name in slices if name not in known and name not in skipped],
        "of another shape": [
            f"{name} ({list(slices[name].shape)} there, {list(shape)} here)"
            for name, shape in shapes.items()
            if name in slices and slices[name].shape != shape
        ],
    }
    if any(problems.values()):
        lines = "".join(f"\n  {kind}: {_first_few(names)}" for kind, names in problems.items() if names)
        raise ConfigError(
            f"The weights in INIT_FROM do not match the model.{lines}\n"
            "Change the model to match, or name those weights in INIT_SKIP to leave them out."
        )
    return {path: [slices[name] for name in weight.unrolled_paths] for path, weight in wanted.items()}


def _unrolled(stored: Mapping[str, np.ndarray], weights: Mapping[str, Weight]) -> dict[str, np.ndarray]:
    """Splits stacked stored arrays into one per layer, under the paths that a model without stacking would have.

    The model's `weights` give the rank of one layer's array.
    """
    standard = {path: weight.standard_path or path for path, weight in weights.items()}
    stored = {standard.get(path, path): array for path, array in stored.items()}
    rank_at = {without_layer_index(standard[path]): len(weight.hparams.shape) for path, weight in weights.items()}
    stored_paths = StoredPaths(stored)
    slices: dict[str, np.ndarray] = {}
    for path, array in stored.items():
        is_stacked = "repeat/sub/" in path or "pipeline/body/" in path or (path in weights and weights[path].stack)
        slice_rank = rank_at.get(without_layer_index(path), array.ndim) if is_stacked else array.ndim
        stack_shape = array.shape[: array.ndim - slice_rank]
        names = stored_paths.unrolled(path, math.prod(stack_shape))
        slices |= dict(zip(names, array.reshape(-1, *array.shape[len(stack_shape) :]), strict=True))
    return slices


def first_weights(model: BoundModel, source: Source | None, skip: str | Sequence[str] = ()) -> Arrays:
    """Returns the source's weights on the model's mesh, except those that a pattern in `skip` matches.

    A process reads only its own devices' shards. Without a source, the result is empty.
    """
    skip = [skip] if isinstance(skip, str) else skip
    if source is None:
        if skip:
            raise ConfigError("INIT_SKIP names weights to leave out of INIT_FROM, which is not set.")
        return {}
    weights = model.weights
    stored = source.read(weights)
    # A model may add weights to a pretrained one, such as a classifier's head. They are taken only if they are there.
    absent = [pattern for pattern in model.model.new_weights if not any(re.search(pattern, name) for name in stored)]
    try:
        matched = matched_slices(stored, weights, [*skip, *absent])
    except re.error as error:
        raise ConfigError(f"INIT_SKIP must hold regular expressions: {error} in {error.pattern!r}.") from None
    count = "the" if len(matched) == len(weights) else f"{len(matched)} of the {len(weights)}"
    _log.info("Taking %s weights from %s", count, source.name)
    del stored  # So that each weight's memory is freed as soon as it is on the devices.
    return {
        path: jax.make_array_from_callback(
            weights[path].shape,
            model.abstract_weights[path].sharding,
            functools.partial(_shard, weights[path], matched.pop(path)),
        )
        for path in list(matched)
    }


def _first_few(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
