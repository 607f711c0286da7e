"""Recognises the error of a device that has run out of memory, and explains it for a model that is not training."""

import contextlib
from collections.abc import Iterator

import jax

from rebec.core import memory
from rebec.core.errors import ConfigError
from rebec.core.memory import bytes_per_device, in_units
from rebec.weights.bound_model import BoundModel


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, ConfigError) or not isinstance(error, jax.errors.JaxRuntimeError | ValueError):
        return isinstance(error, MemoryError)
    return str(error).startswith("RESOURCE_EXHAUSTED") or "Out of memory" in str(error)


@contextlib.contextmanager
def explained(model: BoundModel) -> Iterator[None]:
    """Turns running out of memory in the block into a `ConfigError` that says how much the weights need."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise ConfigError(
            f"Out of memory: each device has {in_units(memory.capacity(model.mesh.size))}, and needs "
            f"{in_units(bytes_per_device(model.abstract_weights))} for weights and more for activations.\n"
            "Use more devices, or a smaller batch or a shorter text."
        ) from error
