"""Turns Ctrl-C, SIGTERM and their like into a request to stop, so that the loop can save first."""

import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from rebec.core import processes

_log = logging.getLogger(__name__)


class Preempted(BaseException):
    """The run was stopped by a signal, and has saved what it could. Like KeyboardInterrupt, it is no error."""


def stopping() -> list[signal.Signals]:
    """The signals on which a run saves and stops.

    A terminal that closes sends SIGHUP, and schedulers warn with the rest. Those four stay with whoever has claimed
    them, as `nohup` does.
    """
    others = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
    claimable = (signal.SIG_DFL, signal.getsignal(signal.SIGTERM))
    free = [x for x in others if signal.getsignal(x) in claimable and signal.getsignal(x) != signal.SIG_IGN]
    return [signal.SIGINT, signal.SIGTERM, *free]


@contextlib.contextmanager
def handled(numbers: Iterable[int], handler: Callable[[int, Any], Any]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()  # Only that thread gets signals.
    previous = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


class StopRequest:
    def __init__(self) -> None:
        self._received: int | None = None
        self._handlers = contextlib.ExitStack()

    @property
    def is_received(self) -> bool:
        """Whether this process has had a signal."""
        return self._received is not None

    def poll(self) -> int | None:
        """The signal that any process has had. All must ask at the same point, and so they stop at the same step."""
        return max(processes.gather(self._received).values(), default=None)

    def __enter__(self) -> Self:
        self._handlers.enter_context(handled(stopping(), self._note))
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        with self._handlers:
            received = error_type is None and self.poll()
        if received:
            raise KeyboardInterrupt if received == signal.SIGINT else Preempted

    def _note(self, number: int, _: Any) -> None:
        if self._received == number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self._received:
            _log.info(
                "Stopping after this step, to save.%s", " Ctrl-C again stops at once." * (number == signal.SIGINT)
            )
        self._received = number
