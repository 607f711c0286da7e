"""Pax's constant batches, for timing a model without data."""

from typing import Any

import numpy as np

from rebec.core.config import Config, Configurable, instantiate, template_field
from rebec.core.errors import ConfigError
from rebec.core.hints import Count
from rebec.data.base import BaseInput
from rebec.layers.nested_map import NestedMap


class SyntheticLmData(Configurable):
    """A generator of constant language-model batches, in which every token is 1 and nothing is padding."""

    name: str = "input"
    batch_size: Count = 0
    seq_len: Count = 0

    def batch(self) -> NestedMap:
        ones = np.ones((self.batch_size, self.seq_len), np.int32)
        return NestedMap(
            ids=ones,
            labels=ones,
            weights=np.ones(ones.shape, np.float32),
            paddings=np.zeros(ones.shape, np.float32),
            segment_ids=ones,
            segment_pos=ones * np.arange(self.seq_len, dtype=np.int32),
            eval_sample_weights=np.ones(self.batch_size, np.float32),
        )


class LingvoInputAdaptor(BaseInput):
    """An input that serves the batches of the generator in `input`, which also sets the batch size."""

    input: Config[Any] = template_field(None)
    num_batches: Count | None = None

    def __post_init__(self) -> None:
        if self.input is None or self.batch_size is not None:
            raise ConfigError(
                "LingvoInputAdaptor needs `input`, and takes the batch size from it: leave its own unset."
            )
        self._generator = instantiate(self.input)
        self.reset()

    def get_next(self) -> NestedMap:
        if self._served == self.num_batches:
            raise StopIteration
        self._served += 1
        return self._generator.batch()

    def reset(self) -> None:
        self._served = 0
