"""Turns Ctrl-C and SIGTERM into a request to stop, so that the loop can save first."""

import logging
import signal
import threading
from typing import Any, Self

_log = logging.getLogger(__name__)


class Preempted(BaseException):
    """The run was stopped by SIGTERM, and has saved what it could. Like KeyboardInterrupt, it is no error."""


class StopRequest:
    def __init__(self) -> None:
        self.signal: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # Only that thread gets signals.
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self.signal and error_type is None:
            raise KeyboardInterrupt if self.signal == signal.SIGINT else Preempted

    def _note(self, number: int, _: Any) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
        _log.info("Stopping after this step, to save.%s", " Ctrl-C again stops at once." * (number == signal.SIGINT))
