"""Reads and writes safetensors files, one tensor at a time.

The safetensors library only validates files. It reads a tensor before it can be transposed and cut, and writes a file
only from tensors that are all in memory.
"""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors
from jax.typing import DTypeLike

from rebec.core.errors import ConfigError
from rebec.core.stored_arrays import Box, StoredArray, piece_axes

WHOLE = "model.safetensors"  # The name of a file that holds all of a model's weights.

_DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(jnp.bfloat16),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_LENGTH_BYTES = 8  # The file starts with the length of its JSON header.
_BLOCK_SIZE = 2**22  # The number of elements that are converted at once.


def read(file: Path) -> dict[str, StoredArray]:
    """Returns the file's tensors by name. Their values stay on disk until they are asked for."""
    try:
        with safetensors.safe_open(file, "numpy") as checked:
            names = checked.keys()
    except (OSError, UnicodeError, safetensors.SafetensorError) as error:
        raise ConfigError(f"{file} is not a whole safetensors file: {error}. Fetch or write it again.") from None
    with open(file, "rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(_LENGTH_BYTES), "little")))
        start = stream.tell()

    def stored(name: str, dtype: str, shape: list[int], data_offsets: list[int]) -> StoredArray:
        if dtype not in _DTYPES:
            raise ConfigError(f"{file} holds {name} as {dtype}, which Rebec lacks. Use weights that are not quantized.")

        def read_box(box: Box) -> np.ndarray:
            # Each read has a map of its own, so that the pages leave this process with the result.
            content = np.memmap(file, np.uint8, "r")
            values = np.frombuffer(content, _DTYPES[dtype], math.prod(shape), start + data_offsets[0])
            return values.reshape(shape)[box]

        return StoredArray(tuple(shape), _DTYPES[dtype], read_box)

    return {name: stored(name, **header[name]) for name in names}


def metadata(file: Path) -> dict[str, str]:
    """Returns the metadata in the file's header. It is empty for a damaged file, which `read` refuses."""
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            return opened.metadata() or {}
    except (OSError, safetensors.SafetensorError):
        return {}


def written_dtype(array: StoredArray, float_dtype: DTypeLike | None) -> np.dtype:
    """Returns the dtype in which `write` stores an array."""
    return np.dtype(float_dtype) if float_dtype and jnp.issubdtype(array.dtype, jnp.floating) else array.dtype


def write(
    file: Path, tensors: Mapping[str, StoredArray], metadata: Mapping[str, str], float_dtype: DTypeLike | None = None
) -> None:
    """Writes tensors by name to a safetensors file. With `float_dtype`, floating-point tensors are converted to it."""
    dtypes = {name: written_dtype(array, float_dtype) for name, array in tensors.items()}
    names = sorted(tensors, key=lambda name: -dtypes[name].itemsize)  # In this order, every tensor is aligned.
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    start = 0
    for name in names:
        if dtypes[name] not in _CODES:
            raise ConfigError(f"{name} is {dtypes[name]}, which cannot be exported. Store it in a wider type.")
        stop = start + math.prod(tensors[name].shape) * dtypes[name].itemsize
        header[name] = {"dtype": _CODES[dtypes[name]], "shape": tensors[name].shape, "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    with open(file, "wb") as stream:
        stream.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for name in names:
            for piece in tensors[name].slices(piece_axes(tensors[name].shape, tensors[name].dtype)):
                stream.writelines(_as_bytes(name, np.atleast_1d(np.asarray(piece)), dtypes[name]))


def _as_bytes(name: str, values: np.ndarray, dtype: np.dtype) -> Iterator[bytes]:
    """Yields the values in `dtype` and in C order, in blocks of rows, so that no whole second copy is made."""
    rows = max(1, _BLOCK_SIZE // max(1, math.prod(values.shape[1:])))
    for top in range(0, len(values), rows):
        block = values[top : top + rows]
        with np.errstate(over="ignore"):
            converted = block.astype(dtype, order="C")
        if dtype == np.float16 and np.any(np.isinf(converted) & np.isfinite(block)):
            raise ConfigError(f"{name} has values that are too large for float16. Export it as bfloat16 or float32.")
        yield converted.tobytes()
