"""Tokenizers: a vocabulary, the roles of its special tokens, and its chat template."""

import base64
import contextlib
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
_METADATA_PREFIX = "tokenizer/"  # Of the files that an exported model.safetensors holds.
_MAX_FILE_BYTES = 2**28
# For each role, the names that give a token that role where no settings do.
_USUAL_NAMES = {
    "eos_token": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<EOS>", "<|eos|>", "[SEP]"),
    "bos_token": ("<|begin_of_text|>", "<|startoftext|>", "<s>", "<bos>", "[BOS]", "<BOS>", "<|bos|>", "[CLS]"),
    "mask_token": ("[MASK]", "<mask>"),
}


class Tokenizer:
    """`files` is the tokenizer as Transformers lays it out. A folder of them loads as the same tokenizer."""

    vocab_size: int
    end_id: int

    def __init__(self, vocabulary: vocabularies.Vocabulary, beside: Mapping[str, bytes]) -> None:
        self._vocabulary = vocabulary
        beside = {name: _without_credentials(name, content) for name, content in beside.items()}
        special_tokens, own, model, generation = (_settings(name, beside.get(name, b"{}")) for name in _SETTINGS_FILES)
        settings = special_tokens | own
        self._tokens = _named_tokens(vocabulary, settings, model)
        for role in filter(self._tokens.__contains__, _USUAL_NAMES):
            vocabulary.add_special(self._tokens[role])

        self.vocab_size, self.is_bytes = vocabulary.size, isinstance(vocabulary, vocabularies.Bytes)
        self.end_id = vocabulary.special[self._tokens["eos_token"]]
        listed = generation.get("eos_token_id")  # A model may have several end tokens. Training teaches it ours.
        self._end_ids = [self.end_id, *map(int, np.ravel([] if listed is None else listed))]
        self.start_id: int = vocabulary.special[self._tokens.get("bos_token", self._tokens["eos_token"])]
        self.mask_id: int | None = vocabulary.special.get(self._tokens.get("mask_token", ""))

        template = settings.pop("chat_template", None)
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}.get("default")
        start = "{{ bos_token or eos_token }}" * vocabulary.starts_texts
        self._template = beside.get(_TEMPLATE_FILE, b"").decode("utf-8-sig") or template or start + chat.PLAIN_TEMPLATE

        # Without a class of its own, Transformers would take the model's, and rebuild the tokenizer in that one's way.
        kind = "PreTrainedTokenizerFast" if vocabulary.file_name.endswith(".json") else "LlamaTokenizer"
        settings = {"tokenizer_class": kind} | settings | self._tokens
        self.main_file = vocabulary.file_name
        self.files: dict[str, bytes] = {
            vocabulary.file_name: vocabulary.content,
            "tokenizer_config.json": json.dumps(settings, indent=1, sort_keys=True).encode(),
            _TEMPLATE_FILE: self._template.encode(),
            **{name: content for name, content in beside.items() if name == "generation_config.json"},
        }
        identity = json.dumps([self._tokens, self._template], sort_keys=True).encode()
        self.fingerprint = hashlib.sha256(vocabulary.content + identity).hexdigest()

    def encode(self, text: str) -> np.ndarray:
        """Adds no special token."""
        return self._vocabulary.encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        """Leaves out special tokens, and the ids with which a model may have padded its vocabulary."""
        return self._vocabulary.decode([int(index) for index in ids if index < self.vocab_size])

    def decode_after(self, before: Sequence[int], ids: Sequence[int]) -> str:
        """What `ids` add to a text. On their own, some tokenizers would take a space off their start."""
        start, whole = self.decode(before), self.decode([*before, *ids])
        return whole.removeprefix(start) if whole.startswith(start) else self.decode(ids)

    def prompt(self, text: str) -> np.ndarray:
        """The ids before a completion, in training and in decoding. There is always one."""
        ids = self.encode(text)
        return np.insert(ids, 0, self.start_id) if self._vocabulary.starts_texts or not len(ids) else ids

    def encode_pair(self, prompt: str, completion: str) -> tuple[np.ndarray, np.ndarray]:
        """With the end token, and which ids are not the prompt's. Those stay as in decoding wherever they can."""
        before, together = self.prompt(prompt), self.prompt(prompt + completion)
        ids = np.append(before, self.encode(completion))
        if not np.array_equal(ids, together) and self.decode(ids) != self.decode(together):
            ids = together  # Some tokenizers put a space before each text.
        return np.append(ids, self.end_id), np.arange(len(ids) + 1) >= _common_length(ids, before)

    def encode_chat(self, messages: chat.Messages, add_generation_prompt: bool = False) -> np.ndarray:
        text = chat.render(self._template, self._tokens, messages, add_generation_prompt)
        return self._vocabulary.encode_marked(text)

    def encode_answers(self, messages: chat.Messages, tools: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """A conversation up to the end of its last answer, and which of its ids are answers or their end tokens."""
        variables, encode = {**self._tokens, "tools": tools}, self._vocabulary.encode_marked
        ids = encode(text := chat.render(self._template, variables, messages))
        is_answer, stop, closing = np.zeros(len(ids), bool), 0, None
        for turn in chat.answers(messages):
            before, after = chat.around(self._template, variables, messages, turn)
            if not text.endswith(after):
                raise ConfigError(f"The tokenizer's chat template does not show where message {turn + 1} ends.")
            closing = self._leading_special_token.match(after)
            end = len(text) - len(after) + (closing.end() if closing else 0)
            start, stop = (_common_length(ids, encode(part)) for part in (before, text[:end]))
            is_answer[start:stop] = True
        if closing:
            return ids[:stop], is_answer[:stop]
        return np.append(ids[:stop], self.end_id), np.append(is_answer[:stop], True)  # Or it would never learn to stop.

    def stop_ids(self, in_chat: bool) -> list[int]:
        """What ends a text: the end token, any other that the model lists and, in a chat, what closes an answer."""
        ids, turns = list(self._end_ids), [{"role": role, "content": "."} for role in ("user", "assistant")]
        with contextlib.suppress(ConfigError):  # The template may want other turns.
            ids += self.encode_answers(turns)[0][-1:].tolist() if in_chat else []
        return list(dict.fromkeys(ids))

    @functools.cached_property
    def needed_ids(self) -> int:
        """How many a model must have. It may lack special tokens that were added later, such as one for padding."""
        optional = set(self._vocabulary.special.values()) - {self.start_id, self.end_id}
        return 1 + next(index for index in reversed(range(self.vocab_size)) if index not in optional)

    @functools.cached_property
    def _leading_special_token(self) -> re.Pattern[str]:
        return re.compile(rf"\s*(?:{'|'.join(map(re.escape, self._vocabulary.special))})")


def load(name: str | os.PathLike[str]) -> Tokenizer:
    """From "bytes", a tokenizer.json, a SentencePiece model, a folder that holds either, an export or `hf:NAME`."""
    name, beside = os.fspath(name), (*_SETTINGS_FILES, _TEMPLATE_FILE)
    if name == BYTES:
        return Tokenizer(vocabularies.Bytes(), {})
    path = hub.folder(name, _VOCABULARY_FILES + beside) if name.startswith(hub.PREFIX) else Path(name).expanduser()
    file = next((path / each for each in _VOCABULARY_FILES if (path / each).is_file()), path)
    advice = "Give 'bytes', a tokenizer.json, a SentencePiece model or hf:NAME."
    if path.is_dir() and file == path:
        raise ConfigError(
            f"TOKENIZER={name!r} leads to no tokenizer: it has none of {', '.join(_VOCABULARY_FILES)}. If it has a "
            "vocab.json or a vocab.txt, load that with Transformers' AutoTokenizer and save it again."
        )
    if not file.is_file():
        guess = did_you_mean(path.name, {BYTES, *(each.name for each in path.parent.glob("*"))})
        raise ConfigError(f"TOKENIZER={name!r} leads to no tokenizer.{guess} {advice}")
    if name.startswith(hub.PREFIX) and (path / _TEMPLATE_FILE).is_file():
        chat.check_syntax(path / _TEMPLATE_FILE)  # A run on plain text would pass any damage on to its export.
    try:
        if file.suffix == ".safetensors":
            return _from_metadata(tensor_files.metadata(file))
        if file.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_FILE_BYTES >> 20} MiB")
        found = tuple((each, file.with_name(each).read_bytes()) for each in beside if file.with_name(each).is_file())
        return _parsed(file.suffix.lower(), file.read_bytes(), found)
    except Exception as error:  # The `tokenizers` library raises this very class.
        cause = str(error).splitlines()[0][:200].strip(". ") if str(error) else type(error).__name__
        raise ConfigError(f"{file}, with the settings beside it, is no tokenizer: {cause}. {advice}") from None


