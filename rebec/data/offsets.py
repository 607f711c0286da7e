"""Where the tokens of a text lie among its characters."""

import itertools
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rebec.data import added_tokens
from rebec.data.added_tokens import Description


class Located(NamedTuple):
    """Token ids, with the offset of each one's first character and of the one after its last."""

    ids: np.ndarray
    starts: np.ndarray
    ends: np.ndarray


def of_pairs(ids: Sequence[int], pairs: Sequence[tuple[int, int]]) -> Located:
    """Returns tokens whose offsets a library has given."""
    starts, ends = np.fromiter(itertools.chain.from_iterable(pairs), np.int64).reshape(-1, 2).T
    return Located(np.array(ids, np.int32), starts, ends)


def of_bytes(text: str, ids: np.ndarray, lengths: np.ndarray) -> Located:
    """Returns tokens that spell out the UTF-8 of a text, given how many bytes each has."""
    ends = lengths.cumsum()
    if text.isascii():
        return Located(ids, ends - lengths, ends)
    starts_character = np.frombuffer(text.encode(), np.uint8) & 0xC0 != 0x80
    counts = starts_character.cumsum()  # How many characters have begun, up to and including each byte.
    return Located(ids, counts[ends - lengths] - 1, counts[ends - 1])


def joined(parts: Sequence[Located], texts: Sequence[str]) -> Located:
    """Returns the tokens of texts that are laid end to end."""
    shifts = itertools.accumulate(map(len, texts), initial=0)
    shifted = [(part.ids, part.starts + shift, part.ends + shift) for part, shift in zip(parts, shifts, strict=False)]
    return Located(*map(np.concatenate, zip(*shifted, strict=True)))


class ByteLengths:
    """Finds offsets from the ids of a byte-level vocabulary, which takes half as long as asking its library."""

    def __init__(self, description: Description, size: int) -> None:
        self._normalizer = description.get("normalizer")
        splitter = description.get("pre_tokenizer") or {}
        steps = splitter.get("pretokenizers", [splitter])
        self.applies = (
            self._normalizer in (None, {"type": "NFC"})
            and description["model"].get("type") == "BPE"
            and not any(description["model"].get(name) for name in ("unk_token", "end_of_word_suffix"))
            and not description["model"].get("continuing_subword_prefix")
            and [step.get("add_prefix_space") for step in steps if step.get("type") == "ByteLevel"] == [False]
            and all(step.get("type") in ("ByteLevel", "Split", "Digits") for step in steps)
        )
        self._lengths = np.zeros(size, np.int64)
        if self.applies:
            pieces = added_tokens.pieces_of(description)
            self._lengths[list(pieces.values())] = list(map(len, pieces))  # A piece has one character for each byte.
            for entry in description["added_tokens"]:
                self._lengths[entry["id"]] = len(entry["content"].encode())

    def locate(self, text: str, ids: np.ndarray) -> Located | None:
        """Returns None unless the tokens spell out all of the text, as it is."""
        lengths = self._lengths[ids]
        if lengths.sum() != len(text.encode()) or (self._normalizer and not unicodedata.is_normalized("NFC", text)):
            return None
        return of_bytes(text, ids, lengths)
