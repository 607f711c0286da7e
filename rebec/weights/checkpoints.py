"""Checkpoints: Orbax folders, with a checksum for every array because Orbax loads flipped bits with no error."""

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
from typing import Any, NamedTuple, SupportsInt, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from rebec.core import processes, storage, waits
from rebec.core.advice import option
from rebec.core.errors import ConfigError
from rebec.core.hints import Arrays
from rebec.core.stored_arrays import Box, StoredArray, piece_axes
from rebec.weights import chunked, pax_checkpoints
from rebec.weights.saved_step import COMMIT_FILE, SavedStep, Shapes, first_misfit
from rebec.weights.state import TrainState

VERSION = 1

_A_MONTH_S = 30 * 86_400  # Orbax would fail any save that takes over 20 minutes.
# The statuses with which TensorStore says that the store has failed, and not that the content is damaged.
_STORE_FAILURE = re.compile(
    r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED|ABORTED)\b"
)

T = TypeVar("T")
S = TypeVar("S", bound=SavedStep)
_log = logging.getLogger(__name__)


class CheckpointError(RuntimeError):
    """A checkpoint is damaged, or could not be read or written."""


class DamagedError(CheckpointError):
    """Every file of a checkpoint can be read, and what they hold is wrong."""


class _ReadFailure(NamedTuple):
    """Why one attempt to read a checkpoint failed."""

    cause: str
    is_damage: bool  # Whether the content is wrong, as opposed to out of reach.


class Progress(NamedTuple):
    """What a checkpoint stores beside its arrays: how far the run has come."""

    step: int = 0
    tokens: int = 0
    input_positions: Sequence[str] = ()  # The position of each process's input.
    skipped_steps: Sequence[int] = ()  # The steps that were skipped lately.
    callback_states: Mapping[str, str] = {}  # Python literals, by the name of the callback.


@jax.jit
def checksum(x: Array) -> Array:
    """Returns a checksum that is the same on every mesh, and is computed on the devices that hold the array.

    Each element is multiplied by an odd factor, so that any flipped bit changes the sum.
    """
    unsigned = f"uint{8 * x.dtype.itemsize}"
    bits = x.astype(jnp.uint8) if x.dtype == bool else jax.lax.bitcast_convert_type(x, unsigned)
    index = jnp.uint32(0)
    for dim, size in enumerate(x.shape):
        index = index * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, x.shape, dim)
    return jnp.sum(bits.astype(jnp.uint32) * (2 * index + 1), dtype=jnp.uint32)


def _items(state: TrainState) -> dict[str, dict[str, Any]]:
    """Returns the two Orbax items of a state, each as a flat dict by path."""
    leaves = jax.tree.leaves_with_path(state.optimizer)
    optimizer = {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
    return {"weights": state.weights, "optimizer": optimizer}


def cause_of(error: BaseException) -> str:
    """Returns the cause of an error in one line, out of the page of detail that Orbax or TensorStore gives."""
    if failure := _store_failure(error):
        return failure
    first_line = (str(error) or repr(error)).splitlines()[0]
    return first_line.split(" [")[0].rstrip(".")


def _store_failure(error: BaseException | None) -> str | None:
    """Returns the I/O failure behind an error, such as a denied permission, or None if there is none.

    A missing file does not count, since it means that the checkpoint is damaged.
    """
    if error is None:
        return None
    if isinstance(error, OSError) and not isinstance(error, storage.ABSENT):
        return error.strerror or str(error) or repr(error)
    code = re.search(r"os_error_code='(\d+)'", str(error))
    if code and int(code[1]) not in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR):
        return os.strerror(int(code[1]))
    if status := _STORE_FAILURE.search(str(error)):
        return f"The store answered {status[1]}"
    return _store_failure(error.__cause__)


def _open_all(path: Path) -> None:
    """Opens every file under `path`, to raise the OSError of an unreadable one, which Orbax would report as missing."""
    if os.path.islink(path) and not path.exists():
        raise OSError(f"{path} is a link to {os.readlink(path)}, which is not there")
    if path.is_dir():
        for entry in path.iterdir():
            _open_all(entry)
    elif path.exists():
        with path.open("rb") as file:
            file.read(1)


