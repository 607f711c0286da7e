"""Reports the devices and the installed versions, and tries each attention kernel on those devices."""

import importlib.metadata
import os
import platform
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rebec import __version__
from rebec.core import accelerators
from rebec.layers.kernels import choice
from rebec.layers.kernels.operands import Case
from rebec.trainer.kernels import ahead, selection, verdicts
from rebec.trainer.kernels.selection import Cases
from rebec.trainer.kernels.verdicts import Machine, Verdict

# Without an experiment: the attention of the default model, and of a Llama.
_DEFAULT_MODEL = Case("bfloat16", 2048, 16, 16, 128, causal=True, cap=50.0)
_LLAMA = Case("bfloat16", 2048, 12, 2, 64, causal=True)
_ON_A_CPU = Case("float32", 512, 4, 4, 64, causal=True, cap=50.0)

_LIBRARIES = ("flax", "optax", "orbax-checkpoint", "fiddle", "grain", "numpy")
# The report is made to be pasted, so it shows only variables that hold no secret.
_VARIABLES = ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", "XLA_FLAGS", "XLA_CLIENT_MEM_FRACTION", "LIBTPU_INIT_ARGS")


def examine(find_cases: Callable[[], tuple[Cases, Machine]] | None = None) -> dict[str, Any]:
    """Returns the report as a JSON document. `find_cases` gives an experiment's attention, instead of the default."""
    problem, machine = ahead.apart(_look)
    cases: Cases = [(case, "auto") for case in _default_cases(machine)] if machine else []
    if machine and find_cases:
        cases, machine = ahead.apart(find_cases)
    tried = {case: _try_each(case, machine) for case in dict(cases) if machine}
    faults = [problem] if problem else []
    faults += [fault for case, asked in cases if machine for fault in _faults(case, asked, tried[case], machine)]
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {
        "ok": not faults,
        "platform": machine and machine.device.platform,
        "device": machine and machine.device_kind,
        "gpus": [gpu._asdict() for gpu in accelerators.nvidia_gpus()],
        "system": platform.platform(),
        "versions": {"rebec": __version__, "python": platform.python_version()}
        | (machine.versions if machine else verdicts.installed_versions())
        | versions,
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "kernels": [
            {"name": name, "case": str(case), "ok": verdict.ok, "seconds": verdict.seconds, "reason": verdict.reason}
            for case, found in tried.items()
            for name, verdict in found.items()
        ],
        "auto": {str(case): _taken_by_auto(case, found, machine) for case, found in tried.items() if machine},
        "advice": list(dict.fromkeys(faults)),
    }


def _look() -> tuple[str | None, Machine | None]:
    """Why JAX cannot use the accelerator, if so, and what it uses, if anything."""
    problem = accelerators.problem()
    try:
        return problem, Machine.at_hand(deterministic=False)
    except (RuntimeError, AssertionError):
        return problem, None


def _default_cases(machine: Machine) -> list[Case]:
    if machine.device.platform == "cpu":
        return [_ON_A_CPU]
    dtype = "bfloat16" if machine.device.has_bfloat16 else "float32"
    return [_DEFAULT_MODEL._replace(dtype=dtype), _LLAMA._replace(dtype=dtype)]


def _try_each(case: Case, machine: Machine) -> dict[str, Verdict]:
    """Afresh, so that a new verdict replaces one that a passing fault had spoiled."""
    return {name: verdicts.get(name, case, machine, afresh=True) for name in (*choice.PORTABLE, *choice.FUSED)}


def _taken_by_auto(case: Case, found: Mapping[str, Verdict], machine: Machine) -> str:
    tried = {name: found[name] for name in selection.candidates(case, "auto", machine.device)}
    return selection.best(case, tried, machine.device, machine.deterministic)[0]


def _faults(case: Case, asked: str, found: Mapping[str, Verdict], machine: Machine) -> Iterator[str]:
    """What keeps a run from the best kernel that this device could have, each with a way out."""
    fused = [name for name in selection.candidates(case, "auto", machine.device) if name in choice.FUSED]
    if cause := selection.refusal(case, asked, {name: found[name] for name in fused}, machine.device):
        yield cause
    if not found["blockwise"].ok:
        yield "The blockwise kernel failed its trial. If no other program holds the device, report this as a bug."
    if not fused or any(found[name].ok for name in fused):
        return
    if missing := [need for name in fused if (need := choice.load(name).missing())]:
        yield f"For fused attention, install {missing[0]}."
    elif sys.version_info < (3, 12):
        yield "No fused kernel passed its trial. Python 3.12 or later gets newer ones."
    else:
        yield "No fused kernel passed its trial. Install the extra again, or report this as a bug."
