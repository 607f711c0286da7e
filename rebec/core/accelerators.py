"""Finds the machine's GPUs or TPUs, and checks that JAX can use them and will not fall back to the CPU."""

import functools
import glob
import importlib
import importlib.util
import logging
import os
import pkgutil
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import jax

from rebec.core import waits
from rebec.core.errors import ConfigError

# In these variables, `launch` tells each process what the whole job asked for.
LAUNCHED_GPUS = "REBEC_NUM_GPUS"
LAUNCHED_NODES = "REBEC_NUM_NODES"

_DEVICE_FILES = "/dev/nvidia[0-9]*"
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE_VENDOR_ID = "0x1ae0"
_TPU_DEVICE_IDS = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")  # From v2 to TPU7x.
_PLUGIN_LOGGER = "jax._src.xla_bridge"
_NO_GPUS = ("", "-1", "NoDevFiles")  # The values of CUDA_VISIBLE_DEVICES that hide every GPU.
_NVIDIA_SMI_TIMEOUT_S = 30
# The oldest driver and the lowest compute capability that each version of CUDA supports.
_CUDA_12_DRIVER = 525
_CUDA_13_DRIVER = 580
_CUDA_13_CAPABILITY = 7.5


class NvidiaGpu(NamedTuple):
    name: str
    driver_version: str = ""
    compute_capability: str = ""


def nvidia_gpus() -> list[NvidiaGpu]:
    """Returns the GPUs that nvidia-smi lists, regardless of CUDA_VISIBLE_DEVICES. Without nvidia-smi there are none."""
    program = shutil.which("nvidia-smi")
    return list(_listed_by(program)) if program else []


def expected_platform() -> str:
    """Returns the platform that this process should train on, "gpu", "tpu" or "cpu", without opening a backend."""
    platforms = _named_platforms()
    if is_cpu_asked_for():
        return "cpu"
    if platforms[:1] == ["tpu"] or _has_tpu():
        return "tpu"
    if platforms in (["cuda"], ["gpu"], ["rocm"]) or _launched_gpus() or _slurm_gave_gpus():
        return "gpu"
    if "SLURM_JOB_ID" in os.environ:  # Some clusters do not manage their GPUs, and there JAX takes what it finds.
        return "gpu" if _cuda_plugins() and nvidia_gpus() else "cpu"
    return "gpu" if glob.glob(_DEVICE_FILES) or nvidia_gpus() else "cpu"


def is_cpu_asked_for() -> bool:
    """Whether JAX's settings name the CPU, or the user has hidden the GPUs or has launched a job with none."""
    if platforms := _named_platforms():
        if platforms[0] == "cpu":
            return True
        if "cpu" not in platforms:
            return False
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in _NO_GPUS
    has_none = _launched_gpus() == 0 and not _slurm_gave_gpus()
    return (is_hidden or has_none) and not _has_tpu()


def problem() -> str | None:
    """Returns why JAX cannot use the machine's accelerator and the fix, or None if it can. This opens the backend."""
    try:
        all_devices = devices()
    except ConfigError as error:
        return str(error)
    platform = all_devices[0].platform
    gpus = len(all_devices) if platform == "gpu" else 0
    wanted = _launched_gpus()
    if wanted and gpus < wanted:
        return f"The job asked for {wanted} GPU{'s' if wanted > 1 else ''}, and JAX finds {gpus}. {_why_too_few(gpus)}"
    visible = jax.config.values["jax_cuda_visible_devices"]  # Joining a job sets this to the process's own GPUs.
    if gpus and visible != "all":
        assigned = len(visible.split(","))
        if jax.local_device_count() < assigned:
            return (
                f"This process was given {assigned} GPUs, and JAX finds {jax.local_device_count()}. "
                "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
            )
    expected = expected_platform()
    if platform != "cpu" or expected == "cpu":
        return None
    if expected == "gpu" and "SLURM_JOB_ID" in os.environ and not _slurm_gave_gpus():
        return None  # The node's GPUs may belong to other jobs.
    return _refusal(expected, None)


