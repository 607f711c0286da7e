"""Checkpoints: Orbax folders, with a checksum for every array because Orbax loads flipped bits in silence."""

import concurrent.futures
import contextlib
import errno
import functools
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from rebec.core import processes, storage, waits
from rebec.core.advice import option
from rebec.core.errors import ConfigError
from rebec.core.hints import Arrays
from rebec.weights.state import TrainState

VERSION = 1
COMMIT_FILE = "commit_success.txt"

_A_MONTH_S = 30 * 86_400  # Orbax would fail any save that takes over 20 minutes.
# How TensorStore says that the store, and not the content, is at fault.
_STORE_FAULT = re.compile(
    r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED|ABORTED)\b"
)

T = TypeVar("T")
_log = logging.getLogger(__name__)


class CheckpointError(RuntimeError):
    """A checkpoint is damaged, or could not be read or written."""


class DamagedError(CheckpointError):
    """Every file of a checkpoint can be read, and what they hold is wrong."""


class _Fault(NamedTuple):
    cause: str
    is_damage: bool


class Progress(NamedTuple):
    """How far a run is, beside its arrays."""

    step: int = 0
    tokens: int = 0
    input_positions: Sequence[str] = ()  # One for each process.
    skipped_steps: Sequence[int] = ()  # Only the latest.
    callback_states: Mapping[str, str] = {}  # Python literals, by the name of the callback.


@jax.jit
def checksum(x: Array) -> Array:
    """The same on every mesh, and computed where the array is. Odd factors make each flipped bit show."""
    bits = x.astype(jnp.uint8) if x.dtype == bool else jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    index = jnp.uint32(0)
    for dim, size in enumerate(x.shape):
        index = index * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, x.shape, dim)
    return jnp.sum(bits.astype(jnp.uint32) * (2 * index + 1), dtype=jnp.uint32)


def _items(state: TrainState) -> dict[str, dict[str, Any]]:
    leaves = jax.tree.leaves_with_path(state.optimizer)
    optimizer = {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
    return {"weights": state.weights, "optimizer": optimizer}


def cause_of(error: BaseException) -> str:
    """One line, out of the page of detail that Orbax or TensorStore gives."""
    return _store_fault(error) or (str(error) or repr(error)).splitlines()[0].split(" [")[0].rstrip(".")


def _store_fault(error: BaseException | None) -> str | None:
    """Why the store failed, if it did. A missing file is no fault of the store's."""
    if error is None:
        return None
    if isinstance(error, OSError) and not isinstance(error, storage.ABSENT):
        return error.strerror or str(error) or repr(error)
    code = re.search(r"os_error_code='(\d+)'", str(error))
    if code and int(code[1]) not in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR):
        return os.strerror(int(code[1]))
    if status := _STORE_FAULT.search(str(error)):
        return f"The store answered {status[1]}"
    return _store_fault(error.__cause__)


def _open_all(path: Path) -> None:
    """Raises if the store withholds a file, which Orbax would report as missing."""
    if os.path.islink(path) and not path.exists():
        raise OSError(f"{path} is a link to {os.readlink(path)}, which is not there")
    if path.is_dir():
        for entry in path.iterdir():
            _open_all(entry)
    elif path.exists():
        with path.open("rb") as file:
            file.read(1)