def is_in(model: str) -> bool:
    """Whether `hf:NAME` has a tokenizer that `load` reads. This fetches its files."""
    folder = hub.folder(model, (*_VOCABULARY_FILES, *_SETTINGS_FILES, _TEMPLATE_FILE))
    return any((folder / name).is_file() for name in _VOCABULARY_FILES)


def as_metadata(tokenizer: Tokenizer) -> dict[str, str]:
    """Its files, as text for the header of a safetensors file, from which `load` takes them."""
    return {_METADATA_PREFIX + name: base64.b64encode(zlib.compress(x)).decode() for name, x in tokenizer.files.items()}


def _from_metadata(metadata: Mapping[str, str]) -> Tokenizer:
    files = {
        key.removeprefix(_METADATA_PREFIX): zlib.decompressobj().decompress(base64.b64decode(text), _MAX_FILE_BYTES)
        for key, text in metadata.items()
        if key.startswith(_METADATA_PREFIX)
    }
    if (name := next(filter(files.__contains__, _VOCABULARY_FILES), None)) is None:
        raise ValueError("its metadata holds none")
    return _parsed(Path(name).suffix, files.pop(name), tuple(sorted(files.items())))


@functools.lru_cache(maxsize=2)  # Every input of a job asks for the same one.
def _parsed(suffix: str, content: bytes, beside: tuple[tuple[str, bytes], ...]) -> Tokenizer:
    if content == (as_bytes := vocabularies.Bytes()).content:
        return Tokenizer(as_bytes, dict(beside))
    if suffix == ".json":
        return Tokenizer(vocabularies.TokenizerJson(content.decode("utf-8-sig").encode()), dict(beside))
    return Tokenizer(vocabularies.SentencePiece(content), dict(beside))


