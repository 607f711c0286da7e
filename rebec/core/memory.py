"""How much memory a device has, and how much of it arrays take."""

import contextlib
import math
import os
from pathlib import Path

import jax

_OWN_GROUP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def bytes_per_device(tree: object) -> int:
    """Returns the bytes that each device holds of a pytree of sharded arrays, which may be abstract."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def in_units(size: float) -> str:
    """Formats a number of bytes in GiB or MiB."""
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def capacity(num_devices: int) -> int:
    """Returns the bytes of memory of each of the job's `num_devices`. Virtual CPU devices share their host's memory."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return limit or _host_memory() * jax.process_count() // num_devices


def _host_memory() -> int:
    """Returns the host's memory, or the lowest limit that Slurm or a container has set on this process's cgroups."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        innermost = Path(_OWN_GROUP.read_text().strip().rpartition(":/")[2])
        files = [_GROUPS / group / "memory.max" for group in (innermost, *innermost.parents)]
        texts = [file.read_text().strip() for file in files if file.exists()]
        limits += [int(text) for text in texts if text != "max"]
    return min(limits)
