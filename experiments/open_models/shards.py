"""A model's safetensors files: either a single one, or shards with an index."""

import glob
import json
import math
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from jax.typing import DTypeLike

from rebec.core import hub, tensor_files
from rebec.core.errors import ConfigError
from rebec.core.stored_arrays import StoredArray
from rebec.core.tensor_files import WHOLE
from rebec.experiments.open_models.config_json import read_json

INDEX = "model.safetensors.index.json"
PATTERNS = (WHOLE, INDEX, "model-*-of-*.safetensors")  # The files that `write` may make.
SHARD_BYTES = 5 * 10**9


def read(source: str) -> dict[str, StoredArray]:
    """Returns the tensors of `hf:NAME` by name. Their files are downloaded if need be, and checked to be whole."""
    config = hub.folder(source, ("config.json",)) / "config.json"
    own_name = read_json(config).get("transformers_weights") if config.exists() else None
    names = [_within_folder(own_name, config)] if own_name else [WHOLE, INDEX]
    folder = hub.folder(source, tuple(map(glob.escape, names)))
    found = next((name for name in names if (folder / name).exists()), "")
    if found.endswith(".safetensors"):
        return tensor_files.read(folder / found)
    if not found.endswith(".safetensors.index.json"):
        raise ConfigError(
            f"{source} has no {own_name or WHOLE}, whole or in shards. Rebec reads no .bin file, since those can run "
            "code: load the model in Transformers and save it again."
        )
    files = _files_in(folder / found)
    folder = hub.folder(source, tuple(map(glob.escape, files)))
    tensors: dict[str, StoredArray] = {}
    for file in files:
        tensors |= tensor_files.read(folder / file)
    return tensors


def _files_in(index: Path) -> list[str]:
    """Returns the shards that an index names."""
    weight_map = read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise ConfigError(f"{index} has no weight_map. Fetch or save the model again.")
    return sorted({_within_folder(file, index) for file in weight_map.values()})


def _within_folder(file: object, named_by: Path) -> str:
    """Returns a file's name, and refuses one that lies outside the model's folder."""
    path = PurePosixPath(str(file))
    if path.is_absolute() or ".." in path.parts:
        raise ConfigError(
            f"{named_by} names {str(path)!r:.200}, which lies outside the model's folder. Move the file into the "
            "folder, and correct that name."
        )
    return str(path)


def write(folder: Path, tensors: Mapping[str, StoredArray], dtype: DTypeLike) -> None:
    """Writes the tensors in `dtype`, as one file or as shards with an index. One tensor is in memory at a time."""
    shards: list[dict[str, StoredArray]] = [{}]
    total_bytes = shard_bytes = 0
    for name, array in tensors.items():
        size = math.prod(array.shape) * tensor_files.written_dtype(array, dtype).itemsize
        if shard_bytes and shard_bytes + size > SHARD_BYTES:
            shards.append({})
            shard_bytes = 0
        shards[-1][name] = array
        shard_bytes += size
        total_bytes += size

    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file = WHOLE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensor_files.write(folder / file, shard, {"format": "pt"}, dtype)
        weight_map |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2))
