"""Tokenizers: a vocabulary, the roles of its special tokens, and its chat template."""

import base64
import functools
import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rebec.core import hub, redaction, tensor_files
from rebec.core.errors import ConfigError, did_you_mean
from rebec.data import chat, vocabularies

BYTES = "bytes"

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model")
_SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json", "config.json", "generation_config.json")
_TEMPLATE_FILE = "chat_template.jinja"
_SIDE_FILES = (*_SETTINGS_FILES, _TEMPLATE_FILE)  # The files that may lie beside the vocabulary.
_ALL_FILES = (*_VOCABULARY_FILES, *_SIDE_FILES)
_METADATA_PREFIX = "tokenizer/"  # The prefix of the tokenizer's files in an exported model's metadata.
_MAX_FILE_BYTES = 2**28
# For each role, the names by which its token is recognised if no settings name it.
_USUAL_NAMES = {
    "eos_token": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<EOS>", "<|eos|>", "[SEP]"),
    "bos_token": ("<|begin_of_text|>", "<|startoftext|>", "<s>", "<bos>", "[BOS]", "<BOS>", "<|bos|>", "[CLS]"),
    "mask_token": ("[MASK]", "<mask>"),
}


class Tokenizer:
    """Turns text into token ids, and ids back into text. `load` returns one.

        tokenizer = tokenizers.load("bytes")
        tokenizer.decode(tokenizer.encode("Hello"))  # "Hello"

    `files` holds the tokenizer's files as Transformers lays them out. A folder of them loads as the same tokenizer.
    """

    vocab_size: int
    end_id: int

    def __init__(self, vocabulary: vocabularies.Vocabulary, side_files: Mapping[str, bytes]) -> None:
        self.vocabulary = vocabulary
        side_files = {name: _without_credentials(name, content) for name, content in side_files.items()}
        special_tokens, config, model, generation = (
            _settings(name, side_files.get(name, b"{}")) for name in _SETTINGS_FILES
        )
        settings = special_tokens | config
        self.named_tokens = _named_tokens(vocabulary, settings, model)
        for role in _USUAL_NAMES:
            if role in self.named_tokens:
                vocabulary.add_special(self.named_tokens[role])

        self.vocab_size = vocabulary.size
        self.is_bytes = isinstance(vocabulary, vocabularies.Bytes)
        self.end_id = vocabulary.special[self.named_tokens["eos_token"]]
        listed = generation.get("eos_token_id")  # A model may list several end tokens. Training uses `end_id`.
        self.end_ids = [self.end_id, *map(int, np.ravel([] if listed is None else listed))]
        self.start_id: int = vocabulary.special[self.named_tokens.get("bos_token", self.named_tokens["eos_token"])]
        self.mask_id: int | None = vocabulary.special.get(self.named_tokens.get("mask_token", ""))

        template = _chat_template(vocabulary, settings.pop("chat_template", None), side_files)
        self.chat_templates: Mapping[str, str] = {"default": template}

        # Without a `tokenizer_class`, Transformers would rebuild the tokenizer as the class that goes with the model.
        kind = "PreTrainedTokenizerFast" if vocabulary.file_name.endswith(".json") else "LlamaTokenizer"
        settings = {"tokenizer_class": kind} | settings | self.named_tokens
        self.main_file = vocabulary.file_name
        self.files: dict[str, bytes] = {
            vocabulary.file_name: vocabulary.content,
            "tokenizer_config.json": json.dumps(settings, indent=1, sort_keys=True).encode(),
            _TEMPLATE_FILE: template.encode(),
            **{name: content for name, content in side_files.items() if name == "generation_config.json"},
        }
        identity = json.dumps([self.named_tokens, template], sort_keys=True).encode()
        self.fingerprint = hashlib.sha256(vocabulary.content + identity).hexdigest()

    def encode(self, text: str) -> np.ndarray:
        """Returns the ids of a text, without adding any special token."""
        return self.vocabulary.encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of some ids. It skips special tokens, and the ids that only pad a model's vocabulary."""
        return self.vocabulary.decode([int(index) for index in ids if index < self.vocab_size])

    def decode_after(self, before: Sequence[int], ids: Sequence[int]) -> str:
        """Returns the text that `ids` add after `before`. Decoded alone, they could lose a leading space."""
        start = self.decode(before)
        whole = self.decode([*before, *ids])
        return whole.removeprefix(start) if whole.startswith(start) else self.decode(ids)

    def prompt(self, text: str) -> np.ndarray:
        """Returns the ids that precede a completion, in training and in decoding. They are never empty."""
        ids = self.encode(text)
        return np.insert(ids, 0, self.start_id) if self.vocabulary.starts_texts or not len(ids) else ids

    @functools.cached_property
    def needed_ids(self) -> int:
        """The smallest vocabulary size for a model, which may lack trailing special tokens such as padding."""
        optional = set(self.vocabulary.special.values()) - {self.start_id, self.end_id}
        return 1 + next(index for index in reversed(range(self.vocab_size)) if index not in optional)


