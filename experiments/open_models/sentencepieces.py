"""Converts a SentencePiece model to a tokenizer.json, since Transformers would read any such model as Llama's."""

import base64
import json
import re
from typing import Any

from rebec.core.errors import ConfigError
from rebec.data import vocabularies
from rebec.experiments.open_models.config_json import EXPORT_ADVICE

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_SAMPLE = " To be,  or not to be:\n\tthat's the \N{LATIN SMALL LIGATURE FI}rst café of 1603. "


def as_tokenizer_json(content: bytes) -> dict[str, object]:
    """Returns the tokenizer.json for the bytes of a SentencePiece model.

    It refuses the model unless both give the same ids for a sample text and for each user-defined symbol.
    """
    from sentencepiece import sentencepiece_model_pb2

    proto: Any = sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined]
    symbols = [piece.piece for piece in proto.pieces if piece.type == piece.USER_DEFINED]
    description = {"version": "1.0", "model": _model(proto), **_spacing(proto.normalizer_spec), **_special(proto)}
    if symbols:
        pattern = {"Regex": "|".join(map(re.escape, sorted(symbols, key=len, reverse=True)))}
        description["pre_tokenizer"] = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    original = vocabularies.SentencePiece(content)
    converted = vocabularies.TokenizerJson(json.dumps(description).encode())
    for text in (_SAMPLE, *(f"a{symbol} b" for symbol in symbols)):
        if original.encode(text).tolist() != converted.encode(text).tolist():
            raise ConfigError(f"In Transformers, this TOKENIZER would give other ids for {text!r}. {EXPORT_ADVICE}")
    return description


def _model(proto: Any) -> dict[str, object]:
    """Returns the entry `model`, which holds the vocabulary as a Unigram or a BPE model."""
    training = proto.trainer_spec
    pieces = proto.pieces
    ids = {piece.piece: index for index, piece in enumerate(pieces)}
    shared = {"byte_fallback": training.byte_fallback}
    if training.model_type == training.UNIGRAM:
        # Pieces that are not text have a score of 0, and would win wherever a text spells them.
        lowest = min(piece.score for piece in pieces)
        vocab = []
        for piece in pieces:
            is_text = piece.type not in (piece.BYTE, piece.UNKNOWN)
            vocab.append((piece.piece, piece.score if is_text else lowest * len(piece.piece)))
        return {"type": "Unigram", "vocab": vocab, "unk_id": training.unk_id, **shared}
    by_score = sorted(pieces, key=lambda piece: -piece.score)
    ranked = [piece.piece for piece in by_score if piece.type == piece.NORMAL]
    splits = [(piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece))]
    merges = [pair for pair in splits if pair[0] in ids and pair[1] in ids]
    unknown = {"unk_token": pieces[training.unk_id].piece, "fuse_unk": True}
    return {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": True, **unknown, **shared}


def _spacing(rules: Any) -> dict[str, object]:
    """Returns the normalizer, which prepares a text's spaces for the model, and the decoder, which undoes that."""
    normalizers: list[dict[str, object]] = []
    decoders = [_replace({"String": _SPACE}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if charsmap := rules.precompiled_charsmap:
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()})
    if rules.remove_extra_whitespaces:
        normalizers.append(_replace({"Regex": r"\A +| +\z| (?= )"}, ""))
    if rules.add_dummy_prefix:
        normalizers.append({"type": "Prepend", "prepend": " "})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*normalizers, _replace({"String": " "}, _SPACE)]},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _special(proto: Any) -> dict[str, object]:
    """Returns the entries for the control pieces, and for the start token before each text if the model has one."""
    special = {piece.piece: index for index, piece in enumerate(proto.pieces) if piece.type == piece.CONTROL}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    start = [name for name, index in special.items() if index == proto.trainer_spec.bos_id]
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    single = [*({"SpecialToken": {"id": name, "type_id": 0}} for name in start), first]
    return {
        "added_tokens": [{"id": index, "content": name, **flags} for name, index in special.items()],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, second],
            "special_tokens": {name: {"id": name, "ids": [special[name]], "tokens": [name]} for name in start},
        },
    }


def _replace(pattern: dict[str, str], content: str) -> dict[str, object]:
    return {"type": "Replace", "pattern": pattern, "content": content}
