"""The base of inputs whose examples can be read by index: their order, their position, and what they hold out."""

import functools
import hashlib
import json
import logging
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Annotated, Any, Self

import jax
import numpy as np

from rebec.core import processes
from rebec.core.config import Config, instantiate
from rebec.core.config_trees import are_same
from rebec.core.errors import ConfigError
from rebec.core.hints import Amount
from rebec.core.tags import Bookkeeping, TrainingOnly
from rebec.data import copies, splits
from rebec.data.base import BaseInput, HeldOut, History, Outline, as_arrays
from rebec.data.text import MAX_EPOCHS
from rebec.layers.nested_map import NestedMap

_ONE_IN = 10  # An example is held out if this number divides its key. Stored runs rely on it.
_FEWEST_TO_HOLD_OUT = 20  # With fewer distinct examples, all are trained on.
_BYTES_AT_ONCE = 2**22

_log = logging.getLogger(__name__)


class DataInMemory:
    """Holds data within a config. Copies of the config share the data, and a run's records get only the description."""

    def __init__(self, value: Any, description: str) -> None:
        self.value = value
        self._description = description

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DataInMemory) and are_same(self.value, other.value)

    def __repr__(self) -> str:
        return f"<{self._description}>"


class IndexedInput(BaseInput):
    """Serves examples that are shuffled in each epoch for training, and otherwise come once and in order.

    `batch_size` counts the rows of all processes. A training batch is always full, and may span two epochs. The last
    batch of an evaluation may be short, so no model has to know about padding.
    """

    part: splits.Part = "all"  # The part of the examples to serve.
    # The number of training epochs, or None for no limit.
    num_epochs: Annotated[Amount | None, Bookkeeping, TrainingOnly] = None
    # Whether equal examples are separate observations (True) or copies (False). With None, the data decides.
    equal_by_chance: bool | None = None
    reset_for_eval: bool = True
    eval_loop_num_batches: int | None = None

    def __post_init__(self) -> None:
        if self.batch_size is None:
            raise ConfigError(f"{type(self).__name__} needs a batch_size.")
        if self.num_epochs is not None and not 0 < self.num_epochs <= MAX_EPOCHS:
            raise ConfigError(f"NUM_EPOCHS={self.num_epochs} must be above 0 and at most {MAX_EPOCHS:g}, or None.")
        self._batch_size = self.batch_size
        self._own_rows: Callable[[tuple[int, ...]], Sequence[int]] = lambda shape: range(shape[0])
        self._evaluation: Sequence[Config[BaseInput]] = ()
        self._order = functools.lru_cache(maxsize=1)(self._shuffled)
        self._next_row = 0

    @property
    def num_examples(self) -> int:
        raise NotImplementedError

    def read(self, indices: np.ndarray, epochs: np.ndarray) -> NestedMap:
        """Returns the examples at `indices` as a batch. `epochs` gives each one's epoch, for random augmentation."""
        raise NotImplementedError

    def get_next(self) -> NestedMap:
        start, count = self._next_row, len(self._served)
        if start >= self._last_row:
            raise StopIteration
        size = self._batch_size if self.is_training else min(self._batch_size, count - start)
        self._next_row += size
        epochs, places = np.divmod(start + np.asarray(self._own_rows((size, 1))), count)
        indices = np.empty_like(places)
        for epoch in range(epochs[0], epochs[-1] + 1):
            indices[epochs == epoch] = self._order(epoch)[places[epochs == epoch]]
        return self.read(indices, epochs)

    def reset(self) -> None:
        self._next_row = 0

    def get_state(self) -> Any:
        """Returns the number of rows served, which is alike in every process."""
        return self._next_row

    def set_state(self, state: Any) -> None:
        self._next_row = state

    def _shuffled(self, epoch: int) -> np.ndarray:
        if not self.is_training:
            return self._served
        # Unlike NumPy's newer generator, this one gives the same numbers in every release.
        return np.random.RandomState([self.input_random_seed or 0, epoch]).permutation(self._served)

    @functools.cached_property
    def _last_row(self) -> float:
        if not self.is_training:
            return len(self._served)
        return round(self.num_epochs * len(self._served), 6) if self.num_epochs else math.inf

    @functools.cached_property
    def _parts(self) -> int:
        """The number of parts in which to read all examples, so that each fits in memory."""
        example_bytes = sum(entry[0].nbytes for entry in jax.tree.leaves(self.batch_for_shapes()))
        return min(self.num_examples, 1 + self.num_examples * example_bytes // _BYTES_AT_ONCE)

    def _in_first_epoch(self, indices: np.ndarray) -> NestedMap:
        return self.read(indices, np.zeros_like(indices))

    @functools.cached_property
    def _hashes(self) -> np.ndarray:
        parts = np.array_split(np.arange(self.num_examples), self._parts)
        return np.concatenate([copies.checksums(self._in_first_epoch(part)) for part in parts])

    @functools.cached_property
    def checksums(self) -> np.ndarray | None:
        """The checksum of each example, whatever its weight, or None if there are too many examples to read all."""
        return self._hashes[:, 0]

    @functools.cached_property
    def _by_chance(self) -> bool:
        """Whether equal examples are separate observations, and so may be on both sides of a split."""
        if self.equal_by_chance is not None or self.checksums is None:
            return bool(self.equal_by_chance)
        sample = np.arange(0, self.num_examples, self._parts)
        return copies.are_chance(self.checksums, lambda: self._in_first_epoch(sample))

    def _keys(self, by_chance: bool) -> np.ndarray:
        """Returns the numbers that decide which examples are held out. Only copies of one example share a key."""
        assert self.checksums is not None
        return copies.numbered(self.checksums) if by_chance else self.checksums

    @functools.cached_property
    def _holds_out(self) -> bool:
        if self.part == "all" or self.checksums is None:
            return False
        is_held_out = np.unique(self._keys(self._by_chance)) % _ONE_IN == 0
        return len(is_held_out) >= _FEWEST_TO_HOLD_OUT and 0 < int(is_held_out.sum()) < len(is_held_out)

    @functools.cached_property
    def _left_out(self) -> np.ndarray:
        """The checksums of this training input's examples that are copies of an evaluation input's."""
        left_out = np.array([], np.uint64)
        for config in self._evaluation:
            if self.checksums is not None and issubclass(config.cls, IndexedInput) and config.part == "all":
                left_out = np.union1d(left_out, self._copies_in(instantiate(config)))
        return left_out

    def _copies_in(self, other: "IndexedInput") -> np.ndarray:
        """Returns the checksums of the examples that an evaluation input has too, other than by chance."""
        nothing = np.array([], np.uint64)
        if self.checksums is None or other.checksums is None or self._is_same_data(other):
            return nothing
        shared = np.intersect1d(self.checksums, other.checksums)
        if not shared.size or not self._by_chance:
            return shared
        if self.equal_by_chance is None:
            copies.refuse_more_than_chance(self.checksums, other.checksums, other.name)
        return nothing

    def _is_same_data(self, other: "IndexedInput") -> bool:
        return self.part == other.part and are_same(self.checksums, other.checksums)

    def _is_trained(self, holds_out: bool, by_chance: bool, left_out: np.ndarray) -> np.ndarray:
        assert self.checksums is not None
        return ~(np.isin(self.checksums, left_out) | (holds_out & (self._keys(by_chance) % _ONE_IN == 0)))

    @functools.cached_property
    def _served(self) -> np.ndarray:
        """The indices of the examples in this input's part."""
        if self.checksums is None:
            return np.arange(0 if self.part == "held_out" else self.num_examples)
        is_trained = self._is_trained(self._holds_out, self._holds_out and self._by_chance, self._left_out)
        if not is_trained.any():
            raise ConfigError(
                "TRAIN_DATA has only copies of what is in EVAL_DATA. Evaluate on other examples or, if the data is "
                "discrete, set equal_by_chance=True in TRAIN_DATA's config."
            )
        return np.flatnonzero(~is_trained if self.part == "held_out" else is_trained)

    def join_job(self, evaluation: Sequence[Config[BaseInput]], vocab_limit: int | None) -> None:
        self._evaluation = evaluation if self.is_training else ()

    def hold_out_for_training(self, evaluation: Mapping[str, BaseInput], history: History | None) -> HeldOut:
        empty = _empty_sets(evaluation)
        if empty:
            _log.info("Nothing is evaluated, since TRAIN_DATA can hold nothing out. To evaluate, set EVAL_DATA.")
        self.hold_out_for_scoring({name: other for name, other in evaluation.items() if name not in empty}, history)
        holds_out, left_out = self._holds_out, self._left_out
        by_chance = holds_out and self._by_chance
        if history and self.checksums is not None:  # What an earlier start has trained on stays trained on.
            earlier = json.loads(history.record or "{}")
            holds_out &= earlier.get("holds_out", False) and earlier.get("by_chance", False) == by_chance
            left_out = np.setdiff1d(left_out, self.checksums[self._trained_before(history)])
        record = {"holds_out": holds_out, "by_chance": by_chance, "left_out": left_out.tolist()}
        return HeldOut(json.dumps(record).encode(), empty)

    def _trained_before(self, history: History) -> np.ndarray:
        """Returns a mask of the examples that the run has not kept out of training."""
        record = json.loads(history.record or "{}")
        left_out = np.array(record.get("left_out", []), np.uint64)
        return self._is_trained(record.get("holds_out", False), record.get("by_chance", False), left_out)

    def hold_out_for_scoring(self, evaluation: Mapping[str, BaseInput], history: History | None) -> list[str]:
        if _empty_sets(evaluation):
            raise ConfigError("TRAIN_DATA can hold nothing out, so there is nothing to score. Set EVAL_DATA.")
        if history is None or self.checksums is None:
            return []
        is_trained = self._trained_before(history)
        trained_sets = []
        for name, other in evaluation.items():
            if not isinstance(other, IndexedInput) or other.checksums is None:
                continue
            if self._is_same_data(other):
                trained_sets.append(name)
                continue
            if other.part == "all":
                is_seen = np.isin(other.checksums, np.intersect1d(self._copies_in(other), self.checksums[is_trained]))
            else:
                keys = other._keys(self._by_chance)[other._served]
                is_seen = np.isin(keys, self._keys(self._by_chance)[is_trained])
            if count := is_seen.sum():
                raise ConfigError(
                    f"The run has trained on {count:,} examples of the set {name}. Give other examples in EVAL_DATA."
                )
        return trained_sets

    @classmethod
    def outline_from_config(cls, config: Config[Self]) -> Outline:
        return Outline(global_batch_size=config.batch_size, num_epochs=config.num_epochs, holds_out_by="content")

    @classmethod
    def config_for_whole_pass(cls, config: Config[Self]) -> Config[Self]:
        return config.clone().set(eval_loop_num_batches=None)

    def serve_own_rows(self, own_rows: Callable[[tuple[int, ...]], Sequence[int]]) -> int:
        if len(set(processes.gather(self.fingerprint_of_data()).values())) > 1:
            raise ConfigError(f"The processes have different data for the input {self.name}. Give each all of it.")
        self._own_rows = own_rows
        return self._batch_size

    def batch_for_shapes(self) -> NestedMap:
        first = as_arrays(self.read(np.zeros(1, int), np.zeros(1, int)))
        return jax.tree.map(lambda entry: np.broadcast_to(entry, (self._batch_size, *entry.shape[1:])), first)

    def resume_from_positions(self, step: int, positions: Sequence[str]) -> None:
        super().resume_from_positions(step, [*positions[:1]] * jax.process_count())

    def last_step_of_epochs(self, step: int = 0, positions: Sequence[str] = ()) -> int | None:
        if not self.num_epochs:
            return None
        row = int(positions[0]) if positions and positions[0].isdigit() else step * self._batch_size
        return step + max(0, math.ceil((self._last_row - row) / self._batch_size))

    def fingerprint_of_data(self) -> str:
        if self.checksums is None:
            hashes = copies.checksums(self._in_first_epoch(np.zeros(1, int)))
        else:
            hashes = self._hashes[self._served]
        return hashlib.sha256(str(self.num_examples).encode() + hashes.tobytes()).hexdigest()

    def identity_of_whole_pass(self) -> Hashable:
        return self.fingerprint_of_data()

    def summary_of_data(self) -> str:
        others = self.num_examples - len(self._served)
        ending = f", and {others:,} more that are left to evaluation" if others else ""
        return f"Data: {len(self._served):,} examples in batches of {self._batch_size}{ending}"


def refuse_negative_weights(weights: object) -> None:
    """Refuses the `weights` of a batch or a dataset if any is below 0, since they would give no weighted mean."""
    if isinstance(weights, np.ndarray) and weights.dtype.kind in "if" and (weights < 0).any():
        raise ConfigError("The data's weights must be 0 or more. Give other factors another name, for a LOSS to read.")


def _empty_sets(evaluation: Mapping[str, BaseInput]) -> list[str]:
    indexed = {name: other for name, other in evaluation.items() if isinstance(other, IndexedInput)}
    return [name for name, other in indexed.items() if other.part == "held_out" and not other._holds_out]
