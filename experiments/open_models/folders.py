"""Writes the folder that Transformers loads: settings, weights and tokenizer."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rebec import __version__
from rebec.core.stored_arrays import StoredArray
from rebec.data import chat
from rebec.data.tokenizers import Tokenizer
from rebec.experiments.open_models import shards, tensors
from rebec.experiments.open_models.matching import Match
from rebec.experiments.open_models.tensors import POSITIONS

# If another model has left such files in the folder, Transformers would read them with the export, or in its place.
PATTERNS = (
    *shards.PATTERNS,
    "generation_config.json",
    "chat_template.jinja",
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)


def write(
    folder: Path, model: Match, weights: Mapping[str, StoredArray], tokenizer: Tokenizer | None, dtype: str
) -> None:
    """Writes a model in `dtype`, given its unrolled weights by path."""
    config = model.config | {"dtype": dtype, "rebec_version": __version__}
    files: dict[str, bytes] = {}
    generation: dict[str, object] = {"bos_token_id": None, "eos_token_id": None}
    if tokenizer:
        files = tokenizer.files_for_export(model.family.model_type)
        config |= _token_ids(tokenizer, config)
        generation = {"bos_token_id": tokenizer.start_id} | tokenizer.generation
        generation["eos_token_id"] = chat.stop_ids(tokenizer, in_chat=True)
        generation.pop("_from_model_config", None)
    else:
        config |= generation  # Transformers' defaults would name two ids that mean nothing here.
    files |= {"config.json": _as_json(config), "generation_config.json": _as_json(generation)}
    for name, content in files.items():
        (folder / name).write_bytes(content)

    weights = {path: array for path, array in weights.items() if path not in model.family.idle_weights}
    if POSITIONS in weights:
        weights[POSITIONS] = weights[POSITIONS][: model.positions]
    shards.write(folder, tensors.as_tensors(weights, model.family.tensors), dtype)


def _token_ids(tokenizer: Tokenizer, config: Mapping[str, Any]) -> dict[str, object]:
    """Returns the ids of special tokens for config.json, with those that the tokenizer's own model had there."""
    ids: dict[str, object] = {"bos_token_id": tokenizer.start_id, "eos_token_id": tokenizer.end_id}
    for key, value in tokenizer.model_ids.items():
        if config.get(key) is None and np.max(value) < config["vocab_size"]:
            ids[key] = value
    return ids


def _as_json(content: object) -> bytes:
    return json.dumps(content, indent=2).encode()
