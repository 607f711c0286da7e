"""Tries a job's kernels before the trainer takes the device, since a TPU and some GPUs serve one process at a time."""

import logging
import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar

from rebec.core import accelerators
from rebec.trainer.kernels import selection, verdicts
from rebec.trainer.kernels.selection import Cases
from rebec.trainer.kernels.verdicts import Machine

T = TypeVar("T")


def try_kernels(find_cases: Callable[[], tuple[Cases, Machine]], gpu: int | None = None) -> None:
    """Tests and times the attention kernels in child processes, and caches the results for `selection.choose`.

    `find_cases` returns the model's attention options and the machine. `gpu` is the index of the GPU to use. This does
    nothing on a CPU, or if this process has already opened the devices.
    """
    if not _has_unopened_accelerator():
        return
    try:
        cases, machine = apart(find_cases, gpu)
    except Exception:
        return  # The trainer will hit the same error and report it, or else will try the kernels itself.
    selection.try_all(cases, machine, gpu)


def apart(function: Callable[[], T], gpu: int | None = None) -> T:
    """Returns `function()`, called in a child process so that this one does not take hold of the accelerator.

    The child sees only the GPU of index `gpu`. It is forked, to keep an experiment that was defined in a script or a
    notebook. On a CPU, or if the devices are open already, the function runs in this process.
    """
    if not _has_unopened_accelerator():
        return function()
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_run_in_child, args=(function, gpu, sender))
    child.start()
    sender.close()
    try:
        result = receiver.recv()
    except EOFError:
        raise OSError("Opening the devices crashed, or did not finish in time.") from None
    finally:
        child.kill()
        child.join()
    if isinstance(result, Exception):
        raise result
    return result


def _has_unopened_accelerator() -> bool:
    return not accelerators.are_devices_open() and accelerators.expected_platform() != "cpu"


def _run_in_child(function: Callable[[], object], gpu: int | None, sender: Connection) -> None:
    verdicts.use_one_device(gpu)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(verdicts.TIME_LIMIT_S)
    logging.disable()  # The parent logs the same messages later.
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    try:
        sender.send(function())
    except Exception as error:
        sender.send(error)
