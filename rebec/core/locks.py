"""One writer at a time, on any store.

Many stores have no `flock`, or one that stops at the edge of a host. So a lock is a small file that its holder keeps
rewriting. One whose holder has died, or that stays the same for half a minute, is taken over.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rebec.core import storage, waits

STALE_AFTER_S = 30.0
RENEW_EVERY_S = 2.0

_POLL_S = 0.2


class Lock:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = _Object(path) if storage.is_remote(path) else _File(path)
        self._holder = {"id": uuid.uuid4().hex, "machine": _machine(), "pid": os.getpid()}
        self._in_use = threading.RLock()

    @contextlib.contextmanager
    def held(self, when_busy: Callable[[], None]) -> Iterator[None]:
        """Calls `when_busy` once if a living process has the lock. Unless that raises, it waits for its turn."""
        self._acquire(when_busy)
        is_over = threading.Event()
        renewer = threading.Thread(target=self._renew, args=[is_over], daemon=True)
        renewer.start()
        try:
            yield
        finally:
            is_over.set()
            renewer.join()
            with contextlib.suppress(OSError):
                if not self.is_lost():
                    self._file.remove()

    def is_lost(self) -> bool:
        """Whether another process has taken over, as it may while this one is frozen."""
        try:
            with self._in_use:
                content = self._file.read()
        except OSError:  # That says nothing about the holder.
            return False
        return content is None or _holder_in(content).get("id", self._holder["id"]) != self._holder["id"]

    def _acquire(self, when_busy: Callable[[], None]) -> None:
        seen, since, is_busy = None, time.monotonic(), False
        awaited = f"{self._path} to be renewed, or to lapse after {STALE_AFTER_S:.0f} s"
        with waits.announced(lambda: f"another process to give up {self._path}" if is_busy else awaited):
            while not self._file.create(self._content()):
                content = storage.retried(self._file.read)
                if content != seen:
                    if seen and content and not is_busy:
                        is_busy = True
                        when_busy()
                    seen, since = content, time.monotonic()
                if _has_died(_holder_in(content)) or time.monotonic() - since > STALE_AFTER_S:
                    self._file.remove()
                else:
                    time.sleep(_POLL_S)

    def _renew(self, is_over: threading.Event) -> None:
        while not is_over.wait(RENEW_EVERY_S):
            with self._in_use, contextlib.suppress(OSError):
                if not self.is_lost():
                    self._file.write(self._content())

    def _content(self) -> bytes:
        """The time only makes each renewal differ, since the clocks of two hosts need not agree."""
        return json.dumps({**self._holder, "time": time.time()}).encode()


def _holder_in(content: bytes | None) -> dict[str, Any]:
    """It is empty for a file that is being written."""
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(content or b""))
    return {}


def _machine() -> str:
    """Names the processes whose numbers this one can look up."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def _has_died(holder: dict[str, Any]) -> bool:
    if holder.get("machine") != _machine() or not isinstance(holder.get("pid"), int):
        return False
    try:
        os.kill(holder["pid"], 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    with contextlib.suppress(OSError):  # One that its parent has not yet waited for still has its number.
        return Path(f"/proc/{holder['pid']}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    return False


class _File:
    def __init__(self, path: Path) -> None:
        self._path = path

    def create(self, content: bytes) -> bool:
        try:
            with open(self._path, "xb") as file:
                file.write(content)
        except FileExistsError:
            return False
        except OSError:  # A full disk must not leave an empty lock for the next process to wait on.
            with contextlib.suppress(OSError):
                if self.read() == b"":
                    self.remove()
            raise
        return True

    def read(self) -> bytes | None:
        try:
            return self._path.read_bytes()
        except FileNotFoundError:
            return None

    def write(self, content: bytes) -> None:
        with open(os.open(self._path, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW), "wb") as file:
            file.write(content)

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)


class _Object:
    """In a bucket, through TensorStore, which keeps no stale listing as gcsfs does."""

    def __init__(self, path: Path) -> None:
        import tensorstore

        bucket, _, self._key = os.fspath(path).removeprefix("gs://").partition("/")
        self._store = tensorstore.KvStore.open({"driver": "gcs", "bucket": bucket}).result()

    def create(self, content: bytes) -> bool:
        """Of two that get past this together, the earlier finds the lock lost before it changes a record."""
        if is_free := self.read() is None:
            self.write(content)
        return is_free

    def read(self) -> bytes | None:
        found = self._result(self._store.read(self._key))
        return found.value if found.state == "value" else None

    def write(self, content: bytes | None) -> None:
        self._result(self._store.write(self._key, content))

    def remove(self) -> None:
        self.write(None)

    def _result(self, future: Any) -> Any:
        try:
            return future.result()
        except ValueError as error:
            raise OSError(str(error).split(" [")[0]) from error
