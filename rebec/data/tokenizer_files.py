"""Finds a tokenizer's files, as Transformers lays them out, and reads the settings and chat templates among them."""

import base64
import dataclasses
import functools
import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rebec.core import hub, redaction, tensor_files
from rebec.core.errors import ConfigError, did_you_mean

JSON = "tokenizer.json"
SENTENCEPIECE = "tokenizer.model"
WORDS = "vocab.txt"
BPE_VOCABULARY = "vocab.json"
MERGES = "merges.txt"
CONFIG = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
MODEL_CONFIG = "config.json"
GENERATION = "generation_config.json"
ADVICE = "Give 'bytes', a tokenizer.json, a SentencePiece model, a folder that Transformers has saved, or hf:NAME."

# A folder is read by the first of these that it has.
_VOCABULARIES = (JSON, SENTENCEPIECE, "spiece.model", "sentencepiece.bpe.model", BPE_VOCABULARY, WORDS)
_SETTINGS = (CONFIG, "special_tokens_map.json", "added_tokens.json", MODEL_CONFIG, GENERATION, "chat_template.json")
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_BESIDE = (*_SETTINGS, TEMPLATE, _NAMED_TEMPLATES)
_METADATA_PREFIX = "tokenizer/"  # The prefix of the tokenizer's files in an exported model's metadata.
_MAX_FILE_BYTES = 2**28
# In a folder without a generation_config.json, Transformers looks for its settings in config.json.
_OF_GENERATION = re.compile(
    r"\w*(bos|eos|pad|start)_token_id|do_sample|temperature|(top|min|typical)_[kp]|(max|min)_(length|new_tokens)"
    r"|num_(beams|return_sequences)|early_stopping|(repetition|length)_penalty|no_repeat_ngram_size|bad_words_ids"
    r"|(begin_)?suppress_tokens"
)


@dataclasses.dataclass(frozen=True)
class Saved:
    """The content of a tokenizer's files."""

    kind: str  # The usual name of the vocabulary's file: JSON, SENTENCEPIECE, WORDS or BPE_VOCABULARY.
    content: bytes  # The content of the vocabulary's file.
    beside: tuple[tuple[str, bytes], ...] = ()  # The name and the content of each other file.
    is_named: bool = True  # Whether the vocabulary's own file was named, rather than its folder.
    follows_class: bool = True  # Whether the tokenizer's class may overrule how a tokenizer.json splits text.

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The content of tokenizer_config.json."""
        return self.settings(CONFIG)

    def with_config(self, config: Mapping[str, Any]) -> "Saved":
        """Returns the same files with another tokenizer_config.json."""
        beside = dict(self.beside) | {CONFIG: json.dumps(config).encode()}
        return dataclasses.replace(self, beside=tuple(beside.items()))

    def text(self, name: str) -> str:
        """Returns the text of a file beside the vocabulary, which is empty if there is no such file."""
        return dict(self.beside).get(name, b"").decode("utf-8-sig")

    def settings(self, name: str) -> dict[str, Any]:
        """Returns the object in a JSON file. It leaves out secrets, since Transformers may have saved a Hub token."""
        try:
            settings = json.loads(dict(self.beside).get(name, b"{}"))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name} is not JSON: {error}") from None
        if not isinstance(settings, dict):
            raise ValueError(f"{name} must hold a JSON object")
        return {key: value for key, value in settings.items() if _is_harmless(key, value)}

    def model_ids(self) -> dict[str, Any]:
        """Returns the ids that the model's config.json gives its special tokens, such as `pad_token_id`."""
        model = self.settings(MODEL_CONFIG)
        return {key: value for key, value in model.items() if key.endswith("_token_id") and _holds_ids(value)}

    def generation(self) -> dict[str, Any]:
        """Returns the model's settings for generating text."""
        if GENERATION in dict(self.beside):
            return self.settings(GENERATION)
        model = self.settings(MODEL_CONFIG)
        return {key: value for key, value in model.items() if _OF_GENERATION.fullmatch(key) and value is not None}

    def generation_file(self) -> bytes:
        """Returns `generation` as a file, which is the original one unless something had to be left out of that."""
        original = dict(self.beside).get(GENERATION)
        settings = self.generation()
        return original if original and json.loads(original) == settings else json.dumps(settings).encode()

    def chat_templates(self) -> dict[str, str]:
        """Returns the chat templates by name. Those in files of their own replace those in the settings."""
        in_files = {Path(name).stem: self.text(name) for name, _ in self.beside if Path(name).match(_NAMED_TEMPLATES)}
        if default := self.text(TEMPLATE):
            return in_files | {"default": default}
        listed = self.config.get("chat_template") or self.settings("chat_template.json").get("chat_template") or {}
        if isinstance(listed, str):
            listed = {"default": listed}
        if isinstance(listed, list):
            listed = {entry["name"]: entry["template"] for entry in listed}
        return listed | in_files


