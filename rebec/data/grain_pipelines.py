"""Looks into the transformations that make up a Grain dataset. Grain's classes are private, so it goes by name."""

import copy
from typing import Any

import grain

_INDICES_IN_EPOCH = 2**32  # Each epoch's random maps get a range of indices of their own.


class _Shifted(grain.MapDataset):
    """Reads its parent at `offset` past each index."""

    def __init__(self, parent: Any, offset: int) -> None:
        super().__init__(parent)
        self._offset = offset

    def __len__(self) -> int:
        return len(self._parent)

    def __getitem__(self, index: Any) -> Any:
        return self._parent[index + self._offset]


def in_epoch(dataset: Any, epoch: int) -> Any:
    """Returns a MapDataset with the same example at each index, in which each `random_map` draws anew for the epoch.

    Grain's own `repeat` would also shuffle anew, even beneath a slice, and so serve examples that are held out.
    """
    if not epoch or not _stages(dataset, "RandomMap"):
        return dataset
    result = copy.copy(dataset)
    result._parents = [in_epoch(parent, epoch) for parent in dataset.parents]
    if not type(dataset).__name__.startswith("RandomMap"):
        return result
    offset = epoch * _INDICES_IN_EPOCH
    result._parents = [_Shifted(result._parents[0], -offset)]
    return _Shifted(result, offset)


def is_batched(dataset: Any) -> bool:
    """Returns whether `.batch()` was applied to the dataset."""
    return bool(_stages(dataset, "BatchMapDataset", "BatchIterDataset"))


def repeats_a_shuffled_slice(dataset: Any) -> bool:
    """Returns whether the dataset repeats a slice of shuffled data, which has other examples in each repetition."""
    repeats = [stage for stage in _stages(dataset, "RepeatMap") if getattr(stage, "_reseed_each_epoch", True)]
    slices = [stage for repeat in repeats for stage in _stages(repeat, "SliceMap", "ReindexMap")]
    return any(_stages(stage, "ShuffleMap") for stage in slices if len(stage) < len(stage.parents[0]))


def _stages(dataset: Any, *prefixes: str) -> list[Any]:
    """Returns the dataset and those beneath it, if the name of their class starts with one of the prefixes."""
    own = [dataset] if type(dataset).__name__.startswith(prefixes) else []
    return own + [stage for parent in dataset.parents for stage in _stages(parent, *prefixes)]
