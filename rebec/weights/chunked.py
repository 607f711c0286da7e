"""Reads a checkpoint's arrays in parts, straight from TensorStore. Orbax would restore each array whole."""

import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rebec.core import storage
from rebec.core.stored_arrays import Box

if TYPE_CHECKING:
    from tensorstore import TensorStore

CHUNK_BYTES = 2**25  # The size of the largest chunk that a save writes. A read decompresses whole chunks.

_CACHE_BYTES = 4 * CHUNK_BYTES


class Reader:
    """Reads the arrays in one Orbax folder."""

    def __init__(self, folder: Path) -> None:
        self._url = str(folder) if storage.is_remote(folder) else {"driver": "file", "path": f"{folder.resolve()}/"}
        self._opened = functools.lru_cache(1)(self._open)  # An open array holds its cache.

    def read(self, name: str, box: Box) -> np.ndarray:
        return self._opened(name)[box].read().result()

    def chunks(self, name: str) -> Iterator[Box]:
        """Yields the box of each chunk in which an array is stored."""
        array = self._opened(name)
        axes = zip(array.shape, _chunk_shape(array), strict=True)
        sides = [[slice(start, min(start + step, size)) for start in range(0, size, step)] for size, step in axes]
        return itertools.product(*sides)

    def _open(self, name: str) -> "TensorStore":
        import tensorstore

        def with_cache(cache_bytes: int) -> "TensorStore":
            spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": self._url, "path": name}}
            context = tensorstore.Context({"cache_pool": {"total_bytes_limit": cache_bytes}})
            return tensorstore.open(spec, read=True, context=context, recheck_cached=False).result()

        array = with_cache(_CACHE_BYTES)
        itemsize = array.dtype.numpy_dtype.itemsize
        if math.prod(_chunk_shape(array)) * itemsize > CHUNK_BYTES:
            # Such a chunk holds many layers, and would otherwise be decompressed again for each of them.
            return with_cache(_CACHE_BYTES + array.size * itemsize)
        return array


def _chunk_shape(array: "TensorStore") -> list[int]:
    return [size or 1 for size in array.chunk_layout.read_chunk.shape or ()]


def checksum_part(values: np.ndarray, box: Box, shape: tuple[int, ...]) -> int:
    """Returns what the `values` in `box` add to `checkpoints.checksum` of an array of `shape`, modulo 2**32.

    That checksum weighs each element by 2 * index + 1. The index is a sum over the axes, so sums along each axis give
    the same result without an array of indices.
    """
    bits = values.view(f"uint{8 * values.itemsize}")
    total = int(bits.sum(dtype=np.uint32))
    for axis, side in enumerate(box):
        others = tuple(other for other in range(bits.ndim) if other != axis)
        positions = np.arange(side.start, side.stop, dtype=np.uint32)
        weighted = (positions * bits.sum(others, np.uint32)).sum(dtype=np.uint32)
        total += 2 * math.prod(shape[axis + 1 :]) * int(weighted)
    return total % 2**32
