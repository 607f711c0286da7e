"""Arrays that stay on disk until a part of them is needed, so that a model larger than the host can pass through it."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

Box = tuple[slice, ...]  # A start and a stop along every axis.

_LEAST_PIECE_BYTES = 2**20


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """An array whose values are read only by `np.asarray`. Indexing and transposing read nothing.

    For example, `np.asarray(stacked[3].transposed()[:8])` reads 8 columns of the fourth layer's matrix.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Box], np.ndarray]

    @classmethod
    def of(cls, array: Any) -> "StoredArray":
        """Wraps an array that is already in memory, on the host or on devices."""
        return cls(array.shape, np.dtype(array.dtype), lambda box: np.asarray(array)[box])

    @classmethod
    def stacked(cls, parts: Sequence["StoredArray"]) -> "StoredArray":
        """Returns the parts along a new first axis, as `np.stack` does."""
        if len({part.shape for part in parts}) > 1:
            raise ValueError("The parts differ in shape.")

        def read(box: Box) -> np.ndarray:
            return np.stack([part.read(box[1:]) for part in parts[box[0]]])

        return cls((len(parts), *parts[0].shape), parts[0].dtype, read)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(tuple(slice(0, size) for size in self.shape)), dtype)

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> "StoredArray":
        entries = index if isinstance(index, tuple) else (index,)
        entries += (slice(None),) * (len(self.shape) - len(entries))
        picked: list[int | range] = [range(size)[entry] for size, entry in zip(self.shape, entries, strict=True)]

        def read(box: Box) -> np.ndarray:
            sides = iter(box)
            spans = [axis[next(sides)] if isinstance(axis, range) else range(axis, axis + 1) for axis in picked]
            values = self.read(tuple(slice(span.start, span.stop) for span in spans))
            return values.reshape([side.stop - side.start for side in box])

        return StoredArray(tuple(len(axis) for axis in picked if isinstance(axis, range)), self.dtype, read)

    def transposed(self) -> "StoredArray":
        """Returns the array with its last two axes swapped."""
        *leading, rows, columns = self.shape

        def read(box: Box) -> np.ndarray:
            return self.read((*box[:-2], box[-1], box[-2])).swapaxes(-1, -2)

        return StoredArray((*leading, columns, rows), self.dtype, read)

    def unflattened(self, width: int) -> "StoredArray":
        """Returns the array with its last axis split in two, of which the second has the size `width`."""
        if self.shape[-1] % width:
            raise ValueError(f"{width} does not divide {self.shape[-1]}.")

        def read(box: Box) -> np.ndarray:
            flat = self.read((*box[:-2], slice(box[-2].start * width, box[-2].stop * width)))
            return flat.reshape(*flat.shape[:-1], -1, width)[..., box[-1]]

        return StoredArray((*self.shape[:-1], self.shape[-1] // width, width), self.dtype, read)

    def slices(self, rank: int) -> Iterator["StoredArray"]:
        """Yields the array's slices along its first `rank` axes, such as each layer of a stacked weight."""
        return (self[position] for position in np.ndindex(self.shape[:rank]))


def piece_axes(shape: Sequence[int], dtype: DTypeLike) -> int:
    """Returns how many leading axes an array is cut along, to store it or to copy it in pieces.

    A piece is at least a matrix and at least a megabyte, so a large stacked weight is cut into its layers.
    """
    piece_bytes = (math.prod(shape[rank:]) * np.dtype(dtype).itemsize for rank in range(1, len(shape) - 1))
    return sum(size >= _LEAST_PIECE_BYTES for size in piece_bytes)
