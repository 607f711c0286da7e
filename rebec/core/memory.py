"""How much memory a device has, and how much of it arrays take."""

import contextlib
import math
import os
from pathlib import Path
from typing import Any

import jax

_OWN_GROUP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def bytes_per_device(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def in_units(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def capacity(num_devices: int) -> int:
    """Of each device. Virtual CPU devices share the machine's memory."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return limit or _host_memory() * jax.process_count() // num_devices


def _host_memory() -> int:
    """Slurm and containers set a limit on one of this process's control groups, and kill what exceeds it."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        own = Path(_OWN_GROUP.read_text().strip().rpartition(":/")[2])
        files = [_GROUPS / group / "memory.max" for group in (own, *own.parents)]
        limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()) != "max"]
    return min(limits)
