"""Cuts a long document into parts that are tokenised one by one."""

import operator
import re
from collections.abc import Iterable, Iterator

PART_CHARS = 2**16

_WORD = re.compile(r"(?<=\S)\s\S+")


def cut(blocks: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Cuts one document, given as `blocks` of text, between words, and yields each part and whether it is the last.

    Among the words near a part's size limit, the cut goes before the one that sorts last. Cuts thus stay in place when
    an edit shifts the text, so the token cache can keep what follows. A blank document gives no part.
    """
    text = ""
    is_cut = False
    for block in blocks:
        text += block
        start = 0
        while start + PART_CHARS < len(text):
            limit = start + PART_CHARS
            words = _WORD.finditer(text, limit - PART_CHARS // 64, limit)
            word = max(words, key=operator.itemgetter(0), default=None)
            stop = word.start() if word else limit
            yield text[start:stop], False
            start = stop
            is_cut = True
        text = text[start:]
    if is_cut or text.strip():
        yield text, True
