"""Rows for a classifier: each holds one record's text or pair of texts, and its label."""

import collections
import contextlib
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from rebec.core.errors import ConfigError
from rebec.core.tags import Bookkeeping
from rebec.data import files, label_values, labelled_texts, packing, records, splits
from rebec.data.corpus import Corpus
from rebec.data.documents import DocumentReader
from rebec.data.label_values import NO_LABEL, Label, key, loosely
from rebec.data.labelled_texts import AUTO, LabelledReader
from rebec.data.packing import Example
from rebec.data.records import Record
from rebec.data.row_formats.base import RowFormat, Rows, Source
from rebec.data.rows import refuse_overlong
from rebec.layers.class_metrics import MULTI_LABEL, REGRESSION, SINGLE_LABEL, ProblemType
from rebec.layers.nested_map import NestedMap

SAMPLE_EXAMPLES = 1024

_CLASSES_SHOWN = 6
_LARGEST_NUMBER = 1e15  # The square of an error must fit in float32.

_log = logging.getLogger(__name__)


class LabelFormat(RowFormat):
    """Serves labelled texts, for a classifier. `packing.py` describes the batch."""

    label_field: str = "label"
    # The field with a pair's second text. "auto" looks for well-known names, and None reads single texts. The data's
    # fingerprint shows whether this has changed any token.
    pair_field: Annotated[str | None, Bookkeeping] = AUTO
    class_names: Sequence[str] = ()  # A label's class id is its index in this list.
    problem_type: ProblemType = SINGLE_LABEL
    is_framed: bool = False  # Whether a text comes between special tokens, as [CLS] text [SEP], or only ends in one.
    accepts_ids: bool = False  # Whether a record may give its class's id in place of the name, if no name is a number.
    packs: bool = False  # Whether the texts of a batch share rows, so that little is spent on padding.

    def rows(self, source: Source) -> Rows:
        return LabelledTexts(source, self)

    def batch(self, rows: Sequence[Example | None], row_length: int) -> NestedMap:
        batch = packing.padded(rows, row_length, self.no_label)
        if not self.is_framed:  # Only the encoders that read frames have token types.
            del batch["type_ids"]
        return batch

    def packer(
        self, all_rows: Sequence[Any], batch_size: int, row_length: int, row_multiple: int
    ) -> Callable[[Sequence[Any]], NestedMap] | None:
        if not self.packs:
            return None
        sizes = np.concatenate([rows.sizes for rows in all_rows])
        return packing.Packer(sizes, batch_size, row_multiple, row_length, self.no_label)

    @property
    def no_label(self) -> np.ndarray:
        """The label of padding, which has the shape and type of every label."""
        return np.zeros((), np.int32) if self.problem_type == SINGLE_LABEL else np.zeros(len(self.class_names), "f4")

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

    def reader(self, reader: DocumentReader, paths: Sequence[Path]) -> DocumentReader:
        """Returns a reader of the fields that the first record has."""
        wanted = [reader.text_field, self.label_field, *filter(None, [self.pair_field]), *labelled_texts.KNOWN_FIELDS]
        record = next((record for file in paths for record in itertools.islice(records.read(file, wanted), 1)), None)
        fields = labelled_texts.Fields(reader.text_field, None)
        if record:
            fields = labelled_texts.fields_of(record, reader.text_field, self.pair_field, self.label_field)
        skips_unlabelled = self.problem_type == SINGLE_LABEL and NO_LABEL not in map(key, self.class_names)
        return LabelledReader(
            reader.tokenizer,
            text_field=fields.first,
            pair_field=fields.second,
            refuses_pairs=self.pair_field == AUTO and fields.second is None,
            label_field=self.label_field if skips_unlabelled else None,
        )

    def annotate(self, paths: Sequence[Path], reader: DocumentReader, part: splits.Part) -> np.ndarray:
        """Returns each document's class id, its numbers, or the ids of its classes padded with -1."""
        is_pair = isinstance(reader, LabelledReader) and reader.pair_field is not None
        targets: list[Any] = []
        left_out = collections.defaultdict(list)
        for file in paths:
            places, labels = [], []
            for record, label in label_values.labelled(file, self.label_field, self.problem_type, reader.fields):
                piece = next(iter(reader.record_pieces(record)))
                if piece.kind == "left_out":
                    left_out[piece.data.decode()].append(record.where)
                elif piece.is_example != is_pair or piece.kind == "ids":
                    raise ConfigError(
                        f"{record.where} holds a completion, messages or ids, and a classifier reads one or two texts. "
                        "Remove those fields, or name the texts' fields in TEXT_FIELD and TEXT_PAIR_FIELD."
                    )
                else:
                    places.append(record._replace(fields={}))
                    labels.append(label)
            targets += self._targets(file, places, labels)
        if part != "held_out" and self.pair_field == AUTO and not is_pair:
            self._refuse_other_texts(paths[0], reader)
        for reason, wheres in left_out.items():
            if part != "held_out":  # For held-out data, the training input has already warned.
                _log.warning("Records are left out where %s: %s in all, such as %s.", reason, len(wheres), wheres[0])
        if self.problem_type == MULTI_LABEL:
            most = max(map(len, targets), default=0)
            targets = [ids + [-1] * (most - len(ids)) for ids in targets]
        return np.array(targets, "<f4" if self.problem_type == REGRESSION else "<i4")

    def _refuse_other_texts(self, file: Path, reader: DocumentReader) -> None:
        """Refuses a field of several words that is not read, since it may be a second text with an unusual name."""
        names = [name for record in itertools.islice(records.read(file, reader.fields), 1) for name in record.fields]
        own = reader.text_field, self.label_field, "labels"
        fields = {}
        with contextlib.suppress(ConfigError):  # A column that is not needed may be unreadable.
            for record in itertools.islice(records.read(file, [*own, *names]), 1):
                fields = record.fields
        for name, value in fields.items():
            if name not in own and isinstance(value, str) and len(value.split(maxsplit=3)) > 2:
                raise ConfigError(
                    f"{file} has text in {name!r}, beside {own[0]!r}. To read {name!r} too, name it in "
                    "TEXT_PAIR_FIELD. To leave it out, set TEXT_PAIR_FIELD=None."
                )

    def _targets(self, file: Path, places: Sequence[Record], labels: Sequence[Label]) -> list[Any]:
        pairs = zip(places, labels, strict=True)
        if self.problem_type == REGRESSION:
            return [self._numbers(place, label) for place, label in pairs]
        class_id = self._finder(file)
        if self.problem_type == SINGLE_LABEL:
            return [class_id(place, label) for place, label in pairs]
        if label_values.are_flags(labels) and len(labels[0]) == len(self.class_names):
            return [[index for index, flag in enumerate(label) if key(flag) in ("1", "True")] for label in labels]
        if label_values.are_flags(labels) and len(labels[0]) > 2:
            raise ConfigError(
                f"{places[0].where} has {len(labels[0])} flags as its label, for {len(self.class_names)} classes. "
                "Give each class one flag, or list every class in LABELS."
            )
        return [sorted({class_id(place, name) for name in _as_list(label)}) for place, label in pairs]

    def _numbers(self, place: Record, label: Label) -> list[float]:
        numbers = [float(key(name)) if label_values.is_number(name) else math.nan for name in _as_list(label)]
        count = len(self.class_names)
        if len(numbers) != count or not all(abs(number) < _LARGEST_NUMBER for number in numbers):
            raise ConfigError(
                f"{place.where} has the label {label!r:.60}, and the model predicts "
                f"{'a number' if count == 1 else f'{count} numbers'} below {_LARGEST_NUMBER:g}. Mend the record or, if "
                f"the labels are classes, set PROBLEM_TYPE={SINGLE_LABEL}."
            )
        return numbers

    def _finder(self, file: Path) -> Callable[[Record, Label], int]:
        """Returns a function that gives the class id of a label in this file."""
        names = self.class_names
        ids = ids_as_labels(names) if self.accepts_ids else {}
        alike = {loosely(name): index for index, name in enumerate(names)}
        own = {key(name): index for index, name in enumerate(names)} | {name: i for i, name in enumerate(names)}
        declared = label_values.declared_names(file, self.label_field)
        if not alike.keys().isdisjoint(map(loosely, declared)):  # The file may count the classes in another order.
            found = {str(number): own.get(name, alike.get(loosely(name))) for number, name in enumerate(declared)}
            ids = own = {number: index for number, index in found.items() if index is not None}
        elif declared and ids:
            raise ConfigError(
                f"{file} calls its classes {declared!r:.100}, and the model's are {names!r:.100}, perhaps in another "
                "order. Write the model's names as the labels, or list the file's in LABELS to train a new head."
            )
        ids |= own

        def class_id(place: Record, label: Label) -> int:
            if isinstance(label, list):
                raise ConfigError(
                    f"{place.where} has a list of labels, and the model predicts one class. Give each record one, or "
                    f"set PROBLEM_TYPE={MULTI_LABEL}."
                )
            index = ids[label] if label in ids else ids.get(key(label))
            if index is None:
                name = dict(zip(map(str, range(len(declared))), declared, strict=True)).get(label, label)
                raise ConfigError(
                    f"{place.where} has the label {name!r:.60}, which is none of {list(names)!r:.200}. "
                    "Mend the record, or list every class in LABELS."
                )
            return index

        return class_id

    def sizes(self, source: Source, document_sizes: np.ndarray) -> np.ndarray:
        """Returns the tokens that documents of these sizes take in a row. The cache gives each one end token."""
        is_pair = source.corpus.holds_examples
        return document_sizes - 1 + labelled_texts.special_tokens(source.tokenizer, self.is_framed, is_pair)

    def counts(self, annotations: np.ndarray) -> dict[str, int] | None:
        """Returns the number of these annotated documents that have each class, or None if labels are numbers."""
        if self.problem_type == REGRESSION:
            return None
        counts = np.bincount(annotations[annotations >= 0], minlength=len(self.class_names))
        return dict(zip(self.class_names, counts.tolist(), strict=True))

    def label_as_text(self, label: np.ndarray) -> str:
        """Returns one label of a batch, as a person would write it."""
        if self.problem_type == SINGLE_LABEL:
            return self.class_names[int(label)]
        if self.problem_type == MULTI_LABEL:
            return ", ".join(self.class_names[index] for index in np.flatnonzero(label).tolist())
        return ", ".join(f"{number:g}" for number in label)


