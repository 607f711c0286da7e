"""Tokenizers: a vocabulary, the roles of its special tokens, and its chat templates."""

import dataclasses
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rebec.core import hub
from rebec.core.errors import ConfigError
from rebec.data import added_tokens, chat, framing, tokenizer_classes, tokenizer_files, vocabularies
from rebec.data.tokenizer_files import Saved

BYTES = "bytes"
MAX_EXTRA_TOKENS = 2**17

_WITH = ' with {"'  # In a tokenizer's name, this starts the JSON object that `amended` appends.
_EXTRA_TOKENS = "rebec_extra_tokens"  # Under this key, the settings of a copy list its EXTRA_TOKENS.
# For each role, the names by which its token is recognised if no settings name it.
_USUAL_NAMES = {
    "eos_token": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<EOS>", "<|eos|>", "[SEP]"),
    "bos_token": ("<|begin_of_text|>", "<|startoftext|>", "<s>", "<bos>", "[BOS]", "<BOS>", "<|bos|>", "[CLS]"),
    "mask_token": ("[MASK]", "<mask>"),
}
_PADDINGS = ("[PAD]", "<pad>")


class Tokenizer:
    """Turns text into token ids, and ids back into text. `load` returns one.

    >>> tokenizer = tokenizers.load("bytes")
    >>> tokenizer.decode(tokenizer.encode("Hello"))
    'Hello'
    """

    vocab_size: int
    end_id: int

    def __init__(self, saved: Saved, extra_tokens: Sequence[str] = (), chat_template: str | None = None) -> None:
        self.vocabulary = vocabulary = vocabularies.of(saved, can_grow=bool(extra_tokens))
        self._own_tokens = _own_tokens(vocabulary, saved)
        if masks := [text for text in extra_tokens if text in _USUAL_NAMES["mask_token"]]:
            self._own_tokens.setdefault("mask_token", masks[0])
        self.named_tokens: Mapping[str, str] = {**vocabulary.class_tokens, **self._own_tokens}
        needed = [self._own_tokens[role] for role in _USUAL_NAMES if role in self._own_tokens]
        start = "{{ bos_token or eos_token }}" if vocabulary.starts_texts else ""
        templates = saved.chat_templates() if chat_template is None else {"default": chat_template}
        self.chat_templates: Mapping[str, str] = {"default": start + chat.PLAIN_TEMPLATE} | templates
        vocabulary.complete(needed, [_extra_token(text, self.chat_templates.values()) for text in extra_tokens])

        self.extra_tokens: list[str] = list(dict.fromkeys([*saved.config.get(_EXTRA_TOKENS, ()), *extra_tokens]))
        special = vocabulary.special
        self.vocab_size = vocabulary.size
        self.is_bytes = isinstance(vocabulary, vocabularies.Bytes)
        self.end_id = special[self.named_tokens["eos_token"]]
        self.start_id: int = special[self._own_tokens.get("bos_token", self.named_tokens["eos_token"])]
        self.mask_id: int | None = special.get(self.named_tokens.get("mask_token", ""))
        pad_ids = [special[text] for text in (self.named_tokens.get("pad_token"), *_PADDINGS) if text in special]
        self.pad_id: int | None = next(iter(pad_ids), 0 if self.is_bytes else None)
        self.special_ids: frozenset[int] = frozenset(special.values())
        # An export gives these two back to Transformers.
        self.model_ids = saved.model_ids()
        self.generation = saved.generation()
        self._generation_file = saved.generation_file()
        # A model may list several end tokens. Training uses `end_id`.
        listed = self.generation.get("eos_token_id", self.model_ids.get("eos_token_id"))
        self.end_ids = [self.end_id, *map(int, np.ravel([] if listed is None else listed))]
        self.main_file = vocabulary.file_name

        # This hash leaves out what the settings change in the ids, so it serves only beside a checksum of the ids.
        self.source_fingerprint = _hash(vocabulary.content, [self._own_tokens, self.chat_templates["default"]])
        changes = self._changes()
        self.fingerprint = _hash(self.source_fingerprint.encode(), changes) if changes else self.source_fingerprint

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
        ids, start = self.encode(text), self.vocabulary.frame.start_ids
        if ids[: len(start)].tolist() != start:  # A prompt that a template has written has its start token already.
            ids = np.insert(ids, 0, start)
        return ids if len(ids) else np.array([self.start_id], np.int32)

    def for_encoder(self, text: str, pair: str | None = None, max_length: int | None = None) -> framing.Framed:
        """Returns the ids and the type ids of a text or a pair, within special tokens such as [CLS] and [SEP].

        With `max_length`, the texts are truncated as Transformers does it. An empty `pair` counts as none.
        """
        return self.framed(self.encode(text), self.encode(pair) if pair else None, max_length)

    def framed(
        self, ids: np.ndarray, pair_ids: np.ndarray | None = None, max_length: int | None = None
    ) -> framing.Framed:
        """Does what `for_encoder` does, for texts that are already encoded."""
        frame = self.vocabulary.frame
        if max_length is None:
            return frame.around(ids, pair_ids)
        room = max_length - frame.size(is_pair=pair_ids is not None)
        if room < 1:
            raise ConfigError(f"A row of {max_length} has no room beside its special tokens. Raise MAX_SEQ_LEN.")
        first, second = framing.kept_lengths(len(ids), 0 if pair_ids is None else len(pair_ids), room)
        return frame.around(self._cut(ids, first), None if pair_ids is None else self._cut(pair_ids, second))

    @functools.cached_property
    def needed_ids(self) -> int:
        """The smallest vocabulary size for a model, which may lack trailing special tokens such as padding."""
        optional = self.special_ids - {self.start_id, self.end_id}
        return 1 + next(index for index in reversed(range(self.vocab_size)) if index not in optional)

    @functools.cached_property
    def files(self) -> dict[str, bytes]:
        """The tokenizer's files, by name. A folder of them loads as the same tokenizer, here and in Transformers."""
        settings = self.vocabulary.settings | self._own_tokens
        if self.extra_tokens:
            settings[_EXTRA_TOKENS] = self.extra_tokens
        files = {self.main_file: self.vocabulary.content}
        if self.model_ids:
            files[tokenizer_files.MODEL_CONFIG] = json.dumps(self.model_ids).encode()
        if self.generation:
            files[tokenizer_files.GENERATION] = self._generation_file
        return files | self._side_files(settings)

    def files_for_export(self, model_type: str) -> dict[str, bytes]:
        """Returns files from which Transformers gets this tokenizer's ids, in the folder of a model of this type."""
        own_class = self.vocabulary.settings.get("tokenizer_class")
        settings = self.vocabulary.settings | dict(self.named_tokens)
        settings |= tokenizer_classes.as_it_is(own_class, model_type)
        settings.pop("added_tokens_decoder", None)
        settings.pop(_EXTRA_TOKENS, None)
        segments = ["token_type_ids"] if own_class == "BertTokenizer" and model_type != "distilbert" else []
        settings.setdefault("model_input_names", ["input_ids", *segments, "attention_mask"])
        return {tokenizer_files.JSON: self.vocabulary.as_json(), **self._side_files(settings)}

    def _side_files(self, settings: Mapping[str, object]) -> dict[str, bytes]:
        settings = {key: value for key, value in settings.items() if key != "chat_template"}
        files = {}
        if len(self.chat_templates) == 1:
            files[tokenizer_files.TEMPLATE] = self.chat_templates["default"].encode()
        else:
            named = sorted(self.chat_templates.items())
            settings["chat_template"] = [{"name": name, "template": template} for name, template in named]
        return files | {tokenizer_files.CONFIG: json.dumps(settings, indent=1, sort_keys=True).encode()}

    def _changes(self) -> dict[str, object]:
        """Returns what bears on the ids besides the vocabulary's file, the named tokens and the default template."""
        templates = "".join(self.chat_templates.values())
        implied = self.named_tokens.keys() - self._own_tokens.keys()
        start_ids = self.vocabulary.frame.start_ids
        changes = {
            "vocabulary": self.vocabulary.changes,
            "templates": {name: template for name, template in self.chat_templates.items() if name != "default"},
            "tokens": {role: self.named_tokens[role] for role in implied if role in templates},
            "start": None if start_ids == [self.start_id] else start_ids,
        }
        return {name: change for name, change in changes.items() if change}

    def _cut(self, ids: np.ndarray, length: int) -> np.ndarray:
        return ids[len(ids) - length :] if self.vocabulary.settings.get("truncation_side") == "left" else ids[:length]


