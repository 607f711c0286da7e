"""Turns offsets among a text's characters into offsets among its tokens. `tokenizers` gives none from 1.0 on."""

import bisect
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from rebec.data.chat.sandbox import Span
from rebec.data.vocabularies import Vocabulary

_CONTEXT_CHARS = 256  # Text that is further from an offset is taken to have no bearing on the tokens at it.


def token_spans(
    vocabulary: Vocabulary, special: re.Pattern[str], text: str, ids: np.ndarray, spans: Sequence[Span]
) -> list[Span]:
    """Returns the range of the `ids` that have any character of each span. The spans are in order."""
    offsets = list(itertools.accumulate((offset for span in spans for offset in span), max))  # Spans may overlap.
    places = _by_lengths(vocabulary, text, ids, offsets) or list(_by_encoding(vocabulary, special, text, ids, offsets))
    return [(start[0], end[1]) for start, end in zip(places[::2], places[1::2], strict=True)]


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    """Returns the length of the prefix that two arrays share."""
    length = min(len(a), len(b))
    return int(np.append(a[:length] != b[:length], True).argmax())


def _by_lengths(vocabulary: Vocabulary, text: str, ids: np.ndarray, offsets: Sequence[int]) -> list[Span]:
    """Returns how many tokens end by each offset and how many begin before it, if the tokens spell out the bytes."""
    if vocabulary.byte_lengths is None or not unicodedata.is_normalized("NFC", text):
        return []
    edges = np.append(0, vocabulary.byte_lengths[ids].cumsum())
    sizes = (len(text[start:end].encode()) for start, end in itertools.pairwise([0, *offsets, len(text)]))
    *in_bytes, total = itertools.accumulate(sizes)
    if total != edges[-1]:  # A special token has swallowed the spaces beside it, for example.
        return []
    ended, begun = edges.searchsorted(in_bytes, "right") - 1, edges.searchsorted(in_bytes)
    return list(zip(ended.tolist(), begun.tolist(), strict=True))


def _by_encoding(
    vocabulary: Vocabulary, special: re.Pattern[str], text: str, ids: np.ndarray, offsets: Sequence[int]
) -> Iterator[Span]:
    """Yields what `_by_lengths` returns, for any vocabulary, by encoding the text just before each offset again."""
    anchors = _anchors(vocabulary, special, text, ids)
    # The tokens of the text from `origin` on are the ids from `shift` on, except for the first `unsettled` of them.
    origin = shift = unsettled = previous = 0
    part = ids[:0]
    for offset in offsets:
        anchor = anchors[max(0, bisect.bisect_left(anchors, (offset, 0)) - 1)]
        if anchor[0] > origin:
            (origin, shift), unsettled = anchor, 0
        elif previous - origin > 2 * _CONTEXT_CHARS:
            (window,) = vocabulary.encode_marked([text[previous - _CONTEXT_CHARS : previous]])
            settled = common_length(part[::-1], window[::-1])
            if 2 * settled > len(window):
                origin, unsettled = previous - _CONTEXT_CHARS, len(window) - settled
                shift += len(part) - len(window)
        (part,) = vocabulary.encode_marked([text[origin:offset]])
        ended = begun = shift + unsettled + common_length(part[unsettled:], ids[shift + unsettled :])
        if rest := part[ended - shift :].tolist():  # A token such as ".<" lies across the offset.
            begun += 1
            while begun < len(ids) and len(vocabulary.decode(ids[ended:begun].tolist())) < len(vocabulary.decode(rest)):
                begun += 1
        yield ended, begun
        previous = offset


def _anchors(vocabulary: Vocabulary, special: re.Pattern[str], text: str, ids: np.ndarray) -> list[tuple[int, int]]:
    """Returns the offset of the start and of each special token, among the characters and among the ids."""
    names = list(special.finditer(text))
    wanted = [vocabulary.special[name[0]] for name in names]
    places = np.flatnonzero(np.isin(ids, list(set(wanted))))
    if ids[places].tolist() != wanted:
        return [(0, 0)]
    return [(0, 0), *zip((name.start() for name in names), places.tolist(), strict=True)]
