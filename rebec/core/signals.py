"""Turns Ctrl-C, SIGTERM and similar signals into a request to stop, so that the train loop can save first."""

import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Self

from rebec.core import processes

_log = logging.getLogger(__name__)


class Preempted(BaseException):
    """A signal stopped the run, which has saved what it could. Like KeyboardInterrupt, this is not an error."""


def stopping() -> list[signal.Signals]:
    """Returns the signals on which a run saves and stops.

    Besides SIGINT and SIGTERM, a closing terminal sends SIGHUP, and schedulers warn with SIGUSR1, SIGUSR2 or SIGXCPU.
    Any of these four is left out if it is ignored, as under `nohup`, or already has a handler of its own.
    """
    others = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
    replaceable: list[object] = [signal.SIG_DFL]
    if signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:
        replaceable.append(signal.getsignal(signal.SIGTERM))
    free = [number for number in others if signal.getsignal(number) in replaceable]
    return [signal.SIGINT, signal.SIGTERM, *free]


@contextlib.contextmanager
def handled(numbers: Iterable[int], handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    """Installs `handler` for these signals within the block. Only the main thread can, so elsewhere it does nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


class StopRequest:
    """A context manager that records stop signals, and on exit raises KeyboardInterrupt or `Preempted` if one came."""

    def __init__(self) -> None:
        self._received: int | None = None
        self._handlers = contextlib.ExitStack()

    @property
    def is_received(self) -> bool:
        """Whether this process has had a signal."""
        return self._received is not None

    def poll(self) -> int | None:
        """Returns the signal that any process has received, or None.

        All processes must call this at the same point, which makes them stop at the same step.
        """
        return max(processes.gather(self._received).values(), default=None)

    def __enter__(self) -> Self:
        self._handlers.enter_context(handled(stopping(), self._record))
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._handlers:
            received = self.poll() if error_type is None else None
        if received:
            raise KeyboardInterrupt if received == signal.SIGINT else Preempted

    def _record(self, number: int, _: FrameType | None) -> None:
        if self._received == number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self._received:
            hint = " Ctrl-C again stops at once." if number == signal.SIGINT else ""
            _log.info("Stopping after this step, to save.%s", hint)
        self._received = number
