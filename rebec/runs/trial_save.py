"""Saves and restores a tiny checkpoint as a run starts, so that unusable storage fails before any training."""

import contextlib
import errno
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rebec.core import processes, storage
from rebec.core.advice import option
from rebec.core.errors import ConfigError
from rebec.weights import checkpoints

_PREFIX = ".trial-"
_APPEARS_WITHIN_S = 10  # On a network file system, one host's new file may take a moment to reach another.


def run(folder: Path) -> None:
    """Saves and restores a tiny checkpoint in `folder`, and raises an error if that fails in any process.

    `folder` is the run's `checkpoints`, and the caller must hold the run's lock (`RunDirectory.claimed`).
    """
    storage.for_orbax(folder)  # This refuses a path that Orbax would misread, before anything is written.
    trial = folder / processes.gather(f"{_PREFIX}{uuid.uuid4().hex[:8]}")[0]
    is_new = not storage.is_remote(folder) and not folder.exists()
    try:
        if not storage.is_remote(folder):
            _check_sharing(trial)
        _check_orbax(trial)
    finally:
        if processes.is_leader():
            _tidy(folder, is_new)


def not_shared(folder: Path, process: int) -> ConfigError:
    """Returns the error for a process that does not see the leader's files."""
    return ConfigError(
        f"Process {process} does not see the files that process 0 sees in {folder}. Put {option('--job_log_dir')} "
        "on a file system that all hosts share, or in gs://."
    )


def _check_sharing(trial: Path) -> None:
    """Checks that every process sees the leader's files. Orbax would wait for minutes for a folder it cannot see."""
    with _refusing(trial.parent, "cannot be written"):
        if processes.is_leader():
            (trial / "draft").mkdir(parents=True)
            (trial / "draft" / "mark").write_bytes(b"mark")
    with _refusing(trial.parent, "cannot rename a folder, as every save does"):
        if processes.is_leader():
            os.rename(trial / "draft", trial / "renamed")
    processes.wait_for_all()
    for process in processes.gather(None if _appears(trial / "renamed" / "mark") else True):
        raise not_shared(trial.parent, process)


def _appears(file: Path) -> bool:
    deadline = time.monotonic() + _APPEARS_WITHIN_S
    while not os.path.exists(file) and time.monotonic() < deadline:
        time.sleep(0.2)
        for folder in reversed(file.parents[:5]):
            with contextlib.suppress(OSError):
                os.listdir(folder)  # NFS remembers that a name was absent until its folder is opened again.
    return os.path.exists(file)


def _check_orbax(trial: Path) -> None:
    mesh = Mesh(jax.devices(), "all")
    numbers = np.arange(1, jax.device_count() + 1, dtype=np.int32)
    shards = jax.make_array_from_callback(numbers.shape, NamedSharding(mesh, PartitionSpec("all")), numbers.__getitem__)
    with _refusing(trial.parent, "cannot take a checkpoint"):
        saver = checkpoints.Saver(trial)
        saver.write("checkpoint", {"weights": {"numbers": shards}}, manifest={})
        saver.close()
    whole = jax.ShapeDtypeStruct(numbers.shape, numbers.dtype, sharding=NamedSharding(mesh, PartitionSpec()))
    with _refusing(trial.parent, "does not give back a checkpoint that was saved there"):
        restored = checkpoints.restore_arrays(trial / "checkpoint" / "weights", {"numbers": whole})
        if not np.array_equal(restored["numbers"].addressable_data(0), numbers):
            raise ValueError("Its numbers have changed")
    processes.wait_for_all()


@contextlib.contextmanager
def _refusing(folder: Path, finding: str) -> Iterator[None]:
    """Turns a storage error within the block into a `ConfigError` that says `finding` about the folder."""
    try:
        yield
    except (MemoryError, ImportError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax raises even bare Exceptions.
        cause = checkpoints.cause_of(error.__cause__ or error)
        if cause in (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)):
            raise checkpoints.failed_save(folder, cause) from error
        raise ConfigError(f"{folder} {finding}: {cause:.200}. Choose another {option('--job_log_dir')}.") from None


def _tidy(folder: Path, is_new: bool) -> None:
    """Removes this trial save, and any that a killed start has left."""
    with contextlib.suppress(OSError):
        for entry in storage.entries(folder):
            if entry.name.startswith(_PREFIX):
                storage.remove(entry)
        if is_new and jax.process_count() == 1:
            folder.rmdir()  # This fails harmlessly unless the folder is empty.
