"""Cuts a long document into parts that are tokenised one by one, and that together give the ids of the whole."""

import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

PART_CHARS = 2**16

_CONTEXT_CHARS = 256  # Text that is further from a cut is taken to have no bearing on the tokens at it.
_TRIES = 64
_WORD = re.compile(r"(?<=\S)\s\S+")

Encode = Callable[[str], np.ndarray]


class Part(NamedTuple):
    """A part of a document."""

    text: str
    is_last: bool
    repeated_ids: int  # The number of its first ids that only give context, and belong to the part before.


def cut(blocks: Iterable[str], encode: Encode) -> Iterator[Part]:
    """Yields the parts of one document, which is given as `blocks` of text. A blank document gives no part."""
    text = ""
    context, repeated_ids = "", 0
    is_cut = False
    for block in itertools.chain(blocks, [None]):
        text += block or ""
        margin = 0 if block is None else _CONTEXT_CHARS
        start = 0
        while start + PART_CHARS + margin < len(text):
            stop, next_context = _cut_near(text, start + PART_CHARS, encode)
            yield Part(context + text[start:stop], False, repeated_ids)
            context = next_context
            repeated_ids = len(encode(context)) if context else 0
            start = stop
            is_cut = True
        text = text[start:]
    if is_cut or text.strip():
        yield Part(context + text, True, repeated_ids)


def _cut_near(text: str, limit: int, encode: Encode) -> tuple[int, str]:
    """Returns a position between two tokens, up to `limit`, and the text before it that the next part must repeat.

    Among the words near the limit, the cut goes before the one that sorts last. Cuts thus stay in place when an edit
    shifts the text, so the token cache can keep what follows.
    """
    words = sorted(_WORD.finditer(text, limit - PART_CHARS // 64, limit), key=operator.itemgetter(0), reverse=True)
    between_words = [word.start() for word in words[:_TRIES]]
    for stop in [*between_words, *range(limit, limit - _TRIES, -1)]:
        before, after = text[stop - _CONTEXT_CHARS : stop], text[stop : stop + _CONTEXT_CHARS]
        first, both = encode(before), encode(before + after)
        if np.array_equal(first, both[: len(first)]):
            # A tokenizer may treat the start of a text differently, for example by putting a space before it.
            needs_context = not np.array_equal(encode(after), both[len(first) :])
            return stop, before if needs_context else ""
    return limit, ""