class Checkpoint:
    """One saved step."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.step = int(folder.name.removeprefix("checkpoint_"))

    @functools.cached_property
    def _manifest(self) -> dict[str, Any]:
        try:
            stored = json.loads(storage.retried(self._read_manifest))
            is_whole = storage.checksum_of_json(stored["content"]) == stored["checksum"]
        except (*storage.ABSENT, ValueError, KeyError, TypeError):
            is_whole = False
        except OSError as error:
            raise self._unreadable(cause_of(error)) from error
        if not is_whole or stored["content"]["progress"]["step"] != self.step:
            raise DamagedError(f"{self.folder} is damaged: its manifest is missing or does not match its checksum.")
        if stored["content"]["version"] > VERSION:
            raise ConfigError(f"{self.folder} was written by a newer Rebec. Upgrade to read it.")
        return stored["content"]

    def _read_manifest(self) -> bytes:
        try:
            return (self.folder / "manifest" / "metadata").read_bytes()
        except storage.ABSENT:
            _open_all(self.folder)
            raise

    def _unreadable(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"{self.folder} cannot be read: {cause}. It is left as it is. Mend that, and give the same command again."
        )

    def progress(self) -> Progress:
        return Progress(**self._manifest["progress"])

    def restore(self, abstract: TrainState) -> tuple[TrainState, Progress]:
        """Reads straight onto the devices and shardings of `abstract`."""
        wanted = _items(abstract)
        weights, optimizer = (self.read(item, arrays) for item, arrays in wanted.items())
        optimizer = jax.tree.unflatten(
            jax.tree.structure(abstract.optimizer), [optimizer[k] for k in wanted["optimizer"]]
        )
        step = jax.device_put(np.int32(self.step), abstract.step.sharding)
        return TrainState(step, weights, optimizer), self.progress()

    def weights_on_host(self) -> dict[str, np.ndarray]:
        """Needs neither the model nor an accelerator."""
        host = NamedSharding(Mesh(jax.local_devices(backend="cpu")[:1], "host"), PartitionSpec())
        stored = self._manifest["arrays"]["weights"]
        wanted = {k: jax.ShapeDtypeStruct(v["shape"], jnp.dtype(v["dtype"]), sharding=host) for k, v in stored.items()}
        return jax.device_get(self.read("weights", wanted))

    def check_fit(self, abstract: TrainState) -> None:
        for item, wanted in _items(abstract).items():
            self._check_fit(item, wanted)

    def _check_fit(self, item: str, wanted: Mapping[str, Any]) -> None:
        stored = self._manifest["arrays"][item]
        for name in sorted({*stored, *wanted}):
            has = f"{stored[name]['dtype']}{stored[name]['shape']}" if name in stored else "absent"
            needs = f"{wanted[name].dtype}{list(wanted[name].shape)}" if name in wanted else "absent"
            if has != needs:
                raise ConfigError(
                    f"{self.folder} does not fit this experiment: {name} is {has} there and {needs} here. "
                    "Undo the change, or start a new run from its weights with INIT_FROM."
                )

    def read(self, item: str, wanted: Mapping[str, Any]) -> Arrays:
        """Tries again after a fault. It takes one for damage only if two reads in a row find that."""
        self._check_fit(item, wanted)
        was_damage = False
        for pause in (0, *storage.RETRY_PAUSES_S):
            time.sleep(pause)
            outcome = self._attempt(item, wanted)
            if not isinstance(outcome, _Fault):
                return outcome
            if outcome.is_damage and was_damage:
                raise DamagedError(f"{self.folder} is damaged: {outcome.cause}.")
            was_damage, cause = outcome.is_damage, outcome.cause
        raise self._unreadable(cause)

    def _attempt(self, item: str, wanted: Mapping[str, Any]) -> Arrays | _Fault:
        """Only one process may meet a fault, and all must turn the same way."""
        stored, arrays, fault = self._manifest["arrays"][item], {}, None
        try:
            with waits.announced(lambda: f"{self.folder / item} to be read" if processes.is_leader() else None):
                arrays = restore_arrays(self.folder / item, wanted)
        except (ConfigError, MemoryError, ImportError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax raises even bare Exceptions for damaged files.
            fault = self._diagnosis(item, error)
        if faults := processes.gather(fault).values():
            return min(faults, key=lambda found: found.is_damage)
        sums = jax.device_get(jax.tree.map(checksum, arrays))
        wrong = (f"{name} does not match its checksum" for name in sums if sums[name] != stored[name]["checksum"])
        for cause in processes.gather(next(wrong, None)).values():
            return _Fault(cause, is_damage=True)
        return arrays

    def _diagnosis(self, item: str, error: Exception) -> _Fault:
        cause = _store_fault(error)
        try:
            _open_all(self.folder / item)
        except OSError as withheld:
            cause = cause or _store_fault(withheld)
        return _Fault(cause, is_damage=False) if cause else _Fault(f"its {item} cannot be read", is_damage=True)


def restore_arrays(folder: Path, wanted: Mapping[str, Any]) -> Arrays:
    import orbax.checkpoint as ocp  # It is slow to import, which most commands are spared.

    arguments = ocp.args.StandardRestore(dict(wanted))
    return ocp.StandardCheckpointHandler().restore(storage.for_orbax(folder), args=arguments)


def saved(folder: Path) -> list[Checkpoint]:
    """The finished checkpoints in a run's `checkpoints` folder, oldest first."""
    return sorted(map(Checkpoint, filter(_is_finished, storage.entries(folder))), key=lambda found: found.step)


def unfinished(folder: Path) -> list[Path]:
    named = (path for path in storage.entries(folder) if re.fullmatch(r"checkpoint_\d{8,}(\.orbax.*)?", path.name))
    return [path for path in named if not _is_finished(path)]


