"""Tries a kernel in a process of its own, so that a crash or a hang costs only that kernel, and keeps the verdict."""

import contextlib
import hashlib
import importlib
import importlib.metadata
import json
import logging
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax

from rebec.core import accelerators, hardware, runtime, storage
from rebec.core.hardware import Hardware
from rebec.layers.kernels import choice, trial
from rebec.layers.kernels.operands import Case

TIME_LIMIT_S = 240

_LIBRARIES = re.compile(r"jax($|lib|-cuda|-rocm)|tokamax$|libtpu|nvidia-(cudnn|cuda-nvcc|cuda-runtime)")
# Without these, a process on a TPU pod would wait for all the other hosts.
_ONE_TPU_CHIP = {"TPU_VISIBLE_CHIPS": "0", "TPU_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1"}

_log = logging.getLogger(__name__)


class Machine(NamedTuple):
    """All that a verdict depends on, beside the kernel and the case."""

    device: Hardware
    device_kind: str
    versions: dict[str, str]
    compiler_options: dict[str, Any]
    variables: dict[str, str]  # The environment's settings of the compilers, which an experiment's file may change.
    matmul_precision: str | None
    deterministic: bool

    @classmethod
    def at_hand(cls, deterministic: bool) -> "Machine":
        """It opens the devices."""
        device = jax.local_devices()[0]
        versions = installed_versions()
        if device.platform != "cpu":
            versions["runtime"] = " ".join(device.client.platform_version.split())
        if gpus := accelerators.nvidia_gpus():
            versions["driver"] = gpus[0].driver_version
        # Joining a job sets this option, which has no bearing on one process, and must not void earlier verdicts.
        options = {x: y for x, y in runtime.compiler_options(deterministic).items() if x != runtime.SHARD_AUTOTUNING}
        variables = {
            name: " ".join(word for word in os.environ.get(name, "").split() if runtime.SHARD_AUTOTUNING not in word)
            for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
        }
        precision = jax.config.values["jax_default_matmul_precision"]
        return cls(hardware.current(), device.device_kind, versions, options, variables, precision, deterministic)


def installed_versions() -> dict[str, str]:
    """Those of the libraries that compile or hold a kernel."""
    installed = {each.name.lower().replace("_", "-"): each for each in importlib.metadata.distributions()}
    return {name: installed[name].version for name in sorted(installed) if _LIBRARIES.match(name)}


class Verdict(NamedTuple):
    seconds: float | None = None  # Of a forward and a backward pass, if it passed.
    reason: str | None = None  # Why it failed.
    lasts: bool = True  # False after a failure that may pass, such as a lack of memory.
    had_device: bool = True  # False if another process held the device, so that nothing was tried.

    @property
    def ok(self) -> bool:
        return self.reason is None


_known: dict[str, Verdict] = {}  # Also those that do not last, so that one start tries nothing twice.


def get(name: str, case: Case, machine: Machine, gpu: int | None = None, afresh: bool = False) -> Verdict:
    """The verdict that was kept, or else a new one. `gpu` is this process's own, among those that it can see."""
    if obstacle := choice.obstacle_here(name, case, machine.device):
        return Verdict(reason=obstacle)
    key = _key(name, case, machine)
    file = storage.cache_folder() / "kernels" / f"{key}.json"
    if key in _known and not afresh:
        return _known[key]
    if not afresh:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            return Verdict(**json.loads(file.read_bytes())["verdict"])
    _log.info("Trying the %s kernel on %s (%s)...", name, machine.device_kind, case)
    verdict = _known[key] = _try_apart(name, case, machine, gpu)
    if verdict.lasts:
        record = {"kernel": name, "case": str(case), "machine": machine._asdict(), "verdict": verdict._asdict()}
        with contextlib.suppress(OSError):  # Without a cache, each start tries again.
            storage.write_whole(file, json.dumps(record, indent=1).encode())
    return verdict


def _key(name: str, case: Case, machine: Machine) -> str:
    digest = hashlib.sha256(json.dumps([name, case, machine]).encode())
    for source in sorted(Path(choice.__file__).parent.rglob("*.py")):  # A kernel may change within one version.
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]


def _try_apart(name: str, case: Case, machine: Machine, gpu: int | None) -> Verdict:
    request = {
        "module": (choice.PORTABLE | choice.FUSED)[name],
        "case": case._asdict(),
        "machine": machine._asdict(),
        "gpu": _own_gpu(gpu),
        "time_limit_s": TIME_LIMIT_S,
    }
    environment = os.environ | machine.variables | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    if platforms := jax.config.values["jax_platforms"]:
        environment["JAX_PLATFORMS"] = platforms
    command = [sys.executable, "-P", "-c", f"import {__name__} as child; child.main()", json.dumps(request)]
    try:
        child = subprocess.run(command, env=environment, capture_output=True, timeout=TIME_LIMIT_S)
    except subprocess.TimeoutExpired:
        return Verdict(reason=f"it did not finish within {TIME_LIMIT_S} s")
    if child.returncode == 0 and (found := re.search(rb"^Verdict: (.*)", child.stdout, re.MULTILINE)):
        return Verdict(*json.loads(found[1]))
    ending = f"signal {-child.returncode}" if child.returncode < 0 else f"status {child.returncode}"
    last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    was_stopped = -child.returncode in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGHUP)
    return Verdict(reason=f"it crashed with {ending}. {last_line:.200}".rstrip(". "), lasts=not was_stopped)


def use_one_device(gpu: int | None) -> None:
    """Has a child open only one device, and take only the memory that it uses."""
    os.environ.update(_ONE_TPU_CHIP, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    os.environ.pop(accelerators.LAUNCHED_GPUS, None)
    jax.config.update("jax_cuda_visible_devices", str(_own_gpu(gpu)))


def _own_gpu(gpu: int | None) -> int:
    if gpu is not None:
        return gpu
    first = jax.config.values["jax_cuda_visible_devices"].partition(",")[0]  # Joining a job sets it.
    return int(first) if first.isdigit() else 0


def _try_here(request: dict[str, Any]) -> Verdict:
    case, machine = Case(**request["case"] | {"extras": ()}), Machine(**request["machine"])
    jax.config.update("jax_default_matmul_precision", machine.matmul_precision)
    use_one_device(request["gpu"])
    try:
        if (found := jax.devices()[0].device_kind) != machine.device_kind:
            raise RuntimeError(f"JAX found only {found}")
    except RuntimeError as error:
        advice = "Run `rebec doctor` with the same flags while the device is free"
        reason = f"its trial could not open the device ({_summary(error)}). {advice}"
        return Verdict(reason=reason, lasts=False, had_device=False)
    try:
        kernel = cast(choice.Kernel, importlib.import_module(request["module"]))
        return Verdict(trial.run(kernel, case, machine.compiler_options, must_repeat=machine.deterministic))
    except trial.WrongResultError as error:
        return Verdict(reason=str(error))
    except Exception as error:
        is_passing = isinstance(error, ImportError | OSError | MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
        return Verdict(reason=f"it raised {_summary(error)}", lasts=not is_passing)


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}".rstrip(". ")


def main() -> None:
    request = json.loads(sys.argv[1])
    signal.alarm(2 * request["time_limit_s"])  # If the parent is killed, a hung kernel must still free the device.
    print(f"\nVerdict: {json.dumps(_try_here(request))}", flush=True)
    os._exit(0)  # After a kernel's fault, the runtime's own shutdown may hang.
