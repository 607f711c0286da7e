"""The kind of device that a program is being traced for."""

from typing import NamedTuple

import jax


class Hardware(NamedTuple):
    platform: str  # "cpu", "gpu" or "tpu"
    compute_capability: str  # Of an NVIDIA GPU, such as "9.0"; otherwise empty.

    @property
    def generation(self) -> int:
        """An NVIDIA GPU's major version: 8 for Ampere and Ada, 9 for Hopper, 10 and up for Blackwell. Otherwise 0."""
        major = self.compute_capability.partition(".")[0]
        return int(major) if major.isdigit() else 0

    @property
    def has_bfloat16(self) -> bool:
        """A CPU counts as lacking it, since XLA's bfloat16 gains nothing on most, and is far slower on some."""
        is_old_nvidia = 0 < self.generation < 8
        return self.platform != "cpu" and not is_old_nvidia


def current() -> Hardware:
    device = jax.devices()[0]
    return Hardware(device.platform, getattr(device, "compute_capability", ""))
