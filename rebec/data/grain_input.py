"""The input that serves batches from a Grain dataset."""

import functools
import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Self

import fiddle as fdl
import numpy as np

from rebec.core.config import Config
from rebec.core.errors import ConfigError
from rebec.data import copies
from rebec.data.indexed import DataInMemory, IndexedInput, refuse_negative_weights
from rebec.layers.nested_map import NestedMap

MOST_COMPARED = 100_000  # A larger dataset is not read ahead, so it holds nothing out and is compared with no other.
_READ_TWICE = 32  # So many examples are read twice, to find random numbers that have no seed.


class GrainInput(IndexedInput):
    """Serves a Grain dataset whose elements are single examples, each a dict of arrays. For example:

        Config(GrainInput, dataset=grain.MapDataset.source(records).map(parse))

    A finite MapDataset is shuffled, and each process reads only its own rows. Any other dataset is a stream: every
    process reads all of it in its own order, and keeps its own rows.
    """

    dataset: Any = None  # A MapDataset or an IterDataset, or the config of what makes one.

    def __post_init__(self) -> None:
        import grain  # The import takes a second, so commands that read no data should not pay for it.

        from rebec.data import grain_pipelines

        super().__post_init__()
        self._source = self.dataset.value if isinstance(self.dataset, DataInMemory) else self.dataset
        if not isinstance(self._source, grain.MapDataset | grain.IterDataset):
            raise ConfigError(f"GrainInput's dataset must be one of Grain's, not a {type(self._source).__name__}.")
        if grain_pipelines.is_batched(self._source):
            raise ConfigError("GrainInput makes the batches itself. Leave .batch() out, and set BATCH_SIZE.")
        is_endless = isinstance(self._source, grain.MapDataset) and len(self._source) == sys.maxsize
        self._is_stream = is_endless or isinstance(self._source, grain.IterDataset)
        if self._is_stream and self.num_epochs:
            raise ConfigError("NUM_EPOCHS needs a MapDataset without .repeat(). For a stream, set NUM_TRAIN_STEPS.")
        if self.is_training and grain_pipelines.repeats_a_shuffled_slice(self._source):
            raise ConfigError(
                "Grain shuffles anew beneath a slice for each .repeat(), so training would reach the examples outside "
                "the slice. Leave .repeat() out, or give it reseed_each_epoch=False."
            )
        self._in_epoch = functools.lru_cache(maxsize=2)(functools.partial(grain_pipelines.in_epoch, self._source))
        if is_endless and not self.is_training and self.part == "all":
            raise ConfigError(f"The evaluation input {self.name} never ends. Leave .repeat() out.")
        if not self._is_stream and not len(self._source):
            raise ConfigError(f"The dataset of the input {self.name} is empty.")

    @classmethod
    def fill_in_config(cls, config: Config[Self], seed: int, cache_dir: str | None) -> None:
        super().fill_in_config(config, seed, cache_dir)
        if not isinstance(config.dataset, DataInMemory | fdl.Buildable):
            config.dataset = DataInMemory(config.dataset, "a Grain dataset")

    @property
    def num_examples(self) -> int:
        """The length of a finite MapDataset. It is 0 for a stream."""
        return 0 if self._is_stream else len(self._source)

    @functools.cached_property
    def checksums(self) -> np.ndarray | None:
        if (copies.checksums(self._first(_READ_TWICE)) != copies.checksums(self._first(_READ_TWICE))).any():
            raise ConfigError(
                f"The dataset of the input {self.name} gives other examples each time it is read, so a run could "
                "neither hold any out nor resume. Draw random numbers from the rng of .random_map(f, seed=0)."
            )
        return super().checksums if 0 < self.num_examples <= MOST_COMPARED else None

    def _first(self, count: int) -> NestedMap:
        if not self._is_stream:
            return self._in_first_epoch(np.arange(min(count, self.num_examples)))
        examples = list(itertools.islice(self._source, count))
        if not examples:
            raise ConfigError(f"The dataset of the input {self.name} is empty.")
        return _stacked(examples)

    def read(self, indices: np.ndarray, epochs: np.ndarray) -> NestedMap:
        if self._is_stream:  # Only the first example is ever read by index, for its shapes and the fingerprint.
            return self._first(1)
        places = zip(epochs.tolist(), indices.tolist(), strict=True)
        return _stacked([self._in_epoch(epoch)[index] for epoch, index in places])

    @functools.cached_property
    def _stream(self) -> Any:
        return iter(self._source)

    def get_next(self) -> NestedMap:
        if not self._is_stream:
            return super().get_next()
        examples = list(itertools.islice(self._stream, self._batch_size))
        if len(examples) < (self._batch_size if self.is_training else 1):
            raise StopIteration
        return _stacked([examples[row] for row in self._own_rows((len(examples), 1))])

    def reset(self) -> None:
        super().reset()
        vars(self).pop("_stream", None)

    def get_state(self) -> Any:
        return self._stream.get_state() if self._is_stream else super().get_state()

    def set_state(self, state: Any) -> None:
        if self._is_stream:
            self._stream.set_state(state)
        else:
            super().set_state(state)

    def summary_of_data(self) -> str:
        return f"Data: a stream, in batches of {self._batch_size}" if self._is_stream else super().summary_of_data()


def _stacked(examples: Sequence[Any]) -> NestedMap:
    def stack(values: Sequence[Any]) -> Any:
        if isinstance(values[0], Mapping):
            return NestedMap({name: stack([value[name] for value in values]) for name in values[0]})
        return np.stack(values)

    if any(example is None for example in examples):
        raise ConfigError("The Grain dataset lacks an example. After .filter(), add .to_iter_dataset().")
    if not isinstance(examples[0], Mapping):
        raise ConfigError('Each element of a Grain dataset must be a dict, such as {"inputs": x, "labels": y}.')
    try:
        batch = stack(examples)
    except (ValueError, KeyError):
        raise ConfigError("The examples of a Grain dataset must have equal entries and shapes. Pad them.") from None
    refuse_negative_weights(batch.get("weights"))
    return batch
