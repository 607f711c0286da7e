"""What Rebec's checkpoints and Pax's have in common: a step, and weights that can be read onto any mesh."""

import abc
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rebec.core.hints import Arrays

COMMIT_FILE = "commit_success.txt"  # In an object store, Orbax marks a finished save with this file.

Shapes = Mapping[str, jax.ShapeDtypeStruct]


class SavedStep(abc.ABC):
    """The folder of one saved step. Nothing is read until a method needs it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def step(self) -> int:
        return int(self.folder.name.removeprefix("checkpoint_"))

    @abc.abstractmethod
    def stored_weights(self) -> Shapes:
        """Returns the shape and dtype of each stored weight, by path."""

    @abc.abstractmethod
    def read_weights(self, wanted: Shapes) -> Arrays:
        """Reads the weights straight onto the shardings of `wanted`, and refuses other names, shapes or dtypes."""

    def weights_on_host(self) -> dict[str, np.ndarray]:
        """Returns the weights as NumPy arrays, by path. It needs neither the model nor an accelerator."""
        host = NamedSharding(Mesh(jax.local_devices(backend="cpu")[:1], "host"), PartitionSpec())
        wanted = {path: stored.update(sharding=host) for path, stored in self.stored_weights().items()}
        return jax.device_get(self.read_weights(wanted))


def first_misfit(stored: Shapes, wanted: Shapes) -> str | None:
    """Describes the first array whose name, shape or dtype differs, if there is one."""

    def described(shapes: Shapes, name: str) -> str:
        return f"{shapes[name].dtype}{list(shapes[name].shape)}" if name in shapes else "absent"

    for name in sorted({*stored, *wanted}):
        if described(stored, name) != described(wanted, name):
            return f"{name} is {described(stored, name)} there and {described(wanted, name)} here"
    return None