def load(name: str | os.PathLike[str]) -> Tokenizer:
    """Returns the tokenizer that a value of TOKENIZER, or a result of `amended`, names.

    That is "bytes", a vocabulary's file, a folder that Transformers has saved, an export or `hf:NAME`:

        tokenizer = tokenizers.load("hf:openai-community/gpt2")
    """
    source, changes = _parsed(os.fspath(name))
    extra_tokens = tuple(changes.get("extra_tokens", ()))
    template = _read_template(Path(changes["chat_template"])) if "chat_template" in changes else None
    if source == BYTES:
        return _built(Saved(tokenizer_files.JSON, vocabularies.Bytes().content), extra_tokens, template)
    file, is_named = tokenizer_files.find(source)
    own_template = file.with_name(tokenizer_files.TEMPLATE)
    if source.startswith(hub.PREFIX) and template is None and own_template.is_file():
        chat.check_syntax(own_template)  # A run on plain text would pass any damage on to its export.
    try:
        saved = dataclasses.replace(tokenizer_files.read(file, is_named), follows_class=follows_class(os.fspath(name)))
        return _built(saved, extra_tokens, template)
    except Exception as error:  # The `tokenizers` library raises plain Exceptions.
        cause = str(error).splitlines()[0][:300].strip(". ") if str(error) else type(error).__name__
        advice = "" if isinstance(error, ConfigError) else f" {tokenizer_files.ADVICE}"
        raise ConfigError(f"{file}, with the settings beside it, is no tokenizer: {cause}.{advice}") from None


