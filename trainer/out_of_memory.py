"""Whether a program fits its devices, and what to say when it does not."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from rebec.core import memory
from rebec.core.errors import ConfigError
from rebec.core.memory import bytes_per_device, in_units
from rebec.data.base import num_rows
from rebec.trainer.program import Program
from rebec.weights.bound_model import BoundModel


def check(program: Program, compiled: Any = None) -> None:
    """On a CPU the system would kill the process without a word. Before compiling, only the gradients are known."""
    state, usage = program.abstract_state, compiled and compiled.memory_analysis()
    temporaries = usage.temp_size_in_bytes if usage else None
    gradients = bytes_per_device(program.model.trained_of(state.weights)) // 2  # They may be in bfloat16.
    if bytes_per_device(state) + (temporaries or gradients) > memory.capacity(program.mesh.size):
        raise _out_of_memory(program, temporaries)


@contextlib.contextmanager
def explained(subject: Program | BoundModel) -> Iterator[None]:
    """Turns a lack of memory into an error that says what training a program, or only using a model, needs."""
    try:
        yield
    except ConfigError:
        raise
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        if (
            isinstance(error, MemoryError)
            or str(error).startswith("RESOURCE_EXHAUSTED")
            or "Out of memory" in str(error)
        ):
            if isinstance(subject, BoundModel):
                raise _out_of_memory_in_use(subject) from error
            raise _out_of_memory(subject, None) from error
        raise


def _out_of_memory(program: Program, temporaries: int | None) -> ConfigError:
    state = program.abstract_state
    rest = (
        f"{in_units(temporaries)} for gradients and activations"
        if temporaries
        else "more for gradients and activations"
    )
    return ConfigError(
        f"Out of memory: each device has {in_units(memory.capacity(program.mesh.size))}, and needs "
        f"{in_units(bytes_per_device(state.weights))} for weights, {in_units(bytes_per_device(state.optimizer))} for "
        f"optimizer state, and {rest}, with {num_rows(program.abstract_batch)} rows in a batch.\n"
        "For fewer activations, raise GRAD_ACCUM_STEPS or set USE_REPEATED_LAYER=True; `rebec plan` finds what fits.\n"
        "For fewer weights, lower NUM_LAYERS, MODEL_DIMS, HIDDEN_DIMS or VOCAB_SIZE, or use more devices."
    )


def _out_of_memory_in_use(model: BoundModel) -> ConfigError:
    return ConfigError(
        f"Out of memory: each device has {in_units(memory.capacity(model.mesh.size))}, and needs "
        f"{in_units(bytes_per_device(model.abstract_weights))} for weights and more for activations.\n"
        "Use more devices, or a smaller batch or a shorter text."
    )