def _settings(name: str, content: bytes) -> dict[str, Any]:
    try:
        settings = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{name} must hold a JSON object")
    return settings


def _without_credentials(name: str, content: bytes) -> bytes:
    """Transformers saves the arguments that a tokenizer was loaded with, and those may include a token for the Hub."""
    if name not in _SETTINGS_FILES:
        return content
    settings = _settings(name, content)

    def is_harmless(key: str, value: Any) -> bool:
        is_special_token = key.endswith("_token") and not re.search(r"(auth|hf|hub|access|api)_token$", key)
        return is_special_token or key == "chat_template" or not redaction.is_in_flag(key, json.dumps(value))

    kept = {key: x for key, x in settings.items() if not isinstance(x, str | dict) or is_harmless(key, x)}
    return content if kept == settings else json.dumps(kept, indent=1).encode()


def _named_tokens(
    vocabulary: vocabularies.Vocabulary, settings: Mapping[str, Any], model: Mapping[str, Any]
) -> dict[str, str]:
    """By role. The tokenizer's settings win over the model's ids, and those over the vocabulary's own word."""
    tokens = {"eos_token": "<|endoftext|>"}
    for role, names in _USUAL_NAMES.items():
        if name := next(filter(vocabulary.special.__contains__, names), None):
            tokens[role] = name
    tokens |= vocabulary.roles
    for role in _USUAL_NAMES:
        if isinstance(index := model.get(f"{role}_id"), int) and 0 <= index < vocabulary.size:
            tokens[role] = vocabulary.token(index)
    for role, token in settings.items():
        if role.endswith("_token") and isinstance(token, str | dict):
            tokens[role] = token if isinstance(token, str) else token["content"]
    return tokens


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    return int(np.append(a[:length] != b[:length], True).argmax())
