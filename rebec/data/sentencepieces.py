"""Reads a SentencePiece model as the parts of a tokenizer.json."""

import base64
import re
from collections.abc import Mapping
from typing import Any

from rebec.data.added_tokens import Description, Token, token

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


class Model:
    """The content of a SentencePiece model's file."""

    def __init__(self, content: bytes) -> None:
        from sentencepiece import sentencepiece_model_pb2

        self._proto: Any = sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined]
        if not self._proto.pieces:
            raise ValueError("it holds no pieces")
        training = self._proto.trainer_spec
        self.scores: list[tuple[str, float]] = [(piece.piece, piece.score) for piece in self._proto.pieces]
        self.is_unigram: bool = training.model_type == training.UNIGRAM
        self.adds_a_space: bool = self._proto.normalizer_spec.add_dummy_prefix
        self.user_defined = [piece.piece for piece in self._proto.pieces if piece.type == piece.USER_DEFINED]
        role_ids = {"bos_token": training.bos_id, "eos_token": training.eos_id, "unk_token": training.unk_id}
        self.roles = {role: self.scores[index][0] for role, index in role_ids.items() if index >= 0}

    @property
    def control_tokens(self) -> list[Token]:
        """The pieces that are not text."""
        return [token(piece.piece, is_special=True) for piece in self._proto.pieces if piece.type == piece.CONTROL]

    @property
    def character_map(self) -> dict[str, str] | None:
        """The normalizer that replaces characters, as in NFKC, or None if the model keeps them all."""
        table = self._proto.normalizer_spec.precompiled_charsmap
        return {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()} if table else None

    def description(self, is_legacy: bool = True, renamed: Mapping[int, str] | None = None) -> Description:
        """Returns a tokenizer.json that splits text as the model does, without any added token.

        With `is_legacy`, a space is also put before the text that follows a special token. `renamed` gives new texts to
        the pieces with some ids.
        """
        normalizers: list[Mapping[str, object]] = [self.character_map] if self.character_map else []
        splitters: list[Mapping[str, object]] = []
        if self._proto.normalizer_spec.remove_extra_whitespaces:
            normalizers.append(replace({"Regex": r"\A +| +\z| (?= )"}, ""))
        if self.adds_a_space and is_legacy:
            normalizers.append({"type": "Prepend", "prepend": " "})
        elif self.adds_a_space:
            splitters.append(metaspace("first", splits=False))
        if self.user_defined:
            pattern = {"Regex": "|".join(map(re.escape, sorted(self.user_defined, key=len, reverse=True)))}
            splitters.append({"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False})
        return {
            "model": self._unigram() if self.is_unigram else self._bpe(renamed or {}),
            "normalizer": {"type": "Sequence", "normalizers": [*normalizers, replace({"String": " "}, SPACE)]},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters} if splitters else None,
            "decoder": decoder(self.adds_a_space),
        }

    def _unigram(self) -> dict[str, object]:
        # Pieces that are not text have a score of 0, and would win wherever a text spells them.
        lowest = min(score for _, score in self.scores)
        vocab = []
        for piece in self._proto.pieces:
            is_text = piece.type not in (piece.BYTE, piece.UNKNOWN)
            vocab.append((piece.piece, piece.score if is_text else lowest * len(piece.piece)))
        training = self._proto.trainer_spec
        return {"type": "Unigram", "vocab": vocab, "unk_id": training.unk_id, "byte_fallback": training.byte_fallback}

    def _bpe(self, renamed: Mapping[int, str]) -> dict[str, object]:
        known = {text for text, _ in self.scores}
        new_texts = {index: text for index, text in renamed.items() if text not in known}
        ids = {new_texts.get(index, text): index for index, (text, _) in enumerate(self.scores)}
        by_score = sorted(self._proto.pieces, key=lambda piece: -piece.score)
        ranked = dict.fromkeys(piece.piece for piece in by_score if piece.type == piece.NORMAL and piece.piece in ids)
        return {
            "type": "BPE",
            "vocab": ids,
            "merges": [pair for text in ranked for pair in halves(text, ranked)],
            "ignore_merges": bool(self.user_defined),
            "unk_token": self.roles["unk_token"],
            "fuse_unk": True,
            "byte_fallback": self._proto.trainer_spec.byte_fallback,
        }


def halves(text: str, pieces: Mapping[str, object]) -> list[tuple[str, str]]:
    """Returns the pairs of `pieces` that make up `text`."""
    return [(text[:cut], text[cut:]) for cut in range(1, len(text)) if text[:cut] in pieces and text[cut:] in pieces]


def metaspace(prepend_scheme: str, splits: bool = True) -> dict[str, object]:
    """Returns the step that marks spaces, and puts one before a text "always", at its "first" part or "never"."""
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": prepend_scheme, "split": splits}


def decoder(strips_a_space: bool) -> dict[str, object]:
    """Returns the decoder that restores spaces and bytes, and may remove the space that was put before the text."""
    steps = [replace({"String": SPACE}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if strips_a_space:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


def replace(pattern: dict[str, str], content: str) -> dict[str, object]:
    return {"type": "Replace", "pattern": pattern, "content": content}
