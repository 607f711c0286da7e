"""Initial weights from elsewhere: a run, a safetensors file or a Pax checkpoint, in any of the three stacked forms."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from rebec.layers.errors import ConfigError
from rebec.layers.weights import Weight, place, unrolled_paths
from rebec.trainer import checkpoints, pax_checkpoints
from rebec.trainer.program import Program

_NAMES_SHOWN = 5

_log = logging.getLogger(__name__)


def read(source: str) -> dict[str, np.ndarray]:
    """The weights at a path, by parameter path. No format that is read here can hold code."""
    path = Path(source).expanduser()
    if not path.exists():
        raise ConfigError(f"INIT_FROM={source!r} does not exist. Name a run, a Pax checkpoint or a .safetensors file.")
    path = path / "model.safetensors" if (path / "model.safetensors").exists() else path
    if path.is_file():
        try:
            with safetensors.safe_open(path, "numpy") as file:
                return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise ConfigError(f"INIT_FROM={source!r} is not a whole safetensors file: {error}.") from None
    if (path / "manifest").is_dir():
        return checkpoints.Checkpoint(path.resolve()).weights_on_host()
    if (path / "experiment").is_dir():
        return checkpoints.read_newest(path / "checkpoints", None, checkpoints.Checkpoint.weights_on_host)[1]
    return pax_checkpoints.read(path)


def restack(
    stored: Mapping[str, np.ndarray], weights: Mapping[str, Weight], skip: Sequence[str] = ()
) -> dict[str, Any]:
    """The stored arrays as this model stacks its layers. Raises, with names, unless all match or are skipped."""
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

    def stacked(weight: Weight) -> np.ndarray:
        parts = [slices[name] for name in weight.unrolled_paths]
        return np.asarray(np.stack(parts).reshape(weight.shape) if weight.stack else parts[0], weight.hparams.dtype)

    return {path: stacked(weight) for path, weight in wanted.items()}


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


def first_weights(program: Program) -> dict[str, Any]:
    """Reads and checks the weights that the task names as its first, if any."""
    train, weights = program.task.train, program.weights
    skip = [train.init_skip] if isinstance(train.init_skip, str) else train.init_skip
    if train.init_from is None:
        if skip:
            raise ConfigError("INIT_SKIP names weights to leave out of INIT_FROM, which is not set.")
        return {}
    try:
        arrays = restack(read(train.init_from), weights, skip)
    except re.error as error:
        raise ConfigError(f"INIT_SKIP must hold regular expressions: {error} in {error.pattern!r}.") from None
    taken = f"{len(arrays)} of the {len(weights)} weights from {train.init_from}"
    _log.info("Taking %s. Weights only: the step count and the optimizer start afresh.", taken)
    return arrays


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
