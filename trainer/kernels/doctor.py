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

# These cases are tried when no experiment is given.
_DEFAULT_MODEL = Case("bfloat16", 2048, 16, 16, 128, causal=True, cap=50.0)
_LLAMA = Case("bfloat16", 2048, 12, 2, 64, causal=True)
_ON_A_CPU = Case("float32", 512, 4, 4, 64, causal=True, cap=50.0)

_LIBRARIES = ("flax", "optax", "orbax-checkpoint", "fiddle", "grain", "numpy")
# The report is made to be pasted, so it shows only variables that hold no secret.
_VARIABLES = ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", "XLA_FLAGS", "XLA_CLIENT_MEM_FRACTION", "LIBTPU_INIT_ARGS")


def examine(find_cases: Callable[[], tuple[Cases, Machine]] | None = None) -> dict[str, Any]:
    """Returns the report of `rebec doctor` as a JSON document: devices, versions, kernel tests and advice.

    `find_cases` returns an experiment's attention options and the machine. Without it, default options are tested.
    """
    problem, machine = ahead.apart(_open_devices)
    advice = [problem] if problem else []
    kernels: list[dict[str, object]] = []
    auto: dict[str, str] = {}
    if machine:
        cases: Cases = [(case, "auto") for case in _default_cases(machine)]
        if find_cases:
            cases, machine = ahead.apart(find_cases)
        tried = {case: _try_every_kernel(case, machine) for case in dict(cases)}
        for case, asked in cases:
            advice.extend(_advice(case, asked, tried[case], machine))
        for case, by_kernel in tried.items():
            kernels.extend(_kernel_row(name, case, verdict) for name, verdict in by_kernel.items())
            auto[str(case)] = _taken_by_auto(case, by_kernel, machine)

    versions = {"rebec": __version__, "python": platform.python_version()}
    versions |= machine.versions if machine else verdicts.installed_versions()
    versions |= {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {
        "ok": not advice,
        "platform": machine and machine.device.platform,
        "device": machine and machine.device_kind,
        "gpus": [gpu._asdict() for gpu in accelerators.nvidia_gpus()],
        "system": platform.platform(),
        "versions": versions,
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "kernels": kernels,
        "auto": auto,
        "advice": list(dict.fromkeys(advice)),
    }


def _kernel_row(name: str, case: Case, verdict: Verdict) -> dict[str, object]:
    return {"name": name, "case": str(case), "ok": verdict.ok, "seconds": verdict.seconds, "reason": verdict.reason}


def _open_devices() -> tuple[str | None, Machine | None]:
    """Opens the devices, and returns (why the accelerator is unusable or None, the machine or None on failure)."""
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


def _try_every_kernel(case: Case, machine: Machine) -> dict[str, Verdict]:
    """Tests every attention kernel on `case`, and returns the results by name. They replace any cached ones."""
    return {name: verdicts.get(name, case, machine, afresh=True) for name in (*choice.PORTABLE, *choice.FUSED)}


def _taken_by_auto(case: Case, by_kernel: Mapping[str, Verdict], machine: Machine) -> str:
    tried = {name: by_kernel[name] for name in selection.candidates(case, "auto", machine.device)}
    name, _ = selection.best(case, tried, machine.device, machine.deterministic)
    return name


def _advice(case: Case, asked: str, by_kernel: Mapping[str, Verdict], machine: Machine) -> Iterator[str]:
    """Yields a message for each problem that keeps `case` from the best kernel, given each kernel's test result."""
    fused = [name for name in selection.candidates(case, "auto", machine.device) if name in choice.FUSED]
    if cause := selection.refusal(case, asked, {name: by_kernel[name] for name in fused}, machine.device):
        yield cause
    if not by_kernel["blockwise"].ok:
        yield "The blockwise kernel failed its trial. If no other program holds the device, report this as a bug."
    if not fused or any(by_kernel[name].ok for name in fused):
        return
    requirements = [choice.load(name).missing() for name in fused]
    missing = next(filter(None, requirements), None)
    if missing:
        yield f"For fused attention, install {missing}."
    elif sys.version_info < (3, 12):
        yield "No fused kernel passed its trial. Python 3.12 or later gets newer ones."
    else:
        yield "No fused kernel passed its trial. Install the extra again, or report this as a bug."