def check() -> None:
    """Raises a ConfigError if the CPU, or too few GPUs, would silently take the place of the expected devices."""
    if cause := problem():
        raise ConfigError(cause)


def devices() -> list[jax.Device]:
    """Returns `jax.devices()`, which opens the backend. A failure becomes a ConfigError that explains the cause."""
    if os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION") and os.environ.get("XLA_CLIENT_MEM_FRACTION") == "0.9":
        # The user's file has set the older variable after the command set the newer, and JAX refuses to have both.
        del os.environ["XLA_CLIENT_MEM_FRACTION"]
    awaited = "JAX to open the devices of every process" if jax.distributed.is_initialized() else "JAX's devices"
    try:
        with waits.announced(lambda: awaited):
            return jax.devices()
    except (RuntimeError, AssertionError) as error:  # JAX asserts if JAX_PLATFORMS names only an absent GPU.
        raise ConfigError(_refusal(expected_platform(), error)) from None


def are_devices_open() -> bool:
    """Returns whether JAX has opened its backend, without opening it. Only one thread may call this at a time."""
    # JAX has no public function for this, but it refuses a new number of CPU devices once they are open.
    count = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", abs(count) + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", count)
    return False


def shorten_jax_log() -> None:
    """Replaces the page of traceback that JAX logs for a plugin that fails to load with one line."""
    logging.getLogger(_PLUGIN_LOGGER).addFilter(_without_traceback)


def _without_traceback(record: logging.LogRecord) -> bool:
    if record.exc_info and record.exc_info[1]:
        record.args = (record.getMessage(), _in_one_line(record.exc_info[1]))
        record.msg = "%s: %s"
        record.exc_info = None
    return True


@functools.cache
def _listed_by(program: str) -> tuple[NvidiaGpu, ...]:
    for fields in ("name,driver_version,compute_cap", "name,driver_version"):  # Old drivers lack compute_cap.
        command = [program, f"--query-gpu={fields}", "--format=csv,noheader"]
        try:
            with waits.announced(lambda: "nvidia-smi to list the GPUs"):
                result = subprocess.run(command, capture_output=True, text=True, timeout=_NVIDIA_SMI_TIMEOUT_S)
        except (OSError, subprocess.TimeoutExpired):
            break
        if result.returncode == 0:
            rows = (row.split(",")[:3] for row in result.stdout.splitlines() if row.strip())
            return tuple(NvidiaGpu(*map(str.strip, row)) for row in rows)
    return ()


def _named_platforms() -> list[str]:
    """The platforms that JAX_PLATFORMS or the older JAX_PLATFORM_NAME gives, with the default first."""
    text = jax.config.values["jax_platform_name"] or jax.config.values["jax_platforms"]
    return text.split(",") if text else []


def _has_tpu() -> bool:
    """Whether a TPU is on the PCI bus. The device id is checked too, since Google also makes virtual disks."""
    for vendor in _PCI_DEVICES.glob("*/vendor"):
        is_googles = vendor.read_text().strip() == _GOOGLE_VENDOR_ID
        if is_googles and vendor.with_name("device").read_text().strip() in _TPU_DEVICE_IDS:
            return True
    return False


def _launched_gpus() -> int | None:
    """The number of GPUs that `launch` asked for, or None if it did not start this process."""
    text = os.environ.get(LAUNCHED_GPUS, "")
    return int(text) if text.isdecimal() else None


def _slurm_gave_gpus() -> bool:
    has_count = os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"
    has_names = os.environ.get("CUDA_VISIBLE_DEVICES", "") not in _NO_GPUS
    return "SLURM_JOB_ID" in os.environ and (has_count or has_names)


def _cuda_plugins() -> list[str]:
    """The modules of JAX's installed CUDA plugins, such as jax_plugins.xla_cuda13."""
    package = importlib.util.find_spec("jax_plugins")
    modules = pkgutil.iter_modules(package.submodule_search_locations, "jax_plugins.") if package else ()
    return [module.name for module in modules if "cuda" in module.name]


