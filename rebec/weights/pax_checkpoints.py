"""Reads the weights of Pax's two checkpoint formats, without Pax and without running anything that they hold."""

import ast
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from flax import serialization, traverse_util

from rebec.core.errors import ConfigError


def read(path: Path) -> dict[str, np.ndarray]:
    """Returns the weights of a Pax checkpoint, by path.

    `path` is a run or its `checkpoints` folder, whose newest step is read, or else one step or that step's `state`.
    """
    steps = [*path.glob("checkpoint_*"), *path.glob("checkpoints/checkpoint_*")]
    steps = [step for step in steps if re.fullmatch(r"checkpoint_\d+", step.name)]
    step = max(steps, key=lambda step: int(step.name.split("_")[1]), default=path)
    state = step / "state" if (step / "state").is_dir() else step
    try:
        if arrays := sorted(state.glob("mdl_vars.*")):
            return _read_zarr(arrays, state.parent / "metadata" / "metadata")
        if (state / "checkpoint").is_file():
            return _read_msgpack(state / "checkpoint")
    except (OSError, ValueError, KeyError, TypeError, SyntaxError) as error:
        raise ConfigError(f"The Pax checkpoint {step} is damaged: {str(error).split(' [')[0]}. Name another.") from None
    raise ConfigError(
        f"INIT_FROM='{path}' holds no checkpoint. Name a run, a .safetensors file, or a Pax checkpoint in the zarr or "
        "msgpack format (not OCDBT)."
    )


def _read_zarr(folders: list[Path], metadata_file: Path) -> dict[str, np.ndarray]:
    """Reads the format of runs with a mesh: one array for each variable, padded so that the mesh divides it."""
    import tensorstore

    metadata = json.loads(metadata_file.read_text()) if metadata_file.exists() else {}
    described = traverse_util.flatten_dict(metadata.get("train_state_metadata", {}), sep=".")
    weights = {}
    for folder in folders:
        spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(folder)}, "fill_missing_data_reads": False}
        array = tensorstore.open(spec, read=True).result().read().result()
        unpadded = described.get(f"{folder.name}.unpadded_shape", array.shape)
        path = "/".join(folder.name.split(".")[2:])  # The name starts with "mdl_vars" and the collection.
        weights[path] = array[tuple(slice(size) for size in unpadded)]
    return weights


def _read_msgpack(file: Path) -> dict[str, np.ndarray]:
    """Reads the format of pmap runs: a flat list of arrays, the step and then the weights, with their tree as text."""
    content: Any = serialization.msgpack_restore(file.read_bytes())
    tree = content["str_pytree_state"]
    # The first dict in the text holds the variables, with a * for each array. It ends where its braces balance.
    start = tree.index("{")
    depth = np.cumsum([(character == "{") - (character == "}") for character in tree[start:]])
    end = start + depth.argmin() + 1
    variables = ast.literal_eval(tree[start:end].replace("*", "0"))
    paths = ["/".join(path[1:]) for path in traverse_util.flatten_dict(variables)]
    return dict(zip(paths, content["flattened_state"][1 : 1 + len(paths)], strict=True))
