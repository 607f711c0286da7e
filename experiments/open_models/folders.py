"""Writes the folder that Transformers loads: settings, weights and tokenizer."""

import json
from collections.abc import Mapping
from pathlib import Path

from rebec import __version__
from rebec.core.stored_arrays import StoredArray
from rebec.data import chat
from rebec.data.tokenizers import Tokenizer
from rebec.experiments.open_models import sentencepieces, shards, tensors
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

# With any other class, Transformers rebuilds the tokenizer in its own way, and may give other ids than were trained on.
_PLAIN_TOKENIZER = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}


def write(
    folder: Path, model: Match, weights: Mapping[str, StoredArray], tokenizer: Tokenizer | None, dtype: str
) -> None:
    """Writes a model in `dtype`, given its unrolled weights by path."""
    files = _tokenizer_files(tokenizer) if tokenizer else {}
    start_id = tokenizer.start_id if tokenizer else None
    end_id = tokenizer.end_id if tokenizer else None
    stop_ids = chat.stop_ids(tokenizer, in_chat=True) if tokenizer else None

    added = {"bos_token_id": start_id, "eos_token_id": end_id, "dtype": dtype, "rebec_version": __version__}
    files["config.json"] = _as_json(model.config | added)
    generation = json.loads(files.get("generation_config.json", "{}"))
    generation.pop("_from_model_config", None)
    files["generation_config.json"] = _as_json(generation | {"bos_token_id": start_id, "eos_token_id": stop_ids})
    for name, content in files.items():
        (folder / name).write_bytes(content)

    weights = {path: array for path, array in weights.items() if path not in model.family.idle_weights}
    if POSITIONS in weights:
        weights[POSITIONS] = weights[POSITIONS][: model.positions]
    shards.write(folder, tensors.as_tensors(weights, model.family.tensors), dtype)


def _tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    files = dict(tokenizer.files)
    files["tokenizer_config.json"] = _as_json(json.loads(files["tokenizer_config.json"]) | _PLAIN_TOKENIZER)
    if sentencepiece_model := files.pop("tokenizer.model", None):
        files["tokenizer.json"] = _as_json(sentencepieces.as_tokenizer_json(sentencepiece_model))
    return files


def _as_json(content: object) -> bytes:
    return json.dumps(content, indent=2).encode()
