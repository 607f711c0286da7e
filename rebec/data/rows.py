"""A row of tokens: how it is read from a corpus, and how rows are packed into a language model's batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rebec.core.errors import ConfigError
from rebec.data.corpus import Corpus
from rebec.layers.nested_map import NestedMap


class Row(NamedTuple):
    """Four arrays with an entry for each token. They are no longer than a row of the batch, and have no padding."""

    ids: np.ndarray  # The token before each label, which is what the model reads.
    labels: np.ndarray  # The tokens to predict.
    is_scored: np.ndarray  # Whether the loss counts the label.
    is_first: np.ndarray  # Whether a segment starts here. Attention stays within a segment.


def read_row(corpus: Corpus, spans: Sequence[range]) -> Row:
    """Reads these spans of the corpus as one row, in which each piece of a document is a segment.

    The id before a document's first token is the start token, so no prediction rests on another document.
    """
    size = sum(map(len, spans))
    row = Row(np.zeros(size, np.int32), np.zeros(size, np.int32), np.zeros(size, bool), np.zeros(size, bool))
    column = 0
    for span in filter(None, spans):
        tokens, is_last, is_scored = corpus.read(span.start - 1, span.stop)
        columns = slice(column, column + len(span))
        row.ids[columns] = np.where(is_last[:-1], corpus.reader.tokenizer.start_id, tokens[:-1])
        row.labels[columns] = tokens[1:]
        row.is_scored[columns] = is_scored[1:]
        row.is_first[columns] = is_last[:-1]
        row.is_first[column] = True
        column += len(span)
    return row


def pack(rows: Sequence[Row | None], length: int) -> NestedMap:
    """Stacks the rows as a language model's batch. A row that is None, and the rest of a short row, become padding."""
    ids, labels, segment_ids = np.zeros((3, len(rows), length), np.int32)
    weights = np.zeros(ids.shape, np.float32)
    is_first = np.zeros(ids.shape, bool)
    for index, row in enumerate(rows):
        if row is None:
            continue
        if len(row.labels) > length or {len(array) for array in row} != {len(row.labels)}:
            raise ConfigError(
                f"The row format gave a row whose arrays have the lengths {[len(array) for array in row]}. "
                f"Make them equally long, and no longer than MAX_SEQ_LEN={length}."
            )
        filled = index, slice(len(row.labels))
        ids[filled], labels[filled], weights[filled], is_first[filled] = row
        is_first[index, 0] = True
        segment_ids[filled] = is_first[filled].cumsum()
    columns = np.arange(length, dtype=np.int32)
    is_real = segment_ids > 0
    segment_starts = np.maximum.accumulate(columns * is_first, axis=1)
    return NestedMap(
        ids=ids,
        labels=labels,
        weights=weights,
        paddings=(~is_real).astype(np.float32),
        segment_ids=segment_ids,
        segment_pos=(columns - segment_starts) * is_real,
    )


def refuse_overlong(corpus: Corpus, sizes: np.ndarray, length: int) -> None:
    """Raises a ConfigError if any document has more tokens than a row. `sizes` has the size of each document."""
    overlong = np.flatnonzero(sizes > length)
    if len(overlong):
        raise ConfigError(
            f"{corpus.where(overlong[0])} has {sizes[overlong[0]]:,} tokens, and MAX_SEQ_LEN is {length:,}. "
            f"{len(overlong):,} of the {len(sizes):,} examples would not fit. Set MAX_SEQ_LEN={sizes.max()}, or "
            "TRUNCATE=True to cut their ends off."
        )
