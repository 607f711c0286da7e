"""Rows of a batch, as spans of the corpus. A row is a pure function of its index, so there is no state to save."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rebec.layers.nested_map import NestedMap
from rebec.trainer.data.cache import Corpus

Row = Sequence[range]


def in_order(part: range, length: int) -> Any:
    """Each token once."""
    import grain  # It takes a second to import, which commands that read no data are spared.

    return grain.MapDataset.range(math.ceil(len(part) / length)).map(lambda i: [part[i * length : (i + 1) * length]])


def shuffled(part: range, length: int, seed: int) -> Any:
    """Endless epochs. Each holds every token once, cut into windows from a fresh offset, in a fresh order."""
    import grain

    windows = math.ceil(len(part) / length)

    def window(index: int, which: int) -> Row:
        offset = int(np.random.default_rng([seed, index // windows]).integers(len(part)))
        start = (offset + which * length) % len(part)
        size = min(length, len(part) - which * length)
        return [part[start : start + size], part[: max(0, start + size - len(part))]]  # The part is read as a ring.

    return grain.MapDataset.range(windows).shuffle(seed).repeat().map_with_index(window)


def pack(corpus: Corpus, rows: Sequence[Row], shape: tuple[int, int], end_id: int) -> NestedMap:
    """A batch in which each piece of a document is a segment. Rows and positions left over are padding.

    `labels` holds the tokens and `ids` the token before each. Before a document's first token that is the end token,
    so no prediction rests on another document.
    """
    ids, labels, segment_ids, segment_pos = np.zeros((4, *shape), np.int32)
    for index, row in enumerate(rows):
        at = np.concatenate([np.arange(span.start, span.stop) for span in row])
        column = np.arange(len(at))
        document = np.searchsorted(corpus.offsets, at, side="right")
        starts = np.concatenate([[True], (np.diff(document) != 0) | (np.diff(at) != 1)])
        labels[index, column] = corpus.tokens[at]
        ids[index, column] = np.where(at > 0, corpus.tokens[at - 1], end_id)
        segment_ids[index, column] = starts.cumsum()
        segment_pos[index, column] = column - np.maximum.accumulate(column * starts)
    weights = (segment_ids > 0).astype(np.float32)
    return NestedMap(
        ids=ids, labels=labels, weights=weights, paddings=1 - weights, segment_ids=segment_ids, segment_pos=segment_pos
    )