def find(name: str) -> tuple[Path, bool]:
    """Returns the file with the vocabulary that `name` leads to, and whether `name` is that file's own path."""
    path = folder_of(name) if name.startswith(hub.PREFIX) else Path(name).expanduser()
    if path.is_file():
        return path, True
    if not path.is_dir():
        guess = did_you_mean(path.name, {"bytes", *(sibling.name for sibling in path.parent.glob("*"))})
        raise ConfigError(f"TOKENIZER={name!r} leads to no tokenizer.{guess} {ADVICE}")
    file = vocabulary_in(path)
    if file is None:
        raise ConfigError(
            f"TOKENIZER={name!r} leads to no tokenizer: it has none of {', '.join(_VOCABULARIES)}. If it has another "
            "kind, such as tekken.json, load that with Transformers' AutoTokenizer and save it again."
        )
    return file, False


def read(file: Path, is_named: bool) -> Saved:
    """Reads a vocabulary's file and the files beside it, or the files that are packed in an export's header."""
    if file.suffix == ".safetensors":
        return _unpacked(tensor_files.metadata(file))
    kind = _kind_of(file.name)
    patterns = (*_BESIDE, MERGES) if kind == BPE_VOCABULARY else _BESIDE
    paths = [path for pattern in patterns for path in sorted(file.parent.glob(pattern)) if path.is_file()]
    for path in (file, *paths):
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"{path.name} is over the limit of {_MAX_FILE_BYTES >> 20} MiB")
    beside = tuple((path.relative_to(file.parent).as_posix(), path.read_bytes()) for path in paths)
    content = file.read_bytes()
    if kind != SENTENCEPIECE:
        content = content.decode("utf-8-sig").encode()
    return Saved(kind, content, beside, is_named)


def folder_of(model: str) -> Path:
    """Returns a local folder with the tokenizer of `hf:NAME`. Older formats are fetched only if they are needed."""
    folder = hub.folder(model, (JSON, *_BESIDE))
    return folder if (folder / JSON).is_file() else hub.folder(model, (*_VOCABULARIES, MERGES, *_BESIDE))


def vocabulary_in(folder: Path) -> Path | None:
    """Returns the file from which Transformers would read the folder's vocabulary, or None if there is none."""
    return next((folder / name for name in _VOCABULARIES if (folder / name).is_file()), None)


def packed(files: Mapping[str, bytes]) -> dict[str, str]:
    """Returns a tokenizer's files as text for the header of a safetensors file, from which `read` can read them."""
    return {
        _METADATA_PREFIX + name: base64.b64encode(zlib.compress(content)).decode() for name, content in files.items()
    }


def _unpacked(metadata: Mapping[str, str]) -> Saved:
    files = {
        key.removeprefix(_METADATA_PREFIX): zlib.decompressobj().decompress(base64.b64decode(text), _MAX_FILE_BYTES)
        for key, text in metadata.items()
        if key.startswith(_METADATA_PREFIX)
    }
    name = next((name for name in _VOCABULARIES if name in files), None)
    if name is None:
        raise ValueError("its metadata holds none")
    return Saved(_kind_of(name), files.pop(name), tuple(sorted(files.items())))


def _kind_of(file_name: str) -> str:
    if file_name in (WORDS, BPE_VOCABULARY):
        return file_name
    return JSON if file_name.lower().endswith(".json") else SENTENCEPIECE


def _holds_ids(value: object) -> bool:
    ids = value if isinstance(value, list) else [value]
    return bool(ids) and all(isinstance(index, int) for index in ids)


def _is_harmless(key: str, value: object) -> bool:
    if not isinstance(value, str | dict) or key in ("chat_template", "added_tokens_decoder", "extra_special_tokens"):
        return True
    is_special_token = key.endswith("_token") and not re.search(r"(auth|hf|hub|access|api)_token$", key)
    return is_special_token or not redaction.is_in_flag(key, json.dumps(value))