def load(name: str | os.PathLike[str]) -> Tokenizer:
    """Returns the tokenizer that a value of TOKENIZER names.

    That is "bytes", a tokenizer.json, a SentencePiece model, a folder that holds either, an export or `hf:NAME`:

        tokenizer = tokenizers.load("hf:openai-community/gpt2")
    """
    name = os.fspath(name)
    if name == BYTES:
        return Tokenizer(vocabularies.Bytes(), {})
    is_on_hub = name.startswith(hub.PREFIX)
    path = hub.folder(name, _ALL_FILES) if is_on_hub else Path(name).expanduser()
    candidates = [path / file_name for file_name in _VOCABULARY_FILES]
    file = next(filter(Path.is_file, candidates), path)
    advice = "Give 'bytes', a tokenizer.json, a SentencePiece model or hf:NAME."
    if path.is_dir() and file == path:
        raise ConfigError(
            f"TOKENIZER={name!r} leads to no tokenizer: it has none of {', '.join(_VOCABULARY_FILES)}. If it has a "
            "vocab.json or a vocab.txt, load that with Transformers' AutoTokenizer and save it again."
        )
    if not file.is_file():
        guess = did_you_mean(path.name, {BYTES, *(sibling.name for sibling in path.parent.glob("*"))})
        raise ConfigError(f"TOKENIZER={name!r} leads to no tokenizer.{guess} {advice}")
    if is_on_hub and (path / _TEMPLATE_FILE).is_file():
        chat.check_syntax(path / _TEMPLATE_FILE)  # A run on plain text would pass any damage on to its export.
    try:
        if file.suffix == ".safetensors":
            return _from_metadata(tensor_files.metadata(file))
        if file.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_FILE_BYTES >> 20} MiB")
        side_paths = filter(Path.is_file, map(file.with_name, _SIDE_FILES))
        side_files = tuple((side.name, side.read_bytes()) for side in side_paths)
        return _parsed(file.suffix.lower(), file.read_bytes(), side_files)
    except Exception as error:  # The `tokenizers` library raises plain Exceptions.
        cause = str(error).splitlines()[0][:200].strip(". ") if str(error) else type(error).__name__
        raise ConfigError(f"{file}, with the settings beside it, is no tokenizer: {cause}. {advice}") from None


def is_in(model: str) -> bool:
    """Returns whether `model`, given as `hf:NAME`, has a tokenizer that `load` can read. This downloads its files."""
    folder = hub.folder(model, _ALL_FILES)
    return any((folder / name).is_file() for name in _VOCABULARY_FILES)


def as_metadata(tokenizer: Tokenizer) -> dict[str, str]:
    """Returns a tokenizer's files as text for the header of a safetensors file, from which `load` can read them."""
    return {
        _METADATA_PREFIX + name: base64.b64encode(zlib.compress(content)).decode()
        for name, content in tokenizer.files.items()
    }


def _from_metadata(metadata: Mapping[str, str]) -> Tokenizer:
    files = {
        key.removeprefix(_METADATA_PREFIX): zlib.decompressobj().decompress(base64.b64decode(text), _MAX_FILE_BYTES)
        for key, text in metadata.items()
        if key.startswith(_METADATA_PREFIX)
    }
    name = next((name for name in _VOCABULARY_FILES if name in files), None)
    if name is None:
        raise ValueError("its metadata holds none")
    return _parsed(Path(name).suffix, files.pop(name), tuple(sorted(files.items())))


@functools.lru_cache(maxsize=2)  # Every input of a job loads the same tokenizer.
def _parsed(suffix: str, content: bytes, side_files: tuple[tuple[str, bytes], ...]) -> Tokenizer:
    as_bytes = vocabularies.Bytes()
    if content == as_bytes.content:
        return Tokenizer(as_bytes, dict(side_files))
    if suffix == ".json":
        return Tokenizer(vocabularies.TokenizerJson(content.decode("utf-8-sig").encode()), dict(side_files))
    return Tokenizer(vocabularies.SentencePiece(content), dict(side_files))


def _settings(name: str, content: bytes) -> dict[str, Any]:
    try:
        settings = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{name} must hold a JSON object")
    return settings


def _without_credentials(name: str, content: bytes) -> bytes:
    """Removes secrets from settings. Transformers saves the arguments of a load, which may hold a Hub token."""
    if name not in _SETTINGS_FILES:
        return content
    settings = _settings(name, content)

    def is_harmless(key: str, value: object) -> bool:
        if not isinstance(value, str | dict):
            return True
        is_special_token = key.endswith("_token") and not re.search(r"(auth|hf|hub|access|api)_token$", key)
        return is_special_token or key == "chat_template" or not redaction.is_in_flag(key, json.dumps(value))

    kept = {key: value for key, value in settings.items() if is_harmless(key, value)}
    return content if kept == settings else json.dumps(kept, indent=1).encode()


def _chat_template(
    vocabulary: vocabularies.Vocabulary, in_settings: str | list[dict[str, str]] | None, side_files: Mapping[str, bytes]
) -> str:
    """Returns the template in chat_template.jinja, or else the template in the settings, or else a plain template."""
    if isinstance(in_settings, list):
        in_settings = {entry["name"]: entry["template"] for entry in in_settings}.get("default")
    in_file = side_files.get(_TEMPLATE_FILE, b"").decode("utf-8-sig")
    start = "{{ bos_token or eos_token }}" if vocabulary.starts_texts else ""
    return in_file or in_settings or start + chat.PLAIN_TEMPLATE


def _named_tokens(
    vocabulary: vocabularies.Vocabulary, settings: Mapping[str, Any], model: Mapping[str, Any]
) -> dict[str, str]:
    """Returns the special token for each role, such as "eos_token".

    The tokenizer's `settings` win over the ids in `model`, the content of config.json, and both over the vocabulary.
    """
    tokens = {"eos_token": "<|endoftext|>"}
    for role, names in _USUAL_NAMES.items():
        if present := [name for name in names if name in vocabulary.special]:
            tokens[role] = present[0]
    tokens |= vocabulary.roles
    for role in _USUAL_NAMES:
        index = model.get(f"{role}_id")
        if isinstance(index, int) and 0 <= index < vocabulary.size:
            tokens[role] = vocabulary.token(index)
    for role, token in settings.items():
        if role.endswith("_token") and isinstance(token, str | dict):
            tokens[role] = token if isinstance(token, str) else token["content"]
    return tokens
