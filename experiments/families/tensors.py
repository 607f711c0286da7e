"""Between Transformers' tensors and the weights of an unrolled model."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rebec.core import hub, tensor_files
from rebec.core.errors import ConfigError
from rebec.core.tensor_files import WHOLE
from rebec.experiments.families import configs
from rebec.experiments.families.architectures import EMBEDDING, OUTPUT, Architecture

INDEX, SHARDS = "model.safetensors.index.json", "model-*-of-*.safetensors"
SHARD_BYTES = 5 * 10**9

_BUFFERS = re.compile(r"\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)$")  # Constants that older files hold.
_DEPTH = re.compile(r"(?<=\.)\d+(?=\.)")
_HAS_HEADS = re.compile(r"self_attention/(?!post/b)")


def read(name: str, architecture: Architecture, knobs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The weights of `hf:NAME` by our paths, as views of its files. Tied embeddings are under both of their paths."""
    head_dims = knobs.get("DIMS_PER_HEAD") or knobs["MODEL_DIMS"] // knobs["NUM_HEADS"]
    weights: dict[str, np.ndarray] = {}
    for key, array in _stored(name).items():
        pattern, depth = _DEPTH.sub("{}", key), _DEPTH.findall(key)
        tensor = architecture.tensors.get(pattern) or architecture.tensors.get(architecture.prefix + pattern)
        if tensor is None:  # Under their name, it is reported as a weight that the model lacks.
            weights |= {} if _BUFFERS.search(key) else {key: array}
            continue
        try:
            parts = np.split(array.T if tensor.is_transposed else array, len(tensor.paths), axis=-1)
            for path, x in zip(tensor.paths, parts, strict=True):
                weights[path.format(*depth)] = x.reshape(*x.shape[:-1], -1, head_dims) if _HAS_HEADS.search(path) else x
        except (ValueError, IndexError):
            raise ConfigError(f"{name} has a {key} of shape {list(array.shape)}, against its config.json.") from None
    return weights if knobs["SEPARATE_EMBEDDING"] else weights | _tied(name, weights)


def _tied(name: str, weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A file may hold the one table under either name, or under both."""
    if EMBEDDING in weights and OUTPUT in weights and not np.array_equal(weights[EMBEDDING], weights[OUTPUT].T):
        raise ConfigError(f"{name} has an lm_head of its own. Set tie_word_embeddings to false in its config.json.")
    return {path: weights[twin].T for path, twin in ((OUTPUT, EMBEDDING), (EMBEDDING, OUTPUT)) if twin in weights}


def _stored(name: str) -> dict[str, np.ndarray]:
    folder = hub.folder(name, (WHOLE, INDEX, SHARDS))
    if (folder / WHOLE).exists():
        return tensor_files.read(folder / WHOLE)
    if not (folder / INDEX).exists():
        raise ConfigError(
            f"{name} has no {WHOLE}, whole or in shards. Rebec reads no .bin file, since those can run code: "
            "load the model in Transformers and save it again."
        )
    if not isinstance(homes := configs.read_json(folder / INDEX).get("weight_map"), dict):
        raise ConfigError(f"{folder / INDEX} has no weight_map. Fetch or save the model again.")
    files = sorted(set(map(str, homes.values())))
    return {key: array for file in files for key, array in tensor_files.read(folder / file).items()}


def write(folder: Path, architecture: Architecture, weights: Mapping[str, np.ndarray]) -> None:
    """Writes an unrolled model's weights in float32, and holds a copy of one shard at a time."""
    shards: list[dict[str, list[np.ndarray]]] = [{}]
    total = filled = 0
    for key, parts in _renamed(architecture, weights):
        size = 4 * sum(part.size for part in parts)
        if filled and filled + size > SHARD_BYTES:
            shards.append({})
            filled = 0
        shards[-1][key], filled, total = parts, filled + size, total + size
    count = len(shards)
    files = [WHOLE] if count == 1 else [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    for file, shard in zip(files, shards, strict=True):
        joined = ((key, np.concatenate(parts, axis=-1, dtype=np.float32)) for key, parts in shard.items())
        tensor_files.write(folder / file, joined, {"format": "pt"})
    if count > 1:
        homes = {key: file for file, shard in zip(files, shards, strict=True) for key in shard}
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": homes}, indent=2))


def _renamed(architecture: Architecture, weights: Mapping[str, np.ndarray]) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Each of their tensors, as the views to join along the last axis."""
    left = dict(weights)
    for path in [path for path in left if "/combined_qkv/" in path]:
        separate = [path.replace("combined_qkv", part) for part in ("query", "key", "value")]
        left |= zip(separate, left.pop(path), strict=True)
    if EMBEDDING not in left:
        left[EMBEDDING] = left.pop(OUTPUT).T
    depths = dict.fromkeys(depth for path in left for depth in re.findall(r"x_layers_(\d+)", path))
    for depth in depths:
        for key, tensor in architecture.tensors.items():
            if (paths := [path.format(depth) for path in tensor.paths])[0] in left:
                parts = [left.pop(path) for path in paths]
                parts = [x.reshape(*x.shape[:-2], -1) for x in parts] if _HAS_HEADS.search(paths[0]) else parts
                yield key.format(depth), [x.T if tensor.is_transposed else x for x in parts]
    if left:
        raise ConfigError(f"{architecture.class_name} has no place for {min(left)}. {configs.WAY_OUT}")