def amended(name: str, extra_tokens: Sequence[str] = (), chat_template: str | os.PathLike[str] | None = None) -> str:
    """Returns the name of the tokenizer `name` with more tokens, or with the chat template that is in a file.

    >>> tokenizers.load(tokenizers.amended("bytes", extra_tokens=["<tool>"])).vocab_size
    259
    """
    if isinstance(extra_tokens, str) or not all(isinstance(text, str) and text.strip() for text in extra_tokens):
        raise ConfigError("EXTRA_TOKENS must be a list of texts that are not blank, such as ['<tool>', '</tool>'].")
    if len(extra_tokens) > MAX_EXTRA_TOKENS:
        raise ConfigError(f"EXTRA_TOKENS is over the limit of {MAX_EXTRA_TOKENS:,}. Train a tokenizer that has them.")
    changes: dict[str, object] = {"extra_tokens": list(extra_tokens)} if extra_tokens else {}
    if chat_template is not None:
        changes["chat_template"] = os.path.abspath(os.path.expanduser(chat_template))
    return _with(name, changes)


def as_written(name: str) -> str:
    """Returns the name of the tokenizer `name` that splits text as its tokenizer.json says, whatever its class."""
    return name if unamended(name) == BYTES else _with(name, {"follows_class": False})


def follows_class(name: str) -> bool:
    """Returns False for a result of `as_written`."""
    return _parsed(name)[1].get("follows_class", True)


def without_additions(name: str) -> str:
    """Returns the name without the extra tokens and the chat template that `amended` has added."""
    return unamended(name) if follows_class(name) else as_written(unamended(name))


def unamended(name: str) -> str:
    """Returns the part of a name that says where the files are."""
    return name.partition(_WITH)[0]