class LabelledTexts(Rows):
    """The documents of a corpus, each with its label."""

    def __init__(self, source: Source, row_format: LabelFormat) -> None:
        assert source.annotations is not None
        self._source = source
        self._format = row_format
        self._labels = source.annotations
        self._offsets = source.corpus.offsets()
        self._chosen = source.documents()
        sizes = row_format.sizes(source, np.diff(self._offsets))
        self.sizes = np.minimum(sizes[self._chosen], source.row_length)  # The number of tokens in each row.
        self.tokens = int(self.sizes.sum())
        if not source.truncate:
            refuse_overlong(source.corpus, sizes, source.row_length)
        if cut := np.count_nonzero(sizes[self._chosen] > source.row_length):
            _log.warning("TRUNCATE cuts %s of %s examples.", f"{cut:,}", f"{len(self):,}")

        self.summary = f"{len(self):,} {'pairs' if source.corpus.holds_examples else 'examples'}"
        labels = self._labels[self._chosen]
        if counts := row_format.counts(labels):
            commonest = collections.Counter(counts).most_common(_CLASSES_SHOWN)
            shares = ", ".join(f"{count:,} {name!r:.40}" for name, count in commonest)
            several = "any of " if row_format.problem_type == MULTI_LABEL else ""
            self.summary += f" in {several}{len(counts):,} classes ({shares})"
        elif len(labels):
            self.summary += f" with numbers from {labels.min():g} to {labels.max():g}"

    def __len__(self) -> int:
        return len(self._chosen)

    def row(self, index: int, seed: Sequence[int] = ()) -> Example:
        source = self._source
        document = self._chosen[index]
        tokens, _, is_marked = source.corpus.read(*self._offsets[document : document + 2])
        is_second = is_marked & source.corpus.holds_examples
        first, second = tokens[~is_second][:-1], tokens[is_second]
        framed = labelled_texts.model_input(source.tokenizer, first, second, self._format.is_framed, source.row_length)
        label = self._labels[document]
        if self._format.problem_type == MULTI_LABEL:
            label = np.bincount(label[label >= 0], minlength=len(self._format.class_names))
        return Example(framed, label)

    def spans(self, index: int) -> list[range]:
        """Returns where the text of a row lies in the corpus."""
        document = self._chosen[index]
        return [range(self._offsets[document], self._offsets[document + 1])[: self._source.row_length]]


def ids_as_labels(names: Sequence[str]) -> dict[str, int]:
    """Returns each class id by its text. If some class is named by a number, ids are ambiguous, and there are none."""
    return {} if any(map(label_values.is_number, names)) else {str(index): index for index in range(len(names))}


def _as_list(label: Label) -> list[str]:
    return label if isinstance(label, list) else [label]