def _is_finished(path: Path) -> bool:
    """On a disk, Orbax renames the folder when it is done. In an object store, it adds a file."""
    is_named = re.fullmatch(r"checkpoint_\d{8,}", path.name) is not None
    return is_named and (not storage.is_remote(path) or (path / COMMIT_FILE).exists())


def _candidates(folder: Path, step: int | None) -> list[Checkpoint]:
    found = saved(folder)
    if not (candidates := [checkpoint for checkpoint in found if step in (None, checkpoint.step)]):
        steps = ", ".join(str(checkpoint.step) for checkpoint in found)
        advice = f"Its steps are {steps}." if steps else "Train first, or name another run."
        raise ConfigError(f"{folder.parent} holds no checkpoint{'' if step is None else f' of step {step}'}. {advice}")
    return candidates


def read_newest(folder: Path, step: int | None, read: Callable[[Checkpoint], T]) -> tuple[Checkpoint, T]:
    """Reads the given step, or else the newest. An older one would be another model, and never stands in for it."""
    *older, newest = _candidates(folder, step)
    try:
        return newest, read(newest)
    except DamagedError as error:
        if not older:
            raise
        earlier = option(f"--restore_checkpoint_step={older[-1].step}", in_python=f"step={older[-1].step}")
        raise DamagedError(
            f"{error} To use the one before, pass {earlier}, or name {older[-1].folder} in INIT_FROM."
        ) from None


def read_to_resume(folder: Path, step: int | None, read: Callable[[Checkpoint], T]) -> tuple[Checkpoint, T]:
    """Reads the given step, or else the newest that is whole, since training will make the later ones again."""
    oldest, *newer = _candidates(folder, step)
    for checkpoint in reversed(newer):
        try:
            return checkpoint, read(checkpoint)
        except DamagedError as error:
            _log.warning("%s Trying the one before.", error)
    return oldest, read(oldest)


def _write_limit(items: Any) -> dict[str, Any]:
    """By default, Orbax encodes the whole state before it writes any. On a CPU, that would double its memory."""
    largest = max(x.nbytes for x in jax.tree.leaves(items))
    return {"save_concurrent_gb": 0.1 + largest / 1e9} if jax.default_backend() == "cpu" else {}


def failed_save(folder: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"Saving to {folder} failed; earlier checkpoints are kept. {cause}.")


class Saver:
    """Writes checkpoints in the background, one at a time. It removes none."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writing: concurrent.futures.Future[None] | None = None

    def save(self, state: TrainState, progress: Progress, then: Callable[[], None] | None = None) -> None:
        """The leader calls `then` once the checkpoint is whole."""
        items = _items(state)
        sums = jax.device_get(jax.tree.map(checksum, items))
        arrays = jax.tree.map(lambda x, s: {"shape": x.shape, "dtype": str(x.dtype), "checksum": int(s)}, items, sums)
        content = {"version": VERSION, "progress": progress._asdict(), "arrays": arrays}
        manifest = {"content": content, "checksum": storage.checksum_of_json(content)}
        self.write(f"checkpoint_{progress.step:08}", items, manifest, then)
        if jax.default_backend() == "cpu":  # The write competes for the same cores, and would hold a second state.
            self.wait()

    def write(
        self, name: str, items: Mapping[str, Arrays], manifest: Any, then: Callable[[], None] | None = None
    ) -> None:
        import orbax.checkpoint as ocp

        self.wait()
        handlers = {item: ocp.StandardCheckpointHandler(**_write_limit(items)) for item in items}
        handler = ocp.CompositeCheckpointHandler(manifest=ocp.JsonCheckpointHandler(), **handlers)
        writer = ocp.AsyncCheckpointer(handler, async_options=ocp.AsyncOptions(timeout_secs=_A_MONTH_S))
        parts = {item: ocp.args.StandardSave(arrays) for item, arrays in items.items()}
        arguments = ocp.args.Composite(manifest=ocp.args.JsonSave(manifest), **parts)
        with self._waiting():  # In a bucket, a step that was set aside may have left the marker of its folder.
            writer.save(storage.for_orbax(self._folder / name), args=arguments, force=storage.is_remote(self._folder))

        def finish() -> None:
            writer.close()
            if then and processes.is_leader():
                then()

        pool = concurrent.futures.ThreadPoolExecutor(1)
        self._writing = pool.submit(finish)
        pool.shutdown(wait=False)

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            with self._waiting():
                writing.result()

    def close(self) -> None:
        self.wait()

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        awaited = f"a checkpoint to be written to {self._folder}" if processes.is_leader() else None
        try:
            with waits.announced(lambda: awaited):
                yield
        except (OSError, ValueError) as error:
            raise failed_save(self._folder, cause_of(error)) from error
