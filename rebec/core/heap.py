"""Tunes glibc's allocator for a process that computes on the CPU."""

import ctypes
import functools
import mmap
import os
import platform
import threading
import time
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_LARGE_PROCESS, _HEADROOM, _LEAST_RISE = 2**31, 2**26, 2**23
_POLL_S = 0.02


@functools.cache
def keep_freed_memory() -> None:
    """On a CPU, XLA allocates a step's buffers anew each time, and glibc would have the kernel zero them each time.

    This changes the whole process, and must come before JAX starts its threads.
    """
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    libc = ctypes.CDLL(None)
    for option, value in {_M_ARENA_MAX: 1, _M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}.items():
        libc.mallopt(option, value)
    threading.Thread(target=_return_useless_memory, args=[libc], daemon=True).start()


def _return_useless_memory(libc: ctypes.CDLL) -> None:
    """Now and then a step's buffer lands elsewhere than the last one's, which would double the memory that it needs.

    So free memory is returned when the heap grows, and when a large process outgrows its peak. If that keeps
    happening, the steps are losing time to faulting the same memory in again, and the limit rises ever faster.
    """
    libc.sbrk.restype, libc.sbrk.argtypes = ctypes.c_ssize_t, [ctypes.c_ssize_t]
    end, limit, rise = libc.sbrk(0), _LARGE_PROCESS, _LEAST_RISE
    while True:
        time.sleep(_POLL_S)
        is_over = _resident_bytes() > limit
        if is_over or libc.sbrk(0) > end + _HEADROOM:
            libc.malloc_trim(0)
            end, needed = libc.sbrk(0), _resident_bytes() + _HEADROOM
            if needed > limit:
                limit, rise = needed, _LEAST_RISE
            elif is_over:
                limit, rise = limit + rise, 2 * rise


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
