"""Reads a record that is already tokenised: its `input_ids`, and the fields that say which of them are scored."""

import contextlib
from typing import NamedTuple

import numpy as np

from rebec.core.errors import ConfigError
from rebec.data.messages import structured
from rebec.data.records import Record

UNSCORED = -100  # The label of a token that is not scored.
MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
# Other trainers keep a value for each token in these, which chooses or weighs what is scored.
_UNREAD = ("label", "label_ids", "label_mask", "mask", "loss_masks", "loss_weights", "weights")
FIELDS = ("input_ids", "labels", "attention_mask", "position_ids", "seq_lengths", *MASKS, *_UNREAD)


class Ids(NamedTuple):
    """The ids of a record, without its padding."""

    ids: np.ndarray
    is_scored: np.ndarray | None  # None stands for a document, which is cut into rows and scored throughout.


def has_mask(record: Record) -> bool:
    """Returns whether the record says which of its tokens are scored."""
    return _holds_list(record, "labels") or any(record.fields.get(name) is not None for name in MASKS)


def read(record: Record) -> Ids:
    """Returns the ids of a record. A token is scored if its label and every mask say so, unless it is the first."""
    ids = _numbers(record, "input_ids")
    for name in _UNREAD:
        if _holds_list(record, name):
            raise ConfigError(
                f"{record.where} has a list in {name!r}, which Rebec does not read. Name it 'labels' if it holds ids, "
                "or 'loss_mask' if it holds 0 and 1, or remove it."
            )

    def per_token(name: str) -> np.ndarray:
        numbers = _numbers(record, name)
        if len(numbers) != len(ids):
            raise ConfigError(
                f"{record.where} has {len(ids):,} input_ids and {len(numbers):,} numbers in {name!r}. Give one for "
                "each id, or write the record as 'prompt' and 'completion'."
            )
        return numbers

    def mask(name: str) -> np.ndarray:
        numbers = np.ones_like(ids) if record.fields.get(name) is None else per_token(name)
        if np.any((numbers != 0) & (numbers != 1)):
            raise ConfigError(f"{record.where}: {name!r} must hold only 0 and 1. Give each example a record.")
        return numbers == 1

    is_real = mask("attention_mask")
    if np.any((ids[is_real] < 0) | (ids[is_real] >= 2**31)):
        raise ConfigError(
            f"{record.where}: 'input_ids' has a number that is no token id. Mark padding in attention_mask."
        )
    restarts = record.fields.get("position_ids") is not None and np.any(
        np.diff(per_token("position_ids")[is_real]) != 1
    )
    if restarts or (record.fields.get("seq_lengths") is not None and len(_numbers(record, "seq_lengths")) > 1):
        raise ConfigError(f"{record.where} holds several packed examples. Give each a record, and Rebec packs them.")
    if not has_mask(record):
        return Ids(ids[is_real], None)
    is_scored = np.logical_and.reduce([is_real, *map(mask, MASKS)])
    if _holds_list(record, "labels"):
        labels = per_token("labels")
        is_scored &= labels != UNSCORED
        if np.any(labels[is_scored] != ids[is_scored]):
            raise ConfigError(
                f"{record.where}: each of the 'labels' must be the id at its own place, or {UNSCORED}. If they are "
                "shifted by one token, undo that, since Rebec shifts them."
            )
    is_scored = is_scored[is_real]
    is_scored[:1] = False  # Nothing comes before the first token to predict it from.
    return Ids(ids[is_real], is_scored)


def _holds_list(record: Record, name: str) -> bool:
    """Returns whether a field holds a list, also as a table spells it. A single label is the class of a text."""
    value = record.fields.get(name)
    return isinstance(value, list) or (isinstance(value, str) and value.startswith("["))


def _numbers(record: Record, name: str) -> np.ndarray:
    value = structured(record.fields[name], record, repr(name))
    # The types are checked first, since NumPy would widen every item of a list to the size of its longest text.
    if isinstance(value, list) and set(map(type, value)) <= {int, bool, float}:
        with contextlib.suppress(ValueError, OverflowError):
            numbers = np.array(value, np.int64)
            if numbers.tolist() == value:
                return numbers
    raise ConfigError(f"{record.where}: {name!r} must be a list of whole numbers, not {value!r:.60}.")
