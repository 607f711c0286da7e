"""The attention kernels, and which of them can serve a case on a device.

To add a fused kernel, write a module with the three functions of `Kernel`, and list it in `FUSED`. The module should
import its library only when `attend` is called.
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
    """The interface of a fused kernel's module. A portable kernel has only `attend`."""

    def attend(self, operands: Operands, case: Case) -> Array:
        """Returns the attention output, which is shaped like the query."""

    def obstacle(self, case: Case, device: Hardware) -> str | None:
        """Returns why the kernel cannot run this case on this device, whatever is installed, or None if it can."""

    def missing(self) -> str | None:
        """Returns what must be installed before the kernel can run, or None if nothing is missing."""


def load(name: str) -> Kernel:
    return cast(Kernel, importlib.import_module((PORTABLE | FUSED)[name]))


def obstacle(name: str, case: Case, device: Hardware) -> str | None:
    """Returns why the named kernel cannot run this case, whatever is installed, or None if it can."""
    if name in PORTABLE:
        return None
    if reason := load(name).obstacle(case, device):
        return reason
    return f"it cannot honour {' or '.join(case.extras)}" if case.extras else None


def obstacle_here(name: str, case: Case, device: Hardware) -> str | None:
    """Returns why the named kernel cannot run this case with the installed libraries, or None if it can."""
    if name in PORTABLE:
        return None
    missing = load(name).missing()
    return obstacle(name, case, device) or (missing and f"it needs {missing}")


def portable(case: Case, device: Hardware) -> str:
    """Returns "plain" or "blockwise", whichever pure-JAX attention kernel suits this length and device."""
    is_short = device.platform == "cpu" and case.length <= _LONGEST_PLAIN_ON_A_CPU
    return "plain" if is_short else "blockwise"


def expected(asked: str, case: Case, device: Hardware) -> str:
    """Predicts the attention kernel that a run gets for `asked`, if all are installed and pass their tests."""
    names = FUSED if asked == "auto" else [asked]
    for name in names:
        if not obstacle(name, case, device):
            return name
    return portable(case, device)
