"""A lock that admits one writer at a time, on a disk or in a bucket.

Many stores have no `flock`, or one that works only within a host. So a lock is a small file that its holder keeps
rewriting. A lock is taken over if its holder has died, or if the file stays the same for half a minute.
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
from typing import TYPE_CHECKING, TypeVar

from rebec.core import storage, waits

if TYPE_CHECKING:
    import tensorstore

STALE_AFTER_S = 30.0
RENEW_EVERY_S = 2.0

_POLL_S = 0.2

T = TypeVar("T")


class Lock:
    """The lock whose file is at `path`. Take it with `with Lock(path).held(when_busy): ...`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = _BucketObject(path) if storage.is_remote(path) else _LocalFile(path)
        self._holder = {"id": uuid.uuid4().hex, "machine": _machine(), "pid": os.getpid()}
        self._in_use = threading.RLock()

    @contextlib.contextmanager
    def held(self, when_busy: Callable[[], None]) -> Iterator[None]:
        """Holds the lock within this block.

        If a living process has the lock, this calls `when_busy` once, and then waits its turn unless that call raises.
        """
        self._acquire(when_busy)
        is_released = threading.Event()
        renewer = threading.Thread(target=self._renew, args=[is_released], daemon=True)
        renewer.start()
        try:
            yield
        finally:
            is_released.set()
            renewer.join()
            with contextlib.suppress(OSError):
                if not self.is_lost():
                    self._file.remove()

    def is_lost(self) -> bool:
        """Returns whether the lock's file is gone or names another holder, as when this process was frozen."""
        try:
            with self._in_use:
                content = self._file.read()
        except OSError:  # A failed read says nothing about the holder.
            return False
        if content is None:
            return True
        holder = _holder_in(content)
        return "id" in holder and holder["id"] != self._holder["id"]

    def _acquire(self, when_busy: Callable[[], None]) -> None:
        last_content = None
        last_change = time.monotonic()
        is_busy = False
        awaited = f"{self._path} to be renewed, or to lapse after {STALE_AFTER_S:.0f} s"
        with waits.announced(lambda: f"another process to give up {self._path}" if is_busy else awaited):
            while not self._file.create(self._content()):
                content = storage.retried(self._file.read)
                if content != last_content:
                    if last_content and content and not is_busy:  # The lock was renewed, so its holder is alive.
                        is_busy = True
                        when_busy()
                    last_content = content
                    last_change = time.monotonic()
                if _has_died(_holder_in(content)) or time.monotonic() - last_change > STALE_AFTER_S:
                    self._file.remove()
                else:
                    time.sleep(_POLL_S)

    def _renew(self, is_released: threading.Event) -> None:
        while not is_released.wait(RENEW_EVERY_S):
            with self._in_use, contextlib.suppress(OSError):
                if not self.is_lost():
                    self._file.write(self._content())

    def _content(self) -> bytes:
        """Returns the lock file's content. Its time only makes each renewal differ, as hosts' clocks may disagree."""
        return json.dumps({**self._holder, "time": time.time()}).encode()


def _holder_in(content: bytes | None) -> dict[str, object]:
    """Returns the holder that a lock file names, or an empty dict if the file is absent or is being written."""
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(content or b""))
    return {}


def _machine() -> str:
    """Returns an identifier that processes share if they can look up each other's process IDs."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def _has_died(holder: dict[str, object]) -> bool:
    pid = holder.get("pid")
    if holder.get("machine") != _machine() or not isinstance(pid, int):
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    with contextlib.suppress(OSError):  # A zombie, which its parent has not yet waited for, still has its process ID.
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    return False


class _LocalFile:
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


class _BucketObject:
    """A lock file in a bucket. It is accessed through TensorStore, since gcsfs caches listings that go stale."""

    def __init__(self, path: Path) -> None:
        import tensorstore

        bucket, _, self._key = os.fspath(path).removeprefix("gs://").partition("/")
        self._store = tensorstore.KvStore.open({"driver": "gcs", "bucket": bucket}).result()

    def create(self, content: bytes) -> bool:
        # This is not atomic. If two processes both succeed, the earlier finds its lock lost before it changes a record.
        if self.read() is not None:
            return False
        self.write(content)
        return True

    def read(self) -> bytes | None:
        result = self._result(self._store.read(self._key))
        return result.value if result.state == "value" else None

    def write(self, content: bytes | None) -> None:
        self._result(self._store.write(self._key, content))

    def remove(self) -> None:
        self.write(None)

    def _result(self, future: "tensorstore.Future[T]") -> T:
        try:
            return future.result()
        except ValueError as error:
            raise OSError(str(error).split(" [")[0]) from error
