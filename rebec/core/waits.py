"""Logs what a long wait is for, so that it is not mistaken for a hang."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

_FIRST_LOOK_S = 5.0
_LONGEST_SILENCE_S = 300.0

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def announced(awaited: Callable[[], str | None]) -> Iterator[None]:
    """While the block runs, logs "Waiting for ..." after 10 seconds, and then ever less often.

    `awaited` returns the rest of that sentence, or None to log nothing. It is also called once after 5 seconds without
    logging, which lets processes tell each other that they are waiting.
    """
    is_over = threading.Event()
    started = time.monotonic()

    def watch() -> None:
        pause = _FIRST_LOOK_S
        if not is_over.wait(pause):
            awaited()
        while not is_over.wait(pause):
            text = awaited()
            if text and not is_over.is_set():
                seconds = time.monotonic() - started
                _log.info("Waiting for %s (%.0f s so far).", text, seconds, extra={"is_from_any_process": True})
            pause = min(4 * pause, _LONGEST_SILENCE_S)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
