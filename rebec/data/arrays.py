"""The input that serves batches from arrays."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import fiddle as fdl
import numpy as np
from flax import traverse_util

from rebec.core.config import Config
from rebec.core.errors import ConfigError
from rebec.data.indexed import DataInMemory, IndexedInput, refuse_negative_weights
from rebec.layers.nested_map import NestedMap


class ArrayInput(IndexedInput):
    """Serves the rows of arrays that have one row for each example. For example:

    Config(ArrayInput, arrays={"inputs": images, "labels": digits})
    """

    arrays: Any = None  # A dict of arrays, which may be nested or memory-mapped, or the config of what makes one.

    @classmethod
    def fill_in_config(cls, config: Config[Self], seed: int, cache_dir: str | None) -> None:
        super().fill_in_config(config, seed, cache_dir)
        if not isinstance(config.arrays, DataInMemory | fdl.Buildable | None):
            columns = _checked(config.arrays)
            shapes = [f"{'.'.join(names)} {array.dtype}{list(array.shape)}" for names, array in sorted(columns.items())]
            config.arrays = DataInMemory(traverse_util.unflatten_dict(columns), ", ".join(shapes))

    @functools.cached_property
    def _columns(self) -> dict[tuple[str, ...], np.ndarray]:
        if self.arrays is None:
            raise ConfigError(
                'There is no data. Set TRAIN_DATA = rebec.Config(rebec.ArrayInput, arrays={"inputs": x, "labels": y}). '
                "A run keeps no arrays, so to open it again, give the experiment too."
            )
        return _checked(self.arrays.value if isinstance(self.arrays, DataInMemory) else self.arrays)

    @property
    def num_examples(self) -> int:
        return len(next(iter(self._columns.values())))

    def read(self, indices: np.ndarray, epochs: np.ndarray) -> NestedMap:
        rows = {names: array[indices] for names, array in self._columns.items()}
        return NestedMap.FromNestedDict(traverse_util.unflatten_dict(rows))


def _checked(arrays: object) -> dict[tuple[str, ...], np.ndarray]:
    """Returns a nested dict of arrays as a flat one, and refuses all but numeric arrays with equally many rows."""
    columns = traverse_util.flatten_dict(dict(arrays)) if isinstance(arrays, Mapping) else {}
    if not columns or not all(isinstance(name, str) for names in columns for name in names):
        raise ConfigError('ArrayInput\'s arrays must be a dict of arrays, such as {"inputs": x, "labels": y}.')
    for names, value in columns.items():
        array = columns[names] = np.asarray(value if hasattr(value, "shape") else None)
        if array.dtype.kind == "O" and hasattr(value, "to_numpy"):
            raise ConfigError(f'{".".join(names)} has mixed or non-numeric dtypes. Try its .to_numpy("float32").')
        if not array.ndim or not array.size or array.dtype.kind in "USOMm":
            raise ConfigError(f"{'.'.join(names)} must be a NumPy array of numbers, with a row for each example.")
    if len({len(array) for array in columns.values()}) > 1:
        lengths = ", ".join(f"{'.'.join(names)} has {len(array):,}" for names, array in columns.items())
        raise ConfigError(f"ArrayInput's arrays must have equally many rows, but {lengths}.")
    refuse_negative_weights(columns.get(("weights",)))
    return columns
