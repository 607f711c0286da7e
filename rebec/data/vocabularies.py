"""The kinds of vocabulary, behind one interface: bytes, a tokenizer.json, and a SentencePiece model."""

import json
import re
from collections.abc import Sequence

import numpy as np


class Vocabulary:
    """Turns text into ids and back, and adds no token of its own."""

    file_name: str
    content: bytes  # The content of the vocabulary's file.
    size: int
    special: dict[str, int]  # The id of each token that is not text.
    roles: dict[str, str] = {}  # The special token for each role, such as `eos_token`, if the file names it.
    starts_texts: bool  # Whether the vocabulary's library puts a start token before each text by default.

    def encode(self, text: str) -> np.ndarray:
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        raise NotImplementedError

    def token(self, index: int) -> str:
        """Returns the name of the special token with this id."""
        return {index: name for name, index in self.special.items()}[index]

    def add_special(self, token: str) -> None:
        """Makes sure that a token is among the special ones."""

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


class Bytes(Vocabulary):
    """One id for each byte of UTF-8. Id 0 is never text, which leaves it for padding and for BERT's mask."""

    file_name = "tokenizer.json"
    size = 258
    special = {"[MASK]": 0, "<|endoftext|>": 1}
    starts_texts = True

    def __init__(self) -> None:
        """Describes the vocabulary in the format of the `tokenizers` library, for exports."""
        flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
        end = self.token(1)
        started = [{"SpecialToken": {"id": end, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        vocab = self.special | {f"<0x{byte:02X}>": byte + 2 for byte in range(256)}
        description = {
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

    def encode(self, text: str) -> np.ndarray:
        return np.add(np.frombuffer(text.encode(), np.uint8), 2, dtype=np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(index - 2 for index in ids if index >= 2).decode(errors="replace")


class TokenizerJson(Vocabulary):
    """A tokenizer.json. It works with the `tokenizers` library from 1.0, and with the 0.x that Transformers needs."""

    file_name = "tokenizer.json"

    def __init__(self, content: bytes) -> None:
        import tokenizers

        self.content = content
        # A file may have been saved with these two options on, which would pad or cut every document.
        description = json.loads(content) | {"padding": None, "truncation": None}
        self._editable = tokenizers.Tokenizer.from_str(json.dumps(description))
        self._compile()
        plain = self.encode("a").tolist()
        framed = self._library.encode("a").ids  # By default the library adds the special tokens that frame a text.
        self.starts_texts = framed[:1] != plain[:1]

    def _compile(self) -> None:
        self._library = self._editable.compile() if hasattr(self._editable, "compile") else self._editable
        added = getattr(self._library, "added_tokens", None)
        if added is None:
            added = self._library.get_added_tokens_decoder()
        self.special = {token.content: index for index, token in added.items() if token.special}
        self.size = max(self._library.get_vocab().values()) + 1

    def encode(self, text: str) -> np.ndarray:
        return self.encode_batch([text])[0]  # Before 1.0, only the calls for batches let other threads run.

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        # Before 1.0, `encode_batch` spends time on offsets. From 1.0 there are none, and it is the only call.
        encode = getattr(self._library, "encode_batch_fast", self._library.encode_batch)
        return [np.array(encoding.ids, np.int32) for encoding in encode(texts, add_special_tokens=False)]

    encode_marked = encode_batch

    def decode(self, ids: Sequence[int]) -> str:
        return self._library.decode(ids, skip_special_tokens=True)

    def token(self, index: int) -> str:
        return str(self._library.id_to_token(index))

    def add_special(self, token: str) -> None:
        """Marks a token as special. One that the vocabulary lacks gets the next id, as in Transformers."""
        if token not in self.special:
            self._editable.add_special_tokens([token])
            self._compile()


class SentencePiece(Vocabulary):
    """A SentencePiece model."""

    file_name = "tokenizer.model"

    def __init__(self, content: bytes) -> None:
        import sentencepiece

        self.content = content
        self._library = model = sentencepiece.SentencePieceProcessor()
        model.load_from_serialized_proto(content)
        self.size = model.get_piece_size()
        self.special = {model.id_to_piece(index): index for index in range(self.size) if model.is_control(index)}
        self.starts_texts = model.bos_id() >= 0
        role_ids = {"bos_token": model.bos_id(), "eos_token": model.eos_id()}
        self.roles = {role: model.id_to_piece(index) for role, index in role_ids.items() if index >= 0}

    def encode(self, text: str) -> np.ndarray:
        return np.array(self._library.encode(text), np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        return self._library.decode(list(ids))

    def token(self, index: int) -> str:
        return self._library.id_to_piece(index)

    def add_special(self, token: str) -> None:
        index = self._library.piece_to_id(token)
        if self.token(index) != token:
            raise ValueError(f"it has no token {token}. Train it with an eos_id")
        self.special[token] = index
