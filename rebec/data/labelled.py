"""The input of a classifier: records with a text and a label, one in each row."""

import functools
import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rebec.core.errors import ConfigError
from rebec.data import documents, files, records, rows, splits
from rebec.data.corpus import Corpus
from rebec.data.records import Record
from rebec.data.text import TextInput
from rebec.layers.nested_map import NestedMap

MAX_CLASSES = 100_000
SAMPLE_EXAMPLES = 1024

_CLASSES_SHOWN = 6

_log = logging.getLogger(__name__)


class LabelledRow(NamedTuple):
    tokens: rows.Row
    label: int


class LabelledExamples:
    """The documents of a corpus, each with its entry of `labels`."""

    def __init__(self, corpus: Corpus, chosen: np.ndarray, labels: np.ndarray, source: "LabelledTextInput") -> None:
        self._corpus, self._labels, self._offsets, self._length = corpus, labels, corpus.offsets(), source.seq_len
        sizes = np.diff(self._offsets)
        self._chosen, self.tokens = chosen, int(np.minimum(sizes[chosen], source.seq_len).sum())
        if not source.truncate:
            rows.refuse_overlong(corpus, sizes, source.seq_len)
        if cut := np.count_nonzero(sizes[self._chosen] > source.seq_len):
            _log.warning("TRUNCATE cuts %s of %s examples.", f"{cut:,}", f"{len(self):,}")
        counts = np.bincount(labels[self._chosen], minlength=len(source.class_names))
        shares = [f"{counts[i]:,} {source.class_names[i]!r:.40}" for i in np.argsort(-counts)[:_CLASSES_SHOWN]]
        self.summary = f"{len(self):,} examples in {len(counts):,} classes ({', '.join(shares)})"

    def __len__(self) -> int:
        return len(self._chosen)

    def row(self, index: int, seed: Sequence[int] | None = None) -> LabelledRow:
        example = self._chosen[index]
        span = range(self._offsets[example], self._offsets[example + 1])[: self._length]
        return LabelledRow(rows.Row(self._corpus, [span]), self._labels[example])


class LabelledTextInput(TextInput):
    """Batches of `ids` and `paddings` [B, T], and `labels` and `weights` [B]. The texts go through the token cache."""

    is_labelled: ClassVar[bool] = True

    label_field: str = "label"
    class_names: Sequence[str] = ()  # A label's class id is its place here.

    @functools.cached_property
    def sources(self) -> list[Any]:
        return [
            LabelledExamples(corpus, splits.examples(corpus, part, blocks, True), labels, self)
            for labels, (corpus, part, blocks) in zip(self._labels, self._selections(), strict=True)
        ]

    @property
    def _rows_in_sample(self) -> int:
        return SAMPLE_EXAMPLES

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(np.concatenate(self._labels).tobytes() + super().fingerprint.encode()).hexdigest()

    @functools.cached_property
    def _labels(self) -> list[np.ndarray]:
        """For each source of the mixture, the class of each document."""
        return [np.fromiter(self._classes_in(found), "<i4") for found in self.found_files]

    @functools.cached_property
    def found_files(self) -> list[list[Path]]:
        if self.paths is None:
            raise ConfigError(
                'A classifier needs TRAIN_DATA: JSONL or Parquet records such as {"text": "Dull.", "label": "bad"}.'
            )
        return super().found_files

    def _classes_in(self, found: Sequence[Path]) -> Iterator[int]:
        reader = documents.DocumentReader(self.vocabulary, self.text_field)
        ids, blanks = {name: index for index, name in enumerate(self.class_names)}, []
        for record, name in _labelled(found, self.label_field, *reader.fields):
            if name not in ids:
                raise ConfigError(
                    f"{record.where} has the label {name!r:.60}, which is none of {list(ids)!r:.200}. Mend the record, "
                    "or list every class in LABELS."
                )
            if (piece := next(iter(reader.record_pieces(record)), None)) is None:
                blanks.append(record.where)
            elif piece.is_example:
                raise ConfigError(
                    f"{record.where} holds a completion or messages, and a classifier reads one text. Remove those "
                    "fields, or name the text's field in TEXT_FIELD."
                )
            else:
                yield ids[name]
        if blanks and self.part != "held_out":
            _log.warning("Records with a blank text are left out: %s in all, such as %s.", len(blanks), blanks[0])

    def _batch(self, chosen: Sequence[LabelledRow | None]) -> NestedMap:
        text = super()._batch([row and row.tokens for row in chosen])
        labels = np.array([row.label if row else 0 for row in chosen], np.int32)
        return NestedMap(ids=text.labels, paddings=text.paddings, labels=labels, weights=text.weights[:, 0])


def class_names(data: files.Paths | files.Mixture, label_field: str) -> list[str]:
    """The labels that occur, in order: whole numbers by value, then words."""
    names: set[str] = set()
    for paths in data if isinstance(data, Mapping) else [data]:
        for record, name in _labelled(files.find(paths), label_field):
            names.add(name)
            if len(names) > MAX_CLASSES:
                raise ConfigError(f"{record.where} is past the limit of {MAX_CLASSES:,} classes. Check LABEL_FIELD.")
    return sorted(names, key=_in_order)


def _in_order(name: str) -> tuple[bool, float, str]:
    is_number = name.removeprefix("-").isdecimal()
    return not is_number, float(name) if is_number else 0, name


def _labelled(found: Sequence[Path], label_field: str, *other_fields: str) -> Iterator[tuple[Record, str]]:
    """Each record with its label as text, so that 1, 1.0 and "1" are one class."""
    for file in found:
        for record in records.read(file, (label_field, *other_fields)):
            label = record.field(label_field, " LABEL_FIELD names the label's field.")
            label = int(label) if isinstance(label, float) and label.is_integer() else label
            if not isinstance(label, int | str) or not (name := str(label).strip()):
                raise ConfigError(
                    f"{record.where}: {label_field!r} must be a whole number or a name, not "
                    f"{json.dumps(label, default=repr):.60}. Give each record one class."
                )
            yield record, records.checked_text(name, record, repr(label_field))