class Checkpoint(SavedStep):
    """One step that Rebec saved."""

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
            f"{self.folder} cannot be read: {cause}. It is left as it is. Fix that, and give the same command again."
        )

    def progress(self) -> Progress:
        return Progress(**self._manifest["progress"])

    def restore(self, abstract: TrainState) -> tuple[TrainState, Progress]:
        """Returns the saved state and progress. Arrays are read straight onto the shardings of `abstract`."""
        wanted = _items(abstract)
        weights = self.read_weights(wanted["weights"])
        by_path = self._read("optimizer", wanted["optimizer"])
        leaves = [by_path[path] for path in wanted["optimizer"]]
        optimizer = jax.tree.unflatten(jax.tree.structure(abstract.optimizer), leaves)
        step = jax.device_put(np.int32(self.step), abstract.step.sharding)
        return TrainState(step, weights, optimizer), self.progress()

    def stored_weights(self) -> Shapes:
        return self._stored("weights")

    def read_weights(self, wanted: Shapes) -> Arrays:
        return self._read("weights", wanted)

    def open_weights(self) -> dict[str, StoredArray]:
        """Reads all weights once, in chunks, to check them against their checksums, and returns them unread."""
        reader = chunked.Reader(self.folder / "weights")
        shapes = self.stored_weights()

        def own_sums() -> dict[str, int]:
            sums = dict.fromkeys(shapes, 0)
            for name in list(shapes)[jax.process_index() :: jax.process_count()]:
                for box in reader.chunks(name):
                    sums[name] += chunked.checksum_part(reader.read(name, box), box, shapes[name].shape)
            return sums

        def total_sums(sums: dict[str, int]) -> dict[str, int]:
            parts = processes.gather(sums).values()
            return {name: sum(part[name] for part in parts) % 2**32 for name in sums}

        def read(name: str, box: Box) -> np.ndarray:
            try:
                return reader.read(name, box)
            except ValueError as error:
                raise self._unreadable(cause_of(error)) from error

        self._checked("weights", own_sums, total_sums)
        return {name: StoredArray(x.shape, x.dtype, functools.partial(read, name)) for name, x in shapes.items()}

    def _stored(self, item: str) -> Shapes:
        entries = self._manifest["arrays"][item]
        return {
            name: jax.ShapeDtypeStruct(entry["shape"], jnp.dtype(entry["dtype"])) for name, entry in entries.items()
        }

    def check_fit(self, abstract: TrainState) -> None:
        """Refuses a state whose arrays differ from the saved arrays in name, shape or dtype."""
        for item, wanted in _items(abstract).items():
            self._check_fit(item, wanted)

    def _check_fit(self, item: str, wanted: Shapes) -> None:
        if misfit := first_misfit(self._stored(item), wanted):
            raise self.refusal(misfit)

    def refusal(self, cause: str) -> ConfigError:
        return ConfigError(
            f"{self.folder} does not fit this experiment: {cause}. "
            "Undo the change, or start a new run from its weights with INIT_FROM."
        )

    def _read(self, item: str, wanted: Shapes) -> Arrays:
        """Reads the item "weights" or "optimizer", with the shapes and shardings of `wanted`."""
        self._check_fit(item, wanted)
        read = functools.partial(restore_arrays, self.folder / item, wanted)
        return self._checked(item, read, lambda arrays: jax.device_get(jax.tree.map(checksum, arrays)))

    def _checked(self, item: str, read: Callable[[], T], sums_of: Callable[[T], Mapping[str, int]]) -> T:
        """Returns the result of `read`, once its checksums, which `sums_of` gives, equal those of the item.

        A failed read is tried again. The checkpoint counts as damaged only if two reads in a row find damage.
        """
        was_damage = False
        for pause in (0, *storage.RETRY_PAUSES_S):
            time.sleep(pause)
            outcome = self._attempt(item, read, sums_of)
            if not isinstance(outcome, _ReadFailure):
                return outcome
            if outcome.is_damage and was_damage:
                raise DamagedError(f"{self.folder} is damaged: {outcome.cause}.")
            was_damage = outcome.is_damage
            cause = outcome.cause
        raise self._unreadable(cause)

    def _attempt(self, item: str, read: Callable[[], T], sums_of: Callable[[T], Mapping[str, int]]) -> T | _ReadFailure:
        """Reads an item once. If the read fails in any process, every process returns the same failure."""
        stored = self._manifest["arrays"][item]
        failure = None
        try:
            with waits.announced(lambda: f"{self.folder / item} to be read" if processes.is_leader() else None):
                result = read()
        except (ConfigError, MemoryError, ImportError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax raises even bare Exceptions for damaged files.
            failure = self._diagnosis(item, error)
        if failures := processes.gather(failure).values():
            return min(failures, key=lambda failure: failure.is_damage)
        sums = sums_of(result)
        wrong = (f"{name} does not match its checksum" for name in sums if sums[name] != stored[name]["checksum"])
        for cause in processes.gather(next(wrong, None)).values():
            return _ReadFailure(cause, is_damage=True)
        return result

    def _diagnosis(self, item: str, error: Exception) -> _ReadFailure:
        cause = _store_failure(error)
        try:
            _open_all(self.folder / item)
        except OSError as withheld:
            cause = cause or _store_failure(withheld)
        if cause:
            return _ReadFailure(cause, is_damage=False)
        return _ReadFailure(f"its {item} cannot be read", is_damage=True)


def restore_arrays(folder: Path, wanted: Shapes) -> Arrays:
    """Reads arrays from an Orbax folder, without checking their checksums."""
    import orbax.checkpoint as ocp  # Orbax is slow to import, and most commands do not need it.

    arguments = ocp.args.StandardRestore(dict(wanted))
    return ocp.StandardCheckpointHandler().restore(storage.for_orbax(folder), args=arguments)


def folder_in(run: Path) -> Path:
    """Returns the folder for Rebec's checkpoints in a run. In a run that Pax began, `checkpoints` stays Pax's alone."""
    beside_pax = run / "rebec_checkpoints"
    return beside_pax if beside_pax.is_dir() or pax_checkpoints.is_run(run) else run / "checkpoints"


def saved_by_pax(run: Path) -> list[pax_checkpoints.PaxCheckpoint]:
    """Returns the finished checkpoints that Pax has left in a run, oldest first."""
    return pax_checkpoints.saved(run / "checkpoints") if pax_checkpoints.is_run(run) else []


def saved(folder: Path) -> list[Checkpoint]:
    """Returns the finished checkpoints in a run's `checkpoints` folder, oldest first."""
    finished = [Checkpoint(path) for path in storage.entries(folder) if _is_finished(path)]
    return sorted(finished, key=lambda checkpoint: checkpoint.step)


def unfinished(folder: Path) -> list[Path]:
    """Returns the folders of saves that have begun and have not finished."""
    named = (path for path in storage.entries(folder) if re.fullmatch(r"checkpoint_\d{8,}(\.orbax.*)?", path.name))
    return [path for path in named if not _is_finished(path)]


def _is_finished(path: Path) -> bool:
    """Returns whether a save has finished. Orbax then renames its folder, or in an object store adds a file."""
    is_named = re.fullmatch(r"checkpoint_\d{8,}", path.name) is not None
    return is_named and (not storage.is_remote(path) or (path / COMMIT_FILE).exists())


def _candidates(run: Path, step: int | None, *series: Sequence[S]) -> list[S]:
    """Returns the checkpoints of `step`, or of any step for None, from the first list in `series` that has any.

    If none has, it raises a ConfigError that lists the steps of `run`.
    """
    for checkpoints in series:
        if candidates := [checkpoint for checkpoint in checkpoints if step in (None, checkpoint.step)]:
            return candidates
    of_step = "" if step is None else f" of step {step}"
    steps = sorted({checkpoint.step for checkpoint in [*saved(folder_in(run)), *saved_by_pax(run)]})
    advice = f"Its steps are {', '.join(map(str, steps))}." if steps else "Train first, or name another run."
    raise ConfigError(f"{run} holds no checkpoint{of_step}. {advice}")


def read_newest(folder: Path, step: int | None, read: Callable[[SavedStep], T]) -> tuple[SavedStep, T]:
    """Calls `read` on the checkpoint of `step`, or else on the newest, and returns the checkpoint and the result.

    `folder` is a run's folder of checkpoints. In a run that Pax began, Rebec's checkpoints are preferred to Pax's. A
    damaged checkpoint is an error: an older one is not read instead, since that would be another model.
    """
    run = folder.parent
    series: list[Sequence[SavedStep]] = [saved(folder_in(run)), saved_by_pax(run)]
    *older, newest = _candidates(run, step, *series)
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
    """Like `read_newest`, but falls back to older checkpoints after damage, since training will redo the lost steps."""
    oldest, *newer = _candidates(folder.parent, step, saved(folder))
    for checkpoint in reversed(newer):
        try:
            return checkpoint, read(checkpoint)
        except DamagedError as error:
            _log.warning("%s Trying the one before.", error)
    return oldest, read(oldest)


def _write_limit(items: Mapping[str, Arrays]) -> dict[str, Any]:
    """Returns the options that keep Orbax from encoding the whole state at once, which would double a CPU's memory."""
    if jax.default_backend() != "cpu":
        return {}
    largest = max(array.nbytes for array in jax.tree.leaves(items))
    return {"save_concurrent_gb": 0.1 + largest / 1e9}


def _manifest_entry(array: Array, its_checksum: SupportsInt) -> dict[str, object]:
    return {"shape": array.shape, "dtype": str(array.dtype), "checksum": int(its_checksum)}


def failed_save(folder: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"Saving to {folder} failed; earlier checkpoints are kept. {cause}.")


class Saver:
    """Writes checkpoints in the background, one at a time. It removes none."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writing: concurrent.futures.Future[None] | None = None

    def save(self, state: TrainState, progress: Progress, then: Callable[[], None] | None = None) -> None:
        """Starts to write a checkpoint in the background. Process 0 calls `then` once the checkpoint is complete."""
        items = _items(state)
        sums = jax.device_get(jax.tree.map(checksum, items))
        arrays = jax.tree.map(_manifest_entry, items, sums)
        content = {"version": VERSION, "progress": progress._asdict(), "arrays": arrays}
        manifest = {"content": content, "checksum": storage.checksum_of_json(content)}
        self.write(f"checkpoint_{progress.step:08}", items, manifest, then)
        if jax.default_backend() == "cpu":  # The write competes for the same cores, and would hold a second state.
            self.wait()

    def write(
        self, name: str, items: Mapping[str, Arrays], manifest: Any, then: Callable[[], None] | None = None
    ) -> None:
        """Waits for the previous write, and starts to write the items and a JSON manifest to the folder `name`."""
        import orbax.checkpoint as ocp

        self.wait()
        handlers = {item: ocp.StandardCheckpointHandler(**_write_limit(items)) for item in items}
        handler = ocp.CompositeCheckpointHandler(manifest=ocp.JsonCheckpointHandler(), **handlers)
        writer = ocp.AsyncCheckpointer(handler, async_options=ocp.AsyncOptions(timeout_secs=_A_MONTH_S))

        def in_chunks(array: Array) -> ocp.SaveArgs:
            leading_axes = tuple(range(piece_axes(array.shape, array.dtype)))
            return ocp.SaveArgs(chunk_byte_size=chunked.CHUNK_BYTES, shard_axes=leading_axes)

        parts = {item: ocp.args.StandardSave(arrays, jax.tree.map(in_chunks, arrays)) for item, arrays in items.items()}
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
        """Raises if the write in the background has failed. It does not wait for a write that is under way."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        """Waits for the write in the background, and raises `CheckpointError` if it failed."""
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
