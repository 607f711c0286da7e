"""Writes the folder that Transformers loads: settings, weights and tokenizer."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rebec import __version__
from rebec.core import tensor_files
from rebec.data.tokenizers import Tokenizer
from rebec.experiments.families import sentencepieces, tensors
from rebec.experiments.families.architectures import POSITIONS, Architecture

# The files of another model that Transformers would read beside ours, or in their place.
PATTERNS = (
    *(tensor_files.WHOLE, tensors.INDEX, tensors.SHARDS, "generation_config.json", "chat_template.jinja"),
    *("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)
_MARK = "rebec_version"


def write(
    folder: Path,
    architecture: Architecture,
    config: Mapping[str, Any],
    weights: Mapping[str, np.ndarray],
    tokenizer: Tokenizer | None,
) -> None:
    files = dict(tokenizer.files) if tokenizer else {}
    generation = json.loads(files.get("generation_config.json", "{}"))
    generation.pop("_from_model_config", None)
    ids = {"bos_token_id": tokenizer and tokenizer.start_id, "eos_token_id": tokenizer and tokenizer.end_id}
    generation |= ids | {"eos_token_id": tokenizer and tokenizer.stop_ids(in_chat=True)}
    config = {**config, **ids, "dtype": "float32", _MARK: __version__}
    contents: dict[str, Any] = {"config.json": config, "generation_config.json": generation}
    if tokenizer:  # Any other class rebuilds the tokenizer in its own way, and may give other ids than were trained on.
        plain = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
        contents["tokenizer_config.json"] = json.loads(files["tokenizer_config.json"]) | plain
    if model := files.pop("tokenizer.model", None):
        contents["tokenizer.json"] = sentencepieces.as_tokenizer_json(model)
    files |= {name: json.dumps(content, indent=2).encode() for name, content in contents.items()}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    if POSITIONS in weights:  # The rows past those that were trained are noise.
        weights = {**weights, POSITIONS: weights[POSITIONS][: config["n_positions"]]}
    tensors.write(folder, architecture, weights)
