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


def try_kernels(survey: Callable[[], tuple[Cases, Machine]], gpu: int | None = None) -> None:
    """Leaves the verdicts where `selection.choose` will find them. A run on a CPU pays nothing for this."""
    if not _has_devices_to_spare():
        return
    try:
        cases, machine = apart(survey, gpu)
    except Exception:
        return  # The trainer is about to meet the same mistake, and reports it. If not, it tries the kernels itself.
    selection.try_all(cases, machine, gpu)


def apart(look: Callable[[], T], gpu: int | None = None) -> T:
    """Calls a function that opens the devices in a copy of this process, which frees them as it ends.

    It is a copy because only that has an experiment that was defined in a script or a notebook.
    """
    if not _has_devices_to_spare():
        return look()
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_look, args=(look, gpu, sender))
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


def _has_devices_to_spare() -> bool:
    return not accelerators.are_devices_open() and accelerators.expected_platform() != "cpu"


def _look(look: Callable[[], object], gpu: int | None, sender: Connection) -> None:
    verdicts.use_one_device(gpu)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(verdicts.TIME_LIMIT_S)
    logging.disable()  # The parent says it all again.
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    try:
        sender.send(look())
    except Exception as error:
        sender.send(error)
