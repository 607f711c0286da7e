"""`rebec doctor`: the devices and versions, and each attention kernel's trial on them."""

import importlib.metadata
import os
import platform
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from rebec import __version__
from rebec.cli.invocation import Invocation, Output
from rebec.core import accelerators
from rebec.layers.kernels import choice
from rebec.layers.kernels.operands import Case
from rebec.resolving.target import survey_kernels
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
_STATUS_IF_UNWELL = 1


def run(invocation: Invocation) -> Output:
    flags = invocation.flags
    problem, machine = ahead.apart(_look)
    cases: Cases = [(case, "auto") for case in _default_cases(machine)] if machine else []
    if machine and (flags.exp or flags.job_log_dir or invocation.settings):
        cases, machine = ahead.apart(lambda: survey_kernels(invocation.request, "inspect"))
    tried = {case: _try_each(case, machine) for case in dict(cases) if machine}
    faults = [problem] if problem else []
    faults += [fault for case, asked in cases if machine for fault in _faults(case, asked, tried[case], machine)]
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    document = {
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
    return Output(document, "\n".join(_lines(document)), _STATUS_IF_UNWELL if faults else 0)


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


def _lines(document: Mapping[str, Any]) -> Iterator[str]:
    yield f"System: {document['system']}"
    yield f"JAX computes on: {document['device'] or 'nothing'}"
    for index, gpu in enumerate(document["gpus"]):
        yield "GPU {}: {name}, compute capability {compute_capability}, driver {driver_version}".format(index, **gpu)
    yield "Versions: " + ", ".join(f"{name} {version}" for name, version in document["versions"].items())
    yield from (f"{name}={value}" for name, value in document["environment"].items())
    for case, chosen in document["auto"].items():
        yield f"\nAttention ({case}), forward and backward:"
        for row in (row for row in document["kernels"] if row["case"] == case):
            outcome = f"passed, {row['seconds'] * 1e3:.2f} ms" if row["ok"] else f"no: {row['reason']}"
            yield f"  {row['name']:<11}{outcome}"
        yield f"  With ATTENTION_KERNEL='auto', a new run would use {chosen}."
    yield "\n" + ("\n".join(document["advice"]) or "Nothing needs to change.")
