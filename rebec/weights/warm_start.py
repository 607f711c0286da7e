"""Initial weights from elsewhere: a run, a safetensors file, a Pax checkpoint or `hf:NAME`, in any stacked form."""

import functools
import logging
import math
import re
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from rebec.core import hub, storage, tensor_files
from rebec.core.errors import ConfigError
from rebec.core.hints import Arrays
from rebec.experiments.families import configs, tensors
from rebec.experiments.families.architectures import EMBEDDING
from rebec.layers.weights import Weight, place, unrolled_paths
from rebec.runs.directory import holds_a_run
from rebec.trainer.program import Program
from rebec.weights import checkpoints, pax_checkpoints

_NAMES_SHOWN = 5

_log = logging.getLogger(__name__)


def check_exists(source: str | None) -> None:
    """Reads no weights."""
    if source and source.startswith(hub.PREFIX):
        configs.read(source)
    elif source and not storage.as_path(source).exists():
        raise ConfigError(
            f"INIT_FROM={source!r} does not exist. Name a run, a Pax checkpoint, a .safetensors file or hf:NAME."
        )


def read(source: str) -> dict[str, np.ndarray]:
    """The weights at a path, by parameter path. No format that is read here can hold code."""
    path = storage.as_path(source)
    if holds_a_run(path):
        return checkpoints.read_newest(path / "checkpoints", None, checkpoints.Checkpoint.weights_on_host)[1]
    if storage.is_remote(source):
        raise ConfigError(f"INIT_FROM={source!r} holds no run. Name a run's folder, or copy other weights to a disk.")
    check_exists(source)
    if (path / "config.json").exists():
        raise ConfigError(f"{source} is laid out for Transformers. Set INIT_FROM={hub.PREFIX}{source}.")
    path = path / "model.safetensors" if (path / "model.safetensors").exists() else path
    if path.is_file():
        return tensor_files.read(path)
    if (path / "manifest").is_dir():
        return checkpoints.Checkpoint(path.resolve()).weights_on_host()
    return pax_checkpoints.read(path)


def _read_open_model(name: str, program: Program) -> dict[str, np.ndarray]:
    architecture, knobs = configs.read(name)
    stored = tensors.read(name, architecture, knobs)
    if not knobs["SEPARATE_EMBEDDING"] and EMBEDDING not in program.weights:
        stored.pop(EMBEDDING, None)
    return stored


def _shard(weight: Weight, slices: Sequence[np.ndarray], index: tuple[slice, ...]) -> np.ndarray:
    """A copy of one block of a weight, from its layers' slices. Nothing else of them is read."""
    layers = np.arange(len(slices)).reshape(weight.stack_shape)[index[: len(weight.stack)]]
    parts = [slices[layer][index[len(weight.stack) :]] for layer in np.ravel(layers).tolist()]
    return np.array(parts, weight.hparams.dtype).reshape(layers.shape + parts[0].shape)


def matched_slices(
    stored: Mapping[str, np.ndarray], weights: Mapping[str, Weight], skip: Sequence[str]
) -> dict[str, list[np.ndarray]]:
    """For each weight, its layers' slices of the stored arrays. Raises, with names, unless all match or are skipped."""
    slices, known = _unrolled(stored, weights), {name for weight in weights.values() for name in weight.unrolled_paths}
    skipped: set[str] = set()
    for pattern in skip:
        if not (matches := {name for name in {*known, *slices} if re.search(pattern, name)}):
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
        lines = "".join(f"\n  {kind}: {_some(names)}" for kind, names in problems.items() if names)
        raise ConfigError(
            f"The weights in INIT_FROM do not match the model.{lines}\n"
            "Change the model to match, or name those weights in INIT_SKIP to leave them out."
        )
    return {path: [slices[name] for name in weight.unrolled_paths] for path, weight in wanted.items()}


def _unrolled(stored: Mapping[str, np.ndarray], weights: Mapping[str, Weight]) -> dict[str, np.ndarray]:
    """Each layer's slice of the stored arrays. The model tells how many dimensions a slice has."""
    rank_at = {place(path): len(weight.hparams.shape) for path, weight in weights.items()}
    slices: dict[str, np.ndarray] = {}
    for path, array in stored.items():
        is_stacked = "repeat/sub/" in path or "pipeline/body/" in path or (path in weights and weights[path].stack)
        stack_shape = array.shape[: array.ndim - rank_at.get(place(path), array.ndim)] if is_stacked else ()
        names = unrolled_paths(path, math.prod(stack_shape), list(stored))
        slices |= dict(zip(names, array.reshape(-1, *array.shape[len(stack_shape) :]), strict=True))
    return slices


def first_weights(program: Program) -> Arrays:
    """The weights that the task names as its first, if any, on the mesh. A process reads only its devices' shards."""
    train, weights = program.task.train, program.weights
    skip = [train.init_skip] if isinstance(train.init_skip, str) else train.init_skip
    if train.init_from is None:
        if skip:
            raise ConfigError("INIT_SKIP names weights to leave out of INIT_FROM, which is not set.")
        return {}
    is_open_model = train.init_from.startswith(hub.PREFIX)
    stored = _read_open_model(train.init_from, program) if is_open_model else read(train.init_from)
    # A model may add weights to a pretrained one, such as a classifier's head. They are taken only if they are there.
    added = getattr(program.task.model, "new_weights", ())
    absent = [pattern for pattern in added if not any(re.search(pattern, name) for name in stored)]
    try:
        matched = matched_slices(stored, weights, [*skip, *absent])
    except re.error as error:
        raise ConfigError(f"INIT_SKIP must hold regular expressions: {error} in {error.pattern!r}.") from None
    count = "the" if len(matched) == len(weights) else f"{len(matched)} of the {len(weights)}"
    _log.info("Taking %s weights from %s", count, train.init_from)
    del stored  # So that each weight's memory is freed as soon as it is on the devices.
    return {
        path: jax.make_array_from_callback(
            weights[path].shape,
            program.state_shardings.weights[path],
            functools.partial(_shard, weights[path], matched.pop(path)),
        )
        for path in list(matched)
    }


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
