"""Writes the folder that Transformers loads: settings, weights and tokenizer."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rebec.trainer.data.tokenizers import Tokenizer
from rebec.trainer.open_models import sentencepieces, tensors
from rebec.trainer.open_models.architectures import Architecture

# The files of another model that Transformers would read beside ours, or in their place.
PATTERNS = (
    *(tensors.WHOLE, tensors.INDEX, tensors.SHARDS, "generation_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)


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
    generation |= ids | {"eos_token_id": tokenizer and tokenizer.end_ids}
    contents = {"config.json": {**config, **ids, "dtype": "float32"}, "generation_config.json": generation}
    if model := files.pop("tokenizer.model", None):
        settings = json.loads(files["tokenizer_config.json"]) | {"tokenizer_class": "PreTrainedTokenizerFast"}
        contents |= {"tokenizer.json": sentencepieces.as_tokenizer_json(model), "tokenizer_config.json": settings}
    files |= {name: json.dumps(content, indent=2).encode() for name, content in contents.items()}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    tensors.write(folder, architecture, weights)
