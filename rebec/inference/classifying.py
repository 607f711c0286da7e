"""Classifies texts, with a few compiled shapes for all lengths. C: the model's classes, or the numbers it predicts."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.typing import VariableDict
from jax.sharding import NamedSharding, PartitionSpec

from rebec.core import hardware, sharding, terminal
from rebec.core.errors import ConfigError
from rebec.data import labelled_texts, packing
from rebec.data.framing import Framed
from rebec.data.records import Record
from rebec.data.tokenizers import Tokenizer
from rebec.layers.class_metrics import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from rebec.layers.classifier import BertClassifierModel
from rebec.weights.bound_model import BoundModel

_GIVEN = Path("The input")  # In a message, this stands where a file's name would.
_CPU_PASS_TOKENS = 512
_ACCELERATOR_PASS_TOKENS = 8192
_TEXTS_ARRANGED = 2048  # So many texts are packed into rows at a time.


class Prediction(NamedTuple):
    """What a classifier says about one text or pair."""

    # The likeliest class, the list of classes with a probability above one half, or the predicted number or numbers.
    label: str | list[str] | float | list[float]
    probabilities: dict[str, float] | None  # By the name of the class. A model that predicts numbers has None.


class Reading(NamedTuple):
    """How a classifier's training input reads texts. Prediction reads them alike."""

    text_field: str
    pair_field: str | None
    label_field: str
    length: int | None
    truncate: bool

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Reading":
        """Takes the settings of a job or a run, by path."""
        return cls(
            settings.get("train_input.text_field", "text"),
            settings.get("train_input.row_format.pair_field", labelled_texts.AUTO),
            settings.get("train_input.row_format.label_field", "label"),
            settings.get("train_input.seq_len"),
            settings.get("train_input.truncate", False),
        )

    def texts_of(self, item: object, number: int) -> tuple[str, str, str]:
        """Returns the two texts of a text, a pair or a record, and the name of that item for a message."""
        if isinstance(item, Record):
            fields = labelled_texts.fields_of(item, self.text_field, self.pair_field, self.label_field)
            return *labelled_texts.texts_of(item, fields), item.where
        place = Record(_GIVEN, number, {}, "record")
        if isinstance(item, Mapping):
            return self.texts_of(place._replace(fields=dict(item)), number)
        texts = list(item) if isinstance(item, tuple | list) and len(item) == 2 else [item, None]
        record = place._replace(fields=dict(zip(("text", "text_pair"), texts, strict=True)))
        return *labelled_texts.texts_of(record, labelled_texts.Fields("text", "text_pair")), record.where


def encode(items: Any, reading: Reading, tokenizer: Tokenizer, is_framed: bool, positions: int) -> list[Framed]:
    """Returns the model's input for each text, pair or record, and refuses the first one that it cannot read."""
    is_one = isinstance(items, str | bytes | Mapping | Record) or not isinstance(items, Iterable)
    texts = [reading.texts_of(item, number) for number, item in enumerate([items] if is_one else items, start=1)]
    ids = labelled_texts.encode(tokenizer, (text for first, second, _ in texts for text in (first, second)))
    length = min(reading.length or positions, positions)
    inputs = []
    for (*_, where), first, second in zip(texts, ids, ids, strict=True):
        size = len(first) + len(second) + labelled_texts.special_tokens(tokenizer, is_framed, len(second) > 0)
        if size > length and not reading.truncate:
            longer = f"MAX_SEQ_LEN={size}, or " if size <= positions else ""
            raise ConfigError(
                f"{where} has {size:,} tokens, and the model reads {length:,}. Set {longer}TRUNCATE=True to cut it."
            )
        inputs.append(labelled_texts.model_input(tokenizer, first, second, is_framed, length))
    return inputs


def logits(bound: BoundModel, variables: VariableDict, inputs: Sequence[Framed], positions: int) -> np.ndarray:
    """Returns the logits [N, C] of N inputs, none of which has more than `positions` tokens."""
    model = _classifier(bound)
    no_label = np.zeros((), np.int32) if model.problem_type == SINGLE_LABEL else np.zeros(len(model.class_names), "f4")
    results = np.zeros((len(inputs), len(model.class_names)), np.float32)
    advance = terminal.progress("Classified", len(inputs), "texts")
    for length, rows in _passes(bound, [len(tokens.ids) for tokens in inputs], positions):
        examples = [[packing.Example(inputs[index], no_label) for index in row] for row in rows]
        if model.reads_frames:
            batch = packing.packed(examples, length, packing.places_in_row(length), no_label)
        else:
            batch = packing.padded([row[0] if row else None for row in examples], length, no_label)
            del batch["type_ids"]
        indices = [index for row in rows for index in row]
        results[indices] = np.asarray(_program(bound)(variables, bound.put(batch)))[batch.weights > 0]
        advance(len(indices))
    return results


def predictions(bound: BoundModel, all_logits: np.ndarray) -> list[Prediction]:
    """Returns the prediction for each row of logits [N, C]."""
    model = _classifier(bound)
    names = model.class_names
    if model.problem_type == REGRESSION:
        return [Prediction(row[0] if len(row) == 1 else row, None) for row in all_logits.tolist()]
    wide = all_logits.astype(np.float64)
    if model.problem_type == MULTI_LABEL:
        labels: list[Any] = [[names[index] for index in np.flatnonzero(row > 0).tolist()] for row in wide]
        logprobs = -np.logaddexp(0, -wide)
    else:
        labels = [names[index] for index in wide.argmax(axis=1)]
        logprobs = wide - np.logaddexp.reduce(wide, axis=1, keepdims=True)
    rows = zip(labels, np.exp(logprobs).tolist(), strict=True)
    return [Prediction(label, dict(zip(names, row, strict=True))) for label, row in rows]


def _passes(bound: BoundModel, sizes: Sequence[int], positions: int) -> Iterator[tuple[int, list[list[int]]]]:
    """Yields the length of each pass's rows, and the indices of the texts in each row. Each length has one shape."""
    packs = bound.model.reads_frames  # As in training, only the open encoders share rows.
    by_length = collections.defaultdict(list)
    for index, size in enumerate(sizes):
        length = 128 if packs else 32
        while length < size:
            length *= 4
        by_length[min(length, positions)].append(index)
    tokens = _CPU_PASS_TOKENS if hardware.current().platform == "cpu" else _ACCELERATOR_PASS_TOKENS
    shards = sharding.num_shards(bound.batch_axes, bound.mesh)
    for length, indices in by_length.items():
        rows = []
        for start in range(0, len(indices), _TEXTS_ARRANGED):
            part = indices[start : start + _TEXTS_ARRANGED]
            places = packing.places_in_row(length) if packs else 1
            arranged = packing.arrange([sizes[index] for index in part], length, places)
            rows += [[part[place] for place in row] for row in arranged]
        count = math.ceil(tokens / length / shards) * shards
        rows += [[]] * (-len(rows) % count)
        for start in range(0, len(rows), count):
            yield length, rows[start : start + count]


def _classifier(bound: BoundModel) -> BertClassifierModel:
    assert isinstance(bound.model, BertClassifierModel)
    return bound.model


@functools.lru_cache(maxsize=8)
def _program(bound: BoundModel) -> Callable[..., jax.Array]:
    replicated = NamedSharding(bound.mesh, PartitionSpec())
    return jax.jit(lambda variables, batch: bound.outputs(variables, batch)["logits"], out_shardings=replicated)
