"""A patch that makes JAX report the device counts of another machine or job.

Pax's files size their batches by `jax.device_count()` and similar functions. To plan or to launch a job for other
devices, their code has to run under this patch. Rebec's own code is handed a `Devices` instead.
"""

import contextlib
from collections.abc import Iterator

import jax

from rebec.core.mesh import Devices


@contextlib.contextmanager
def assumed(devices: Devices) -> Iterator[None]:
    """Within this block, JAX's counts and lists of devices, and its count of processes, describe `devices`.

    The lists repeat a device that is at hand, so only their lengths and their kind of device mean anything.
    """
    at_hand = jax.local_devices
    patched = {
        "device_count": lambda backend=None: devices.count,
        "local_device_count": lambda backend=None: devices.per_process,
        "devices": lambda backend=None: at_hand(backend=backend)[:1] * devices.count,
        "local_devices": lambda process_index=None, backend=None: at_hand(backend=backend)[:1] * devices.per_process,
        "process_count": lambda backend=None: devices.processes,
    }
    original = {name: getattr(jax, name) for name in patched}
    vars(jax).update(patched)
    try:
        yield
    finally:
        vars(jax).update(original)
