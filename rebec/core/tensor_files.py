"""Reads and writes safetensors files. Reads are memory-mapped, so taking a slice of a tensor reads only that slice."""

import json
import math
from collections.abc import Iterable
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from rebec.core.errors import ConfigError

WHOLE = "model.safetensors"  # The name of a file that holds all of a model's weights.

_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "BOOL": "bool", "C": "complex"}
_LENGTH_BYTES = 8  # The file starts with the length of its JSON header.


def read(file: Path) -> dict[str, np.ndarray]:
    """Returns the file's tensors by name, as read-only views of the memory-mapped file.

    The safetensors library only validates the file, since its slices are copies, which cannot be transposed first.
    """
    try:
        with safetensors.safe_open(file, "numpy") as checked:
            names = checked.keys()
    except (OSError, UnicodeError, safetensors.SafetensorError) as error:
        raise ConfigError(f"{file} is not a whole safetensors file: {error}. Fetch or write it again.") from None
    content = np.asarray(np.memmap(file, np.uint8, "r"))
    start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES].tobytes(), "little")
    header = json.loads(content[_LENGTH_BYTES:start].tobytes())

    def view(name: str, dtype: str, shape: list[int], data_offsets: list[int]) -> np.ndarray:
        kind = dtype.rstrip("0123456789")
        if kind not in _KINDS or dtype == "F4":
            raise ConfigError(f"{file} holds {name} as {dtype}, which Rebec lacks. Use weights that are not quantized.")
        numpy_dtype = jnp.dtype(dtype.replace(kind, _KINDS[kind]))
        return np.frombuffer(content, numpy_dtype, math.prod(shape), start + data_offsets[0]).reshape(shape)

    return {name: view(name, **header[name]) for name in names}


def metadata(file: Path) -> dict[str, str]:
    """Returns the metadata in the file's header. It is empty for a damaged file, which `read` refuses."""
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            return opened.metadata() or {}
    except (OSError, safetensors.SafetensorError):
        return {}


def write(file: Path, tensors: Iterable[tuple[str, np.ndarray]], metadata: dict[str, str]) -> None:
    """Writes pairs of a name and a tensor to a safetensors file, with the permissions of any ordinary file."""
    file.touch()
    mode = file.stat().st_mode  # The library would let only its owner read the file.
    safetensors.numpy.save_file({name: np.require(x, requirements="C") for name, x in tensors}, file, metadata)
    file.chmod(mode)
