"""Rows for a classifier: each holds one record's text, and its label."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rebec.core.errors import ConfigError
from rebec.data import files, records, splits
from rebec.data.corpus import Corpus
from rebec.data.documents import DocumentReader
from rebec.data.records import Record
from rebec.data.row_formats.base import RowFormat, Rows, Source
from rebec.data.rows import Row, pack, read_row, refuse_overlong
from rebec.layers.nested_map import NestedMap

MAX_CLASSES = 100_000
SAMPLE_EXAMPLES = 1024

_CLASSES_SHOWN = 6

_log = logging.getLogger(__name__)


class LabelledRow(NamedTuple):
    tokens: Row
    label: int


class LabelFormat(RowFormat):
    """Serves one labelled text in each row, for a classifier.

    A batch has `ids` and `paddings` of shape [B, T], and `labels` and `weights` of shape [B].
    """

    label_field: str = "label"
    class_names: Sequence[str] = ()  # A label's class id is its index in this list.
    is_framed: bool = False  # Whether a text comes between special tokens, as [CLS] text [SEP], or only ends in one.
    accepts_ids: bool = False  # Whether a record may give its class's id in place of the name, if no name is a number.

    def rows(self, source: Source) -> Rows:
        return LabelledTexts(source, self.class_names, self.is_framed)

    def batch(self, rows: Sequence[LabelledRow | None], row_length: int) -> NestedMap:
        text = pack([row.tokens if row else None for row in rows], row_length)
        labels = np.array([row.label if row else 0 for row in rows], np.int32)
        return NestedMap(ids=text.labels, paddings=text.paddings, labels=labels, weights=text.weights[:, 0])

    def split_unit(self, corpus: Corpus) -> splits.Unit:
        return splits.LABELLED

    def rows_in_sample(self, row_length: int) -> int:
        return SAMPLE_EXAMPLES

    def find_files(self, paths: files.Paths | None) -> list[Path]:
        if paths is None:
            raise ConfigError(
                'A classifier needs TRAIN_DATA: a CSV file, or records such as {"text": "Dull.", "label": "bad"}.'
            )
        return files.find(paths)

    def annotate(self, paths: Sequence[Path], reader: DocumentReader, part: splits.Part) -> np.ndarray:
        """Returns the class id of each document."""
        ids = {name: index for index, name in enumerate(self.class_names)}
        if self.accepts_ids:
            ids |= ids_as_labels(self.class_names)
        labels, blanks = [], []
        for record, name in _labelled(paths, self.label_field, *reader.fields):
            if name not in ids:
                raise ConfigError(
                    f"{record.where} has the label {name!r:.60}, which is none of {list(self.class_names)!r:.200}. "
                    "Mend the record, or list every class in LABELS."
                )
            piece = next(iter(reader.record_pieces(record)))
            if piece.kind == "left_out":
                blanks.append(record.where)
            elif piece.kind != "text":
                raise ConfigError(
                    f"{record.where} holds a completion, messages or ids, and a classifier reads one text. Remove "
                    "those fields, or name the text's field in TEXT_FIELD."
                )
            else:
                labels.append(ids[name])
        if blanks and part != "held_out":  # For held-out data, the training input has already warned.
            _log.warning("Records with a blank text are left out: %s in all, such as %s.", len(blanks), blanks[0])
        return np.array(labels, "<i4")


class LabelledTexts(Rows):
    """The documents of a corpus, each with its label."""

    def __init__(self, source: Source, class_names: Sequence[str], is_framed: bool) -> None:
        assert source.annotations is not None
        self._corpus = source.corpus
        self._labels = source.annotations
        self._length = source.row_length
        self._offsets = source.corpus.offsets()
        self._chosen = source.documents()
        self._tokenizer = source.tokenizer
        self._frame_size = len(source.tokenizer.framed(np.zeros(0, np.int32)).ids) if is_framed else 0
        sizes = np.diff(self._offsets)
        if self._frame_size:  # The frame takes the place of the end token.
            sizes += self._frame_size - 1
        self.tokens = int(np.minimum(sizes[self._chosen], self._length).sum())
        if not source.truncate:
            refuse_overlong(source.corpus, sizes, self._length)
        if cut := np.count_nonzero(sizes[self._chosen] > self._length):
            _log.warning("TRUNCATE cuts %s of %s examples.", f"{cut:,}", f"{len(self):,}")
        counts = np.bincount(self._labels[self._chosen], minlength=len(class_names))
        shares = [f"{counts[i]:,} {class_names[i]!r:.40}" for i in np.argsort(-counts)[:_CLASSES_SHOWN]]
        self.summary = f"{len(self):,} examples in {len(counts):,} classes ({', '.join(shares)})"

    def __len__(self) -> int:
        return len(self._chosen)

    def row(self, index: int, seed: Sequence[int] = ()) -> LabelledRow:
        if self._frame_size:
            start, stop = self._offsets[self._chosen[index] :][:2]
            text = self._corpus.read(start, stop - 1).tokens  # The cache ends each text with the end token.
            ids = self._tokenizer.framed(text, max_length=self._length).ids
            tokens = Row(ids, ids, np.ones(len(ids), bool), np.arange(len(ids)) == 0)
        else:
            tokens = read_row(self._corpus, self.spans(index))
        return LabelledRow(tokens, self._labels[self._chosen[index]])

    def spans(self, index: int) -> list[range]:
        """Returns where the text of a row lies in the corpus."""
        document = self._chosen[index]
        return [range(self._offsets[document], self._offsets[document + 1])[: self._length]]


def class_names(data: files.Paths | files.Mixture, label_field: str) -> list[str]:
    """Returns the labels that occur in the data, in order: whole numbers by value, and then words."""
    names: set[str] = set()
    for paths in data if isinstance(data, Mapping) else [data]:
        for record, name in _labelled(files.find(paths), label_field):
            names.add(name)
            if len(names) > MAX_CLASSES:
                raise ConfigError(f"{record.where} is past the limit of {MAX_CLASSES:,} classes. Check LABEL_FIELD.")
    return sorted(names, key=_in_order)


def ids_as_labels(names: Sequence[str]) -> dict[str, int]:
    """Returns each class id by its text. If some class is named by a number, ids are ambiguous, and there are none."""
    return {} if any(map(_is_number, names)) else {str(index): index for index in range(len(names))}


def _is_number(name: str) -> bool:
    return name.removeprefix("-").isdecimal()


def _in_order(name: str) -> tuple[bool, float, str]:
    is_number = _is_number(name)
    return not is_number, float(name) if is_number else 0, name


def _labelled(paths: Sequence[Path], label_field: str, *other_fields: str) -> Iterator[tuple[Record, str]]:
    """Yields each record with its label as text, so that 1, 1.0 and "1" are one class."""
    for file in paths:
        for record in records.read(file, (label_field, *other_fields)):
            label = record.field(label_field, " LABEL_FIELD names the label's field.")
            if isinstance(label, float) and label.is_integer():
                label = int(label)
            name = str(label).strip() if isinstance(label, int | str) else ""
            if not name:
                raise ConfigError(
                    f"{record.where}: {label_field!r} must be a whole number or a name, not "
                    f"{json.dumps(label, default=repr):.60}. Give each record one class."
                )
            yield record, records.checked_text(name, record, repr(label_field))
