"""Tensor tables, and the conversion between Transformers' tensors and the weights of an unrolled model."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from rebec.core.errors import ConfigError
from rebec.experiments.open_models.config_json import EXPORT_ADVICE

EMBEDDING = "lm/embedding_lookup/emb_var"
OUTPUT = "lm/softmax/logits_ffn/linear/w"
POSITIONS = "lm/position_emb/emb_var"
LAYER = "lm/transformer/x_layers_{}"

_BUFFERS = re.compile(r"\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)$")  # Older files hold these constants.
_LAYER_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")


class Tensor(NamedTuple):
    """Says how one of Transformers' tensors is made from Rebec's weights."""

    paths: tuple[str, ...]  # The tensor holds these weights side by side, along their last axis.
    is_transposed: bool = False
    has_heads: bool = False  # The weights end in the axes [heads, head_dims], which the tensor flattens into one.


def norm(name: str, path: str) -> dict[str, Tensor]:
    """Returns the Tensors, by name, of the norm that Transformers calls `name` and Rebec keeps at `path`."""
    return {
        f"{name}.weight": Tensor((f"{path}/scale",)),
        f"{name}.bias": Tensor((f"{path}/bias",)),
    }


def feed_forward(name: str, child: str, is_transposed: bool = False) -> dict[str, Tensor]:
    """Returns the Tensors, by name, of the dense layer that Transformers calls `name` and Rebec `child`."""
    path = f"{LAYER}/ff_layer/{child}"
    return {
        f"{name}.weight": Tensor((f"{path}/linear/w",), is_transposed),
        f"{name}.bias": Tensor((f"{path}/bias/b",)),
    }


def attention(name: str, *children: str, is_transposed: bool = False) -> dict[str, Tensor]:
    """Returns the Tensors, by name, of Transformers' projection `name`, which joins Rebec's `children`."""
    paths = [f"{LAYER}/self_attention/{child}" for child in children]
    is_output = children == ("post",)  # Its bias is added after the heads are summed.
    return {
        f"{name}.weight": Tensor(tuple(f"{path}/w" for path in paths), is_transposed, has_heads=True),
        f"{name}.bias": Tensor(tuple(f"{path}/b" for path in paths), has_heads=not is_output),
    }


def as_weights(
    source: str, stored: Mapping[str, np.ndarray], table: Mapping[str, Tensor], base_prefix: str, head_dims: int
) -> dict[str, np.ndarray]:
    """Converts Transformers' `stored` tensors to views by the paths of Rebec's weights, as `table` maps them.

    A stored name may lack `base_prefix`. `source` names the model in errors.
    """
    weights: dict[str, np.ndarray] = {}
    for name, array in stored.items():
        pattern = _LAYER_INDEX.sub("{}", name)
        tensor = table.get(pattern) or table.get(base_prefix + pattern)
        if tensor is None:
            if not _BUFFERS.search(name):
                weights[name] = array  # The caller will report it as a weight that the model lacks.
            continue
        try:
            parts = _split(tensor, array, head_dims)
            for path, part in zip(tensor.paths, parts, strict=True):
                weights[path.format(*_LAYER_INDEX.findall(name))] = part
        except (ValueError, IndexError):
            raise ConfigError(f"{source} has a {name} of shape {list(array.shape)}, against its config.json.") from None
    return weights


def as_tensors(
    weights: Mapping[str, np.ndarray], table: Mapping[str, Tensor]
) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Yields the name of each of Transformers' tensors, with the views to join along the last axis."""
    remaining = _with_separate_qkv(weights)
    if EMBEDDING not in remaining:  # Rebec keeps a tied embedding in its softmax.
        remaining[EMBEDDING] = remaining.pop(OUTPUT).T
    layer_indices = dict.fromkeys(index for path in remaining for index in re.findall(r"x_layers_(\d+)", path))
    for index in layer_indices:
        for name, tensor in table.items():
            paths = [path.format(index) for path in tensor.paths]
            if paths[0] in remaining:
                yield name.format(index), [_as_part(tensor, remaining.pop(path)) for path in paths]
    if remaining:
        raise ConfigError(f"Transformers' model has no place for {min(remaining)}. {EXPORT_ADVICE}")


def _split(tensor: Tensor, array: np.ndarray, head_dims: int) -> list[np.ndarray]:
    if tensor.is_transposed:
        array = array.T
    parts = np.split(array, len(tensor.paths), axis=-1)
    if tensor.has_heads:
        parts = [part.reshape(*part.shape[:-1], -1, head_dims) for part in parts]
    return parts


def _as_part(tensor: Tensor, weight: np.ndarray) -> np.ndarray:
    if tensor.has_heads:
        weight = weight.reshape(*weight.shape[:-2], -1)
    return weight.T if tensor.is_transposed else weight


def _with_separate_qkv(weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the weights with each fused projection of queries, keys and values replaced by its three parts."""
    separate = dict(weights)
    for path in weights:
        if "/combined_qkv/" in path:
            paths = [path.replace("combined_qkv", part) for part in ("query", "key", "value")]
            separate.update(zip(paths, separate.pop(path), strict=True))
    return separate