def _why_too_few(gpus: int) -> str:
    if gpus or os.environ.get("CUDA_VISIBLE_DEVICES") in _NO_GPUS:
        return "Check nvidia-smi and CUDA_VISIBLE_DEVICES where the job runs, or lower --gpus_per_node."
    if _named_platforms()[:1] == ["cpu"]:
        return "JAX_PLATFORMS names the CPU. Unset it, or launch without --gpus_per_node."
    return _why_no_gpu(None)


def _refusal(platform: str, error: BaseException | None) -> str:
    if platform == "gpu":
        cause = f"JAX cannot use {_gpu_name()}. {_why_no_gpu(error)}"
    elif platform == "tpu":
        cause = f"JAX cannot use this machine's TPU. {_why_no_tpu(error)}"
    else:
        cause = f"JAX cannot open its devices. It says: {_in_one_line(error)}"
    return f"{cause}\nTo run on the CPU instead, set JAX_PLATFORMS=cpu."


def _gpu_name() -> str:
    gpus = nvidia_gpus()
    return f"this machine's {gpus[0].name}" if gpus else "the GPU"


def _why_no_tpu(error: BaseException | None) -> str:
    if not importlib.util.find_spec("libtpu"):
        return f"Its TPU library is not installed. {_install('tpu')}"
    if error is None:
        return "Check that JAX_PLATFORMS names it, and that no other process holds it."
    return f"Check that no other process holds it. JAX says: {_in_one_line(error)}"


def _why_no_gpu(error: BaseException | None) -> str:
    gpu = next(iter(nvidia_gpus()), NvidiaGpu(""))
    plugins = _cuda_plugins()
    driver = _version_number(gpu.driver_version)
    capability = _version_number(gpu.compute_capability)
    if driver < _CUDA_12_DRIVER:
        return f"The driver, {gpu.driver_version}, is too old for JAX. Upgrade it to {_CUDA_13_DRIVER} or newer."
    if not any("cuda12" in name for name in plugins):
        install = _install("cuda12", replaced="jax-cuda13-plugin jax-cuda13-pjrt" if plugins else "")
        if driver < _CUDA_13_DRIVER:
            return f"CUDA 13 needs driver {_CUDA_13_DRIVER}, and this one is {gpu.driver_version}. {install}"
        if capability < _CUDA_13_CAPABILITY:
            return f"CUDA 13 does not support its compute capability, {gpu.compute_capability}. {install}"
    if not plugins:
        older = "" if gpu.driver_version else f", or '.[cuda12]' with a driver older than {_CUDA_13_DRIVER}."
        return f"JAX's CUDA plugin is not installed. {_install('cuda')}{older}"
    error = _load_error(plugins) or error
    if error:
        return f"JAX's CUDA plugin failed to load: {_in_one_line(error)}"
    return "JAX's CUDA plugin finds no device. Check that nvidia-smi lists one, and that a container was given it."


def _install(extra: str, replaced: str = "") -> str:
    first = f"pip uninstall {replaced} && " if replaced else ""
    return f"In Rebec's folder, run: {first}pip install -e '.[{extra}]'"


def _load_error(plugins: list[str]) -> BaseException | None:
    """Loads the newest plugin again and returns its error, if any. JAX only logged that error, perhaps long ago."""
    try:
        importlib.import_module(max(plugins)).initialize()
    except Exception as error:
        has_loaded_before = "ALREADY_EXISTS" in str(error)
        return None if has_loaded_before else error
    return None


def _version_number(version: str) -> float:
    """Returns 550.54 for "550.54.15". Text that is no version gives infinity, so it never counts as too old."""
    try:
        return float(".".join(version.split(".")[:2]))
    except ValueError:
        return float("inf")


def _in_one_line(error: BaseException | None) -> str:
    return " ".join(str(error).split()) or "no device was found."
