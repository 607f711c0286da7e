"""Tunes glibc's allocator for a process that computes on the CPU."""

import ctypes
import functools
import mmap
import os
import platform
import threading
import time
from pathlib import Path

# The parameters of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8

_LARGE_PROCESS = 2**31  # The first limit on resident bytes, above which free memory is returned.
_HEADROOM = 2**26  # The bytes by which the heap may grow before free memory is returned again.
_LEAST_RISE = 2**23  # The smallest step by which the limit rises, in bytes.
_POLL_S = 0.02


@functools.cache
def keep_freed_memory() -> None:
    """Makes glibc keep freed memory for reuse. This affects the whole process, and must precede JAX's threads.

    On a CPU, XLA allocates a step's buffers anew each time, and glibc would have the kernel zero them each time.
    """
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    libc = ctypes.CDLL(None)
    for option, value in {_M_ARENA_MAX: 1, _M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}.items():
        libc.mallopt(option, value)
    threading.Thread(target=_trim_heap_forever, args=[libc], daemon=True).start()


def _trim_heap_forever(libc: ctypes.CDLL) -> None:
    """Returns free memory to the kernel whenever the heap has grown, or the resident size has passed a limit.

    Without this, a step's buffer that lands at a new address would double the memory in use. Trimming costs page
    faults, so the limit rises ever faster if it keeps being passed.
    """
    libc.sbrk.restype = ctypes.c_ssize_t
    libc.sbrk.argtypes = [ctypes.c_ssize_t]
    heap_end = libc.sbrk(0)
    limit, rise = _LARGE_PROCESS, _LEAST_RISE
    while True:
        time.sleep(_POLL_S)
        is_over = _resident_bytes() > limit
        if is_over or libc.sbrk(0) > heap_end + _HEADROOM:
            libc.malloc_trim(0)
            heap_end = libc.sbrk(0)
            needed = _resident_bytes() + _HEADROOM
            if needed > limit:
                limit, rise = needed, _LEAST_RISE
            elif is_over:
                limit, rise = limit + rise, 2 * rise


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