def least_vocab_size(name: str) -> int:
    """Returns the number of ids that a model needs for the extra tokens in this name, or 0 if it has none."""
    if not _parsed(name)[1].get("extra_tokens"):
        return 0
    tokenizer = load(name)
    return 1 + max(tokenizer.vocabulary.added[text] for text in tokenizer.extra_tokens)


def is_in(model: str) -> bool:
    """Returns whether `model`, given as `hf:NAME`, has a tokenizer's files. This downloads them."""
    return tokenizer_files.vocabulary_in(tokenizer_files.folder_of(model)) is not None


def as_metadata(tokenizer: Tokenizer) -> dict[str, str]:
    """Returns a tokenizer's files as text for the header of a safetensors file, from which `load` can read them."""
    return tokenizer_files.packed(tokenizer.files)


def _with(name: str, changes: Mapping[str, object]) -> str:
    source, earlier = _parsed(name)
    return f"{source} with {json.dumps({**earlier, **changes}, sort_keys=True)}" if changes else name


def _parsed(name: str) -> tuple[str, dict[str, Any]]:
    """Returns the arguments from which `amended` made this name."""
    source = unamended(name)
    return source, json.loads(name.removeprefix(source).removeprefix(" with ") or "{}")


@functools.lru_cache(maxsize=3)  # Every input of a job loads the same tokenizer.
def _built(saved: Saved, extra_tokens: tuple[str, ...], chat_template: str | None) -> Tokenizer:
    return Tokenizer(saved, extra_tokens, chat_template)


def _read_template(file: Path) -> str:
    if not os.path.isfile(file) or not 0 < file.stat().st_size <= 2**20:
        raise ConfigError(
            f"CHAT_TEMPLATE must name a file with a Jinja template of at most 1 MiB, not {str(file)!r:.200}."
        )
    chat.check_syntax(file)
    template = file.read_bytes().decode("utf-8-sig")
    if not re.search(r"{[{%].*messages", template, re.DOTALL) or file.suffix == ".json":
        raise ConfigError(f"CHAT_TEMPLATE={str(file)!r} is no chat template. Give a Jinja file that writes `messages`.")
    return template


def _extra_token(text: str, templates: Iterable[str]) -> added_tokens.Token:
    """Returns the entry for one of EXTRA_TOKENS. Only those with a role are special, so decoding shows the rest."""
    marks_turns = bool(re.fullmatch(r"<\|.+\|>", text)) and any(text in template for template in templates)
    is_special = marks_turns or text in (*_USUAL_NAMES["mask_token"], *_PADDINGS)
    is_word = not text.startswith(("<", "["))  # A word is matched after steps such as lowercasing, as other words are.
    return added_tokens.token({"content": text, "normalized": is_word}, is_special)


def _own_tokens(vocabulary: vocabularies.Vocabulary, saved: Saved) -> dict[str, str]:
    """Returns the special token for each role, such as "eos_token", that the files give or that Rebec needs.

    The tokenizer's settings win over the ids in config.json, and both over the vocabulary.
    """
    tokens = {"eos_token": "<|endoftext|>"}
    for role, names in _USUAL_NAMES.items():
        if present := [name for name in names if name in vocabulary.special]:
            tokens[role] = present[0]
    tokens |= vocabulary.roles
    model = saved.model_ids()
    for role in _USUAL_NAMES:
        index = model.get(f"{role}_id")
        if isinstance(index, int) and 0 <= index < vocabulary.size:
            tokens[role] = vocabulary.token(index)
    for role, value in saved.settings("special_tokens_map.json").items():
        if role.endswith("_token") and value and (text := added_tokens.token(value)["content"]) in vocabulary.special:
            tokens[role] = text
    return tokens | {role: entry["content"] for role, entry in added_tokens.named(saved).items() if entry}


def _hash(content: bytes, settings: object) -> str:
    return hashlib.sha256(content + json.dumps(settings, sort_keys=True).encode()).hexdigest()
