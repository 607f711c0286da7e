"""The attention kernels, and which of them can serve a case on a device.

A fused kernel is a module with three functions, and one line in `FUSED`. It imports its library only when it is called.
"""

import importlib
from typing import TYPE_CHECKING, Literal, Protocol, cast

from jaxtyping import Array

from rebec.core.hardware import Hardware
from rebec.layers.kernels.operands import Case, Operands

PORTABLE = {"plain": "rebec.layers.kernels.plain", "blockwise": "rebec.layers.kernels.blockwise"}
FUSED = {
    "tokamax": "rebec.layers.kernels.tokamax_attention",
    "cudnn": "rebec.layers.kernels.cudnn",
    "pallas": "rebec.layers.kernels.flash",
    "splash": "rebec.layers.kernels.splash",
}

if TYPE_CHECKING:
    KernelName = str
else:
    KernelName = Literal["auto", *PORTABLE, *FUSED]

_LONGEST_PLAIN_ON_A_CPU = 256


class Kernel(Protocol):
    def attend(self, operands: Operands, case: Case) -> Array: ...

    def obstacle(self, case: Case, device: Hardware) -> str | None:
        """Why the kernel cannot serve this case on this device, whatever is installed; None if it can."""

    def missing(self) -> str | None:
        """What the kernel needs and this environment lacks."""


def load(name: str) -> Kernel:
    return cast(Kernel, importlib.import_module((PORTABLE | FUSED)[name]))


def obstacle(name: str, case: Case, device: Hardware) -> str | None:
    """Why a kernel cannot serve, whatever is installed. The portable kernels serve every case."""
    if name in PORTABLE:
        return None
    if found := load(name).obstacle(case, device):
        return found
    return f"it cannot honour {' or '.join(case.extras)}" if case.extras else None


def obstacle_here(name: str, case: Case, device: Hardware) -> str | None:
    """The same, with what is installed."""
    if name in PORTABLE:
        return None
    missing = load(name).missing()
    return obstacle(name, case, device) or (missing and f"it needs {missing}")


def portable(case: Case, device: Hardware) -> str:
    """The kernel to use where no fused one has been proved."""
    is_short = device.platform == "cpu" and case.length <= _LONGEST_PLAIN_ON_A_CPU
    return "plain" if is_short else "blockwise"


def expected(asked: str, case: Case, device: Hardware) -> str:
    """The kernel that a planned run is likely to get, with everything installed and every trial passed."""
    names = FUSED if asked == "auto" else [asked]
    return next((name for name in names if not obstacle(name, case, device)), portable(case, device))
