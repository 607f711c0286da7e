"""The kind of device that a program is being traced for."""

from typing import NamedTuple

import jax


class Hardware(NamedTuple):
    platform: str  # "cpu", "gpu" or "tpu"
    compute_capability: str  # Of an NVIDIA GPU, such as "9.0"; otherwise empty.


def current() -> Hardware:
    device = jax.devices()[0]
    return Hardware(device.platform, getattr(device, "compute_capability", ""))
