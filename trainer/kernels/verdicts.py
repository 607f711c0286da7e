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
    """The hardware, versions and compiler settings that the result of a kernel's test depends on."""

    device: Hardware
    device_kind: str
    versions: dict[str, str]
    compiler_options: dict[str, Any]
    variables: dict[str, str]  # The environment's settings of the compilers, which an experiment's file may change.
    matmul_precision: str | None
    deterministic: bool

    @classmethod
    def at_hand(cls, deterministic: bool) -> "Machine":
        """Describes the machine that this process runs on. Calling this opens the devices."""
        device = jax.local_devices()[0]
        versions = installed_versions()
        if device.platform != "cpu":
            versions["runtime"] = " ".join(device.client.platform_version.split())
        if gpus := accelerators.nvidia_gpus():
            versions["driver"] = gpus[0].driver_version
        # Joining a job sets this option, which has no bearing on one process, and must not void earlier verdicts.
        options = dict(runtime.compiler_options(deterministic))
        options.pop(runtime.SHARD_AUTOTUNING, None)
        variables = {}
        for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"):
            flags = os.environ.get(name, "").split()
            variables[name] = " ".join(flag for flag in flags if runtime.SHARD_AUTOTUNING not in flag)
        precision = jax.config.values["jax_default_matmul_precision"]
        return cls(hardware.current(), device.device_kind, versions, options, variables, precision, deterministic)


def installed_versions() -> dict[str, str]:
    """Returns the version of each installed library that compiles or provides a kernel."""
    installed = {package.name.lower().replace("_", "-"): package for package in importlib.metadata.distributions()}
    return {name: installed[name].version for name in sorted(installed) if _LIBRARIES.match(name)}


class Verdict(NamedTuple):
    """The result of checking and timing one attention kernel on one layer's options."""

    seconds: float | None = None  # The time of a forward and a backward pass, if the kernel passed.
    reason: str | None = None  # Why the kernel failed.
    lasts: bool = True  # False after a transient failure, such as a lack of memory, which is not cached on disk.
    had_device: bool = True  # False if another process held the device, so that nothing was tried.

    @property
    def ok(self) -> bool:
        return self.reason is None


_known: dict[str, Verdict] = {}  # This process's verdicts, transient failures included, so that no trial runs twice.


def get(name: str, case: Case, machine: Machine, gpu: int | None = None, afresh: bool = False) -> Verdict:
    """Returns the result of testing the named attention kernel on `case`, from the cache unless `afresh` is set.

    `gpu` is the index of this process's GPU among the visible GPUs.
    """
    if obstacle := choice.obstacle_here(name, case, machine.device):
        return Verdict(reason=obstacle)
    key = _key(name, case, machine)
    file = storage.cache_folder() / "kernels" / f"{key}.json"
    if not afresh:
        if key in _known:
            return _known[key]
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
    """Tests a kernel in a child process, which starts at `main`. A crash or a timeout counts as a failure."""
    request = {
        "module": (choice.PORTABLE | choice.FUSED)[name],
        "case": case._asdict(),
        "machine": machine._asdict(),
        "gpu": _gpu_index(gpu),
        "time_limit_s": TIME_LIMIT_S,
    }
    python_path = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = os.environ | machine.variables | {"PYTHONPATH": python_path}
    if platforms := jax.config.values["jax_platforms"]:
        environment["JAX_PLATFORMS"] = platforms
    command = [sys.executable, "-P", "-c", f"import {__name__} as child; child.main()", json.dumps(request)]
    try:
        child = subprocess.run(command, env=environment, capture_output=True, timeout=TIME_LIMIT_S)
    except subprocess.TimeoutExpired:
        return Verdict(reason=f"it did not finish within {TIME_LIMIT_S} s")
    printed = re.search(rb"^Verdict: (.*)", child.stdout, re.MULTILINE)
    if child.returncode == 0 and printed:
        return Verdict(*json.loads(printed[1]))
    ending = f"signal {-child.returncode}" if child.returncode < 0 else f"status {child.returncode}"
    last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    was_stopped = -child.returncode in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGHUP)
    return Verdict(reason=f"it crashed with {ending}. {last_line:.200}".rstrip(". "), lasts=not was_stopped)


def use_one_device(gpu: int | None) -> None:
    """Makes this child process open only one device, and allocate only the memory that it uses."""
    os.environ.update(_ONE_TPU_CHIP, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    os.environ.pop(accelerators.LAUNCHED_GPUS, None)
    jax.config.update("jax_cuda_visible_devices", str(_gpu_index(gpu)))


def _gpu_index(gpu: int | None) -> int:
    if gpu is not None:
        return gpu
    first = jax.config.values["jax_cuda_visible_devices"].partition(",")[0]  # Joining a job sets this option.
    return int(first) if first.isdigit() else 0


def _try_here(request: dict[str, Any]) -> Verdict:
    case = Case(**request["case"] | {"extras": ()})
    machine = Machine(**request["machine"])
    jax.config.update("jax_default_matmul_precision", machine.matmul_precision)
    use_one_device(request["gpu"])
    try:
        device_kind = jax.devices()[0].device_kind
        if device_kind != machine.device_kind:
            raise RuntimeError(f"JAX found only {device_kind}")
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
        is_transient = isinstance(error, ImportError | OSError | MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
        return Verdict(reason=f"it raised {_summary(error)}", lasts=not is_transient)


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}".rstrip(". ")


def main() -> None:
    """Runs the trial that the command line describes in JSON, and prints the verdict for the parent process."""
    request = json.loads(sys.argv[1])
    signal.alarm(2 * request["time_limit_s"])  # If the parent is killed, a hung kernel must still free the device.
    print(f"\nVerdict: {json.dumps(_try_here(request))}", flush=True)
    os._exit(0)  # After a kernel fails, the runtime's own shutdown may hang.
