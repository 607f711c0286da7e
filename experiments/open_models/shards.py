"""A model's safetensors files: either a single one, or shards with an index."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from rebec.core import hub, tensor_files
from rebec.core.errors import ConfigError
from rebec.core.tensor_files import WHOLE
from rebec.experiments.open_models.config_json import read_json

INDEX = "model.safetensors.index.json"
PATTERNS = (WHOLE, INDEX, "model-*-of-*.safetensors")
SHARD_BYTES = 5 * 10**9

_FLOAT32_BYTES = 4


def read(source: str) -> dict[str, np.ndarray]:
    """Returns the tensors of `hf:NAME` as views of its files, which are downloaded if need be."""
    folder = hub.folder(source, PATTERNS)
    if (folder / WHOLE).exists():
        return tensor_files.read(folder / WHOLE)
    if not (folder / INDEX).exists():
        raise ConfigError(
            f"{source} has no {WHOLE}, whole or in shards. Rebec reads no .bin file, since those can run code: "
            "load the model in Transformers and save it again."
        )
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise ConfigError(f"{folder / INDEX} has no weight_map. Fetch or save the model again.")
    tensors: dict[str, np.ndarray] = {}
    for file in sorted(set(map(str, weight_map.values()))):
        tensors |= tensor_files.read(folder / file)
    return tensors


def write(folder: Path, tensors: Iterable[tuple[str, list[np.ndarray]]]) -> None:
    """Writes each tensor in float32, with its parts joined along the last axis. One shard is copied at a time."""
    shards: list[dict[str, list[np.ndarray]]] = [{}]
    total_bytes = shard_bytes = 0
    for name, parts in tensors:
        size = _FLOAT32_BYTES * sum(part.size for part in parts)
        if shard_bytes and shard_bytes + size > SHARD_BYTES:
            shards.append({})
            shard_bytes = 0
        shards[-1][name] = parts
        shard_bytes += size
        total_bytes += size

    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file = WHOLE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        joined = ((name, np.concatenate(parts, axis=-1, dtype=np.float32)) for name, parts in shard.items())
        tensor_files.write(folder / file, joined, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2))
