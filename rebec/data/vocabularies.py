"""The kinds of vocabulary, behind one interface: bytes, a tokenizer.json, and a SentencePiece model."""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rebec.core.errors import ConfigError
from rebec.data import added_tokens, descriptions, framing, sentencepieces, tokenizer_files
from rebec.data.added_tokens import Description, Token
from rebec.data.tokenizer_classes import PLAIN
from rebec.data.tokenizer_files import Saved

# With any of these settings, a SentencePiece model no longer gives its own ids in Transformers.
_SETTINGS_OF_IDS = ("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens", "add_eos_token")
_SAMPLE = " To be,  or not to be:\n\tthat's the \N{LATIN SMALL LIGATURE FI}rst café of 1603. "


class Vocabulary:
    """Turns text into ids and back, and adds no token of its own."""

    file_name: str
    content: bytes  # The content of the vocabulary's file.
    size: int
    special: dict[str, int]  # The id of each token that is not text.
    added: Mapping[str, int] = {}  # The id of each token that is matched whole, if the vocabulary can gain any.
    roles: dict[str, str] = {}  # The special token for each role, such as `eos_token`, if the file names it.
    class_tokens: Mapping[str, str] = {}  # The special token for each role, as Transformers sees them.
    frame: framing.Frame
    settings: dict[str, Any]  # The tokenizer_config.json with which the file gives this vocabulary's ids.
    changes: object = None  # What the settings change in the ids that the file alone would give, if anything.

    @property
    def starts_texts(self) -> bool:
        """Whether a start token belongs before each text."""
        return bool(self.frame.start_ids)

    def encode(self, text: str) -> np.ndarray:
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        raise NotImplementedError

    def token(self, index: int) -> str:
        """Returns the name of the special token with this id."""
        return {index: name for name, index in self.special.items()}[index]

    def complete(self, special: Sequence[str], extra: Sequence[Token]) -> None:
        """Marks the tokens in `special` as special, and then adds the `extra` ones. It precedes any encoding."""

    def as_json(self) -> bytes:
        """Returns a tokenizer.json that gives this vocabulary's ids."""
        return self.content

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self.encode(text) for text in texts]

    def encode_marked(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns the ids of texts in which special tokens are spelt by name, as chat templates write them."""
        return [self._encode_marked(text) for text in texts]

    def _encode_marked(self, text: str) -> np.ndarray:
        parts = re.split(f"({'|'.join(map(re.escape, self.special))})", text)
        # The odd parts are the names that the pattern matched, and the even parts are the text between them.
        ids = [[self.special[part]] if index % 2 else self.encode(part) for index, part in enumerate(parts)]
        return np.concatenate(ids).astype(np.int32)

    @functools.cached_property
    def byte_lengths(self) -> np.ndarray | None:
        """The number of bytes that each id stands for, if the tokens of a text in NFC spell it out byte for byte."""
        return None


class Bytes(Vocabulary):
    """One id for each byte of UTF-8. Id 0 is never text, which leaves it for padding and for BERT's mask."""

    file_name = "tokenizer.json"
    size = 258
    special = {"[MASK]": 0, "<|endoftext|>": 1}

    def __init__(self, settings: Mapping[str, Any] | None = None) -> None:
        """Describes the vocabulary in the format of the `tokenizers` library, for exports."""
        self.settings = {**(settings or {}), "tokenizer_class": "PreTrainedTokenizerFast"}
        flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
        end = self.token(1)
        started = [{"SpecialToken": {"id": end, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        vocab = self.special | {f"<0x{byte:02X}>": byte + 2 for byte in range(256)}
        description: Description = {
            "version": "1.0",
            "added_tokens": [{"id": index, "content": name, **flags} for name, index in self.special.items()],
            "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": []},
            "post_processor": {
                "type": "TemplateProcessing",
                "single": started,
                "pair": [*started, {"Sequence": {"id": "B", "type_id": 0}}],
                "special_tokens": {end: {"id": end, "ids": [1], "tokens": [end]}},
            },
            "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        }
        self.content = json.dumps(description).encode()
        self.frame = framing.of_processor(description["post_processor"])

    def encode(self, text: str) -> np.ndarray:
        return np.add(np.frombuffer(text.encode(), np.uint8), 2, dtype=np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(index - 2 for index in ids if index >= 2).decode(errors="replace")


class TokenizerJson(Vocabulary):
    """Any tokenizer that Transformers reads, run by the `tokenizers` library, from 1.0 or in the 0.x before it."""

    def __init__(self, saved: Saved) -> None:
        described = descriptions.describe(saved)
        self._file = described.file
        self.class_tokens = described.tokens
        self.frame = framing.of_processor(described.description["post_processor"])
        self.file_name, self.content = saved.kind, saved.content
        is_older_file = saved.kind in (tokenizer_files.WORDS, tokenizer_files.BPE_VOCABULARY)
        if is_older_file or self._file["model"].get("dropout"):
            self._file = described.description
            self.file_name, self.content = tokenizer_files.JSON, json.dumps(self._file).encode()
        class_name = "PreTrainedTokenizerFast" if described.class_name == PLAIN else described.class_name
        self.settings = saved.config | {"tokenizer_class": class_name}
        self.settings.pop("auto_map", None)  # It names code that does not travel with these files.
        if truncation := self._file.get("truncation"):
            self.settings.setdefault("truncation_side", truncation.get("direction", "right").lower())
        self._describe_as(described.description)

    def complete(self, special: Sequence[str], extra: Sequence[Token]) -> None:
        import tokenizers

        new = {entry["content"] for entry in extra}
        description = _with_special(self._description, [text for text in special if text not in new])
        known = {entry["content"] for entry in description["added_tokens"]}
        self._describe_as(added_tokens.add(description, [entry for entry in extra if entry["content"] not in known]))
        added = self._description["added_tokens"]
        self.settings["added_tokens_decoder"] = {str(entry["id"]): added_tokens.token(entry) for entry in added}

        splits_special = bool(self.settings.get("split_special_tokens"))
        effect = descriptions.effect(self._description)
        is_converted = self.file_name != tokenizer_files.JSON
        if is_converted or splits_special or effect != descriptions.effect(_with_special(self._file, special)):
            self.changes = [effect, self.settings["tokenizer_class"], splits_special]

        library = tokenizers.Tokenizer.from_str(json.dumps(self._description))
        self._encode: Callable[..., list[Any]]
        if hasattr(library, "compile"):
            self._library = library.compile()
            self._encode = functools.partial(self._library.encode_batch, encode_special_tokens=splits_special)
        else:
            library.encode_special_tokens = splits_special
            self._library = library
            self._encode = library.encode_batch_fast  # `encode_batch` would spend time on offsets.

    def _describe_as(self, description: Description) -> None:
        self._description = description
        added = description["added_tokens"]
        self.added = {entry["content"]: entry["id"] for entry in added}
        self.special = {entry["content"]: entry["id"] for entry in added if entry["special"]}
        self.size = 1 + max([*added_tokens.pieces_of(description).values(), *(entry["id"] for entry in added)])

    def as_json(self) -> bytes:
        return json.dumps(self._description, ensure_ascii=False).encode()

    def encode(self, text: str) -> np.ndarray:
        return self.encode_batch([text])[0]  # Before 1.0, only the calls for batches let other threads run.

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        try:
            encodings = self._encode(texts, add_special_tokens=False)
        except Exception as error:  # The library raises a plain Exception, as for a vocabulary without its [UNK].
            raise ConfigError(f"TOKENIZER cannot encode a text: {error!s:.200}. Mend it, or name another.") from None
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    encode_marked = encode_batch

    @functools.cached_property
    def byte_lengths(self) -> np.ndarray | None:
        model, splitter = self._description["model"], self._description.get("pre_tokenizer") or {}
        steps = splitter.get("pretokenizers", [splitter])
        changing = [
            (step.get("type"), step.get("add_prefix_space"))
            for step in steps
            if step.get("type") not in ("Split", "Digits")
        ]
        if changing != [("ByteLevel", False)] or self._description.get("normalizer") not in (None, {"type": "NFC"}):
            return None
        if model.get("type") != "BPE" or model.get("end_of_word_suffix") or model.get("continuing_subword_prefix"):
            return None
        lengths = np.zeros(self.size, np.int64)
        pieces = added_tokens.pieces_of(self._description)
        lengths[list(pieces.values())] = list(map(len, pieces))  # A piece has one character for each byte.
        for entry in self._description["added_tokens"]:
            lengths[entry["id"]] = len(entry["content"].encode())
        return lengths

    def decode(self, ids: Sequence[int]) -> str:
        return self._library.decode(ids, skip_special_tokens=True)

    def token(self, index: int) -> str:
        added = ((entry["content"], entry["id"]) for entry in self._description["added_tokens"])
        pieces = added_tokens.pieces_of(self._description).items()
        return next((text for group in (added, pieces) for text, own in group if own == index), "")


class SentencePiece(Vocabulary):
    """A SentencePiece model that no settings change, run by its own library."""

    file_name = tokenizer_files.SENTENCEPIECE

    def __init__(self, saved: Saved) -> None:
        import sentencepiece

        self.content = saved.content
        self._library = model = sentencepiece.SentencePieceProcessor()
        model.load_from_serialized_proto(saved.content)
        self.size = model.get_piece_size()
        self.special = {model.id_to_piece(index): index for index in range(self.size) if model.is_control(index)}
        role_ids = {"bos_token": model.bos_id(), "eos_token": model.eos_id()}
        self.roles = {role: model.id_to_piece(index) for role, index in role_ids.items() if index >= 0}
        starts = model.bos_id() >= 0 and saved.config.get("add_bos_token", True)
        self.frame = framing.each_text(model.bos_id() if starts else None, None)
        self.changes = None if starts or model.bos_id() < 0 else "no start token"
        settings = {key: value for key, value in saved.config.items() if key not in ("tokenizer_class", "auto_map")}
        self.settings = {"unk_token": None, **settings, "add_bos_token": bool(starts)}
        self.saved = saved.with_config(self.settings)  # From these files, Transformers builds the same vocabulary.

    def complete(self, special: Sequence[str], extra: Sequence[Token]) -> None:
        for text in special:
            if text not in self:
                raise ValueError(f"it has no token {text}. Train it with an eos_id")
            self.special[text] = self._library.piece_to_id(text)

    def __contains__(self, text: str) -> bool:
        return self.token(self._library.piece_to_id(text)) == text

    def as_json(self) -> bytes:
        converted = TokenizerJson(self.saved)
        converted.complete(list(self.special), ())
        symbols = sentencepieces.Model(self.content).user_defined
        for text in (_SAMPLE, *(f"a{symbol} b" for symbol in symbols if symbol not in self.special)):
            if self.encode(text).tolist() != converted.encode(text).tolist():
                raise ConfigError(
                    f"In Transformers, this TOKENIZER would give other ids for {text!r}. Use --format=safetensors."
                )
        return converted.as_json()

    def encode(self, text: str) -> np.ndarray:
        return np.array(self._library.encode(text), np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        return self._library.decode(list(ids))

    def token(self, index: int) -> str:
        return self._library.id_to_piece(index)


def of(saved: Saved, can_grow: bool) -> Vocabulary:
    """Returns the vocabulary in a tokenizer's files. Only a `TokenizerJson` can grow."""
    if saved.kind == tokenizer_files.SENTENCEPIECE and not _has_settings_of_ids(saved):
        model = SentencePiece(saved)
        if all(entry["content"] in model for entry in added_tokens.named(saved).values() if entry) and not can_grow:
            return model
        saved = model.saved
    elif saved.content == Bytes().content and not (can_grow or _has_settings_of_ids(saved)):
        return Bytes(saved.config)
    return TokenizerJson(saved)


def _has_settings_of_ids(saved: Saved) -> bool:
    """Returns whether the files beside a vocabulary do more than to name its special tokens and its templates."""
    settings = saved.settings("special_tokens_map.json") | saved.config
    if any(settings.get(name) for name in (*_SETTINGS_OF_IDS, "split_special_tokens")):
        return True
    if saved.settings("added_tokens.json") or settings.keys() & {"legacy", "add_prefix_space"}:
        return True
    if saved.kind != tokenizer_files.SENTENCEPIECE:
        return False
    # Stored runs name their copy's file, and call any SentencePiece model Llama's, so that class alone says nothing.
    is_stored_copy = saved.is_named and settings.get("tokenizer_class") == "LlamaTokenizer"
    return not is_stored_copy and descriptions.class_of(saved) is not None


def _with_special(description: Description, texts: Sequence[str]) -> Description:
    """Returns the description in which `texts` are special tokens. One that it lacks gets the next id."""
    special = {entry["content"] for entry in description.get("added_tokens", ()) if entry.get("special")}
    return added_tokens.add(description, [added_tokens.token(text, True) for text in texts if text not in special])
