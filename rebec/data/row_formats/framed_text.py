"""Rows of running text for an encoder: each piece of a document comes between special tokens, as [CLS] text [SEP]."""

import bisect
import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np

from rebec.core.advice import option
from rebec.core.errors import ConfigError
from rebec.core.tags import Bookkeeping
from rebec.data import records, splits
from rebec.data.documents import DocumentReader
from rebec.data.records import Record
from rebec.data.row_formats.base import RowFormat, Rows, Source
from rebec.data.rows import Row

_NO_IDS = np.zeros(0, np.int32)


class FramedTextFormat(RowFormat):
    """Packs documents into rows, each framed as its tokenizer frames a text. A row's `ids` equal its `labels`."""

    # Records with this field are refused, because their labels would be dropped. None accepts any record.
    label_field: Annotated[str | None, Bookkeeping] = "label"
    encoder: Annotated[str | None, Bookkeeping] = None  # The pretrained encoder that such a refusal names.

    def rows(self, source: Source) -> Rows:
        return FramedWindows(source)

    def annotate(self, paths: Sequence[Path], reader: DocumentReader, part: splits.Part) -> None:
        """Refuses a file whose first record has a label. The rows need no annotations."""
        if self.label_field is None:
            return
        fields = self.label_field, f"{self.label_field}s"
        if record := first_record_with(fields, paths, reader.fields):
            found = next(name for name in fields if name in record.fields)
            raise ConfigError(
                f"{record.where} has the field {found!r}, and this run would only learn to fill masks. "
                f"{how_to_classify(self.encoder)} To learn from the texts alone, set LABEL_FIELD=None."
            )


def first_record_with(fields: Sequence[str], paths: Sequence[Path], others: Sequence[str] = ()) -> Record | None:
    """Returns the first record of the first file that starts with one of these fields. `others` are read too."""
    for file in filter(records.holds_records, paths):
        with contextlib.closing(records.read(file, (*fields, *others))) as all_records:
            record = next(all_records, None)
        if record and any(name in record.fields for name in fields):
            return record
    return None


def how_to_classify(encoder: str | None) -> str:
    """Returns a sentence with the command that fine-tunes `encoder`, a value of INIT_FROM, as a classifier."""
    encoder = encoder or "ENCODER"
    command = option(
        f"--exp=BertClassifier --fdl.INIT_FROM={encoder}", in_python=f"BertClassifier(INIT_FROM={encoder!r})"
    )
    return f"To train a classifier, use {command}."


class FramedWindows(Rows):
    """Running text, cut into rows that leave room for the frame of each piece.

    The documents lie on one line, with a gap of a frame's size after each. A row covers a stretch of that line that is
    one frame shorter than the row. So if it holds k pieces, the k - 1 gaps between them make room for the other frames.
    """

    def __init__(self, source: Source) -> None:
        corpus = self._corpus = source.corpus
        if corpus.holds_examples:
            raise ConfigError(
                f"{corpus.where(0)} is an example with an answer, and an encoder learns from plain text. Name "
                "other data, or the field that holds the text in TEXT_FIELD."
            )
        self._tokenizer = source.tokenizer
        self._frame = self._tokenizer.framed(_NO_IDS).ids
        frame_size = len(self._frame)
        if source.row_length <= 2 * frame_size + 1:
            raise ConfigError(f"MAX_SEQ_LEN={source.row_length} leaves no room between the special tokens. Raise it.")
        self._stride = source.row_length - frame_size
        self._served = [span for span in source.spans() if span]
        self._documents = [
            range(corpus.document_at(span[0]), corpus.document_at(span[-1]) + 1) for span in self._served
        ]
        lengths = [len(span) + frame_size * len(of) for span, of in zip(self._served, self._documents, strict=True)]
        self._places = [0, *itertools.accumulate(lengths)]  # Where each served span starts on the line.
        self._line_length = max(0, self._places[-1] - frame_size)
        self.tokens = sum(map(len, self._served))
        self.summary = f"{self.tokens:,} tokens"

    def __len__(self) -> int:
        return math.ceil(self._line_length / self._stride)

    def row(self, index: int, seed: Sequence[int] = ()) -> Row:
        texts = [self._text(span) for span in self.spans(index)]
        pieces = [self._tokenizer.framed(text).ids for text in texts if len(text)]
        ids = np.concatenate([_NO_IDS, *pieces])
        is_first = np.concatenate([np.zeros(0, bool), *(np.arange(len(piece)) == 0 for piece in pieces)])
        return Row(ids, ids, np.ones(len(ids), bool), is_first)

    def spans(self, index: int) -> list[range]:
        """Returns where the pieces of a row lie in the corpus."""
        low, high = index * self._stride, (index + 1) * self._stride
        first = bisect.bisect(self._places, low) - 1
        stop = min(bisect.bisect_left(self._places, high), len(self._served))
        return [piece for number in range(first, stop) for piece in self._pieces(number, low, high) if piece]

    def _pieces(self, number: int, low: int, high: int) -> Iterator[range]:
        """Yields the parts of the documents in a served span that lie between two places on the line.

        It searches the corpus's index, so that no start has to read the length of every document.
        """
        span, documents = self._served[number], self._documents[number]

        def start_of(document: int) -> int:
            return min(max(self._corpus.start_of(document), span.start), span.stop)

        def place_of(document: int) -> int:
            gaps = len(self._frame) * (document - documents.start)
            return self._places[number] + start_of(document) - span.start + gaps

        first = max(0, bisect.bisect(documents, low, key=place_of) - 1)
        for document in documents[first:]:
            place = place_of(document)
            if place >= high:
                return
            yield range(start_of(document), start_of(document + 1))[max(0, low - place) : high - place]

    def _text(self, span: range) -> np.ndarray:
        """Returns a piece's ids, without the cache's end token, and without a frame that ready-made ids have."""
        ids = self._corpus.read(span.start, span.stop).tokens
        if len(self._frame) and ids[-1] == self._tokenizer.end_id:
            ids = ids[:-1]
        if len(ids) and ids[0] in self._frame[:1]:
            ids = ids[1:]
        return ids
