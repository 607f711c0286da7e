"""Settings of the compiler and of the process that make training faster. A user's own setting wins."""

import os
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from rebec.core import hardware, storage

SHARD_AUTOTUNING = "xla_gpu_shard_autotuning"


def compiler_options(deterministic: bool) -> dict[str, Any]:
    by_platform = {
        "gpu": {
            "xla_gpu_enable_triton_gemm": False,  # cuBLAS is faster for large products, and needs no tuning run.
            "xla_gpu_enable_latency_hiding_scheduler": True,  # Overlaps collectives with arithmetic.
            "xla_gpu_deterministic_ops": deterministic,
            SHARD_AUTOTUNING: False,  # For a Python program that joined by itself; see `autotune_in_each_process`.
        },
        # Without it, XLA copies every weight and all of the optimizer's state in each step.
        "cpu": {"xla_cpu_copy_insertion_use_region_analysis": True},
    }
    options = by_platform.get(hardware.current().platform, {})
    return {name: x for name, x in options.items() if name not in os.environ.get("XLA_FLAGS", "")}


def use_compilation_cache() -> None:
    """Keeps compiled programs in the user's cache folder, unless JAX has been given another."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", storage.for_jax(storage.cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()  # JAX looks for a cache only once.


def autotune_in_each_process() -> None:
    """Stops XLA from sharing out the autotuning of GPU programs. This must come before the backend opens.

    Only process 0 writes the compilation cache. If the others cannot see that folder, then on a restart it alone
    finds a program there, and they would wait for its share of the autotuning for ever.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    if SHARD_AUTOTUNING not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --{SHARD_AUTOTUNING}=false".strip()


def use_cpu_devices(count: int) -> None:
    """A collective blocks a thread on each device, so with only one thread for each, two at once can deadlock."""
    jax.config.update("jax_num_cpu_devices", count)
    if count > 1:
        os.environ.setdefault("PJRT_NPROC", str(max(4 * count, os.cpu_count() or 1)))
