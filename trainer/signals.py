"""Turns Ctrl-C and SIGTERM into a request to stop, so that the loop can save first."""

import logging
import signal
import threading
from typing import Any, Self

from rebec.trainer.cluster import processes

_log = logging.getLogger(__name__)


class Preempted(BaseException):
    """The run was stopped by SIGTERM, and has saved what it could. Like KeyboardInterrupt, it is no error."""


class StopRequest:
    def __init__(self) -> None:
        self._received: int | None = None
        self._previous: dict[int, Any] = {}

    def poll(self) -> int | None:
        """The signal that any process has had. All must ask at the same point, and so they stop at the same step."""
        return max(processes.gather(self._received).values(), default=None)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # Only that thread gets signals.
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        try:
            received = error_type is None and self.poll()
        finally:
            for number, handler in self._previous.items():
                signal.signal(number, handler)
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
