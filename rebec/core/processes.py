"""Communication between the processes of a job. It goes through JAX's coordinator, so it never waits for a device.

JAX has no public interface to its coordinator. This file imports the private one, and only for a job of many processes.
"""

import itertools
import pickle
from typing import TYPE_CHECKING, Any, TypeVar

import jax

from rebec.core import waits
from rebec.core.advice import option
from rebec.core.errors import ConfigError

if TYPE_CHECKING:
    from jax._src.distributed import State

# Barriers wait this long because another process may be tokenising. The heartbeat detects a process that has died.
_A_MONTH_MS = 30 * 86_400_000
_MOST_NAMED = 8

T = TypeVar("T")
_turns = itertools.count()  # This numbers the calls of `gather`, which every process makes in the same order.


class PeerError(RuntimeError):
    """Another process has failed, and will report why."""


def distributed_state() -> "State":
    """Returns JAX's record of the job that this process has joined, or is joining."""
    from jax._src import distributed

    return distributed.global_state


def coordinator() -> Any:
    """Returns the client for the job's key-value store and barriers."""
    if not jax.distributed.is_initialized():
        raise ConfigError(
            f"This process is one of {jax.process_count()}, and has not joined the others. "
            f"Use {option('--multiprocess_gpu')}, which serves TPU pods too."
        )
    return distributed_state().client


def number() -> int:
    """Returns this process's `jax.process_index()`, which Orbax and users' inputs go by, without opening a device.

    Until the devices are open, it returns the number with which the process joined, which differs on a TPU pod.
    """
    if not jax.distributed.is_initialized():
        return 0
    from jax._src import xla_bridge

    backend = xla_bridge._default_backend
    return backend.process_index() if backend else distributed_state().process_id


def is_leader() -> bool:
    """Whether this is process 0, which writes files and prints for the whole job."""
    return number() == 0


def holds_coordinator() -> bool:
    """Whether JAX's coordinator service runs in this process. On a TPU pod, that need not be process 0."""
    return distributed_state().service is not None


def gather(value: T | None) -> dict[int, T]:
    """Waits for all processes, and returns their values by process index, in order. Every process must call this.

    A value of None is left out of the result, and is the cheapest to send.
    """
    if jax.process_count() == 1:
        return {} if value is None else {0: value}
    client = coordinator()
    turn = next(_turns)
    if value is not None:
        client.key_value_set_bytes(f"rebec/{turn}/{number()}", pickle.dumps(value))
    with waits.announced(lambda: _absent(turn)):
        client.wait_at_barrier("rebec", _A_MONTH_MS)
    values = {int(key.rpartition("/")[2]): data for key, data in client.key_value_dir_get_bytes(f"rebec/{turn}/")}
    if is_leader():
        client.key_value_delete(f"rebec/{turn - 1}/")
    gathered = {index: pickle.loads(values[index]) for index in sorted(values)}
    failed = [index for index, sent in gathered.items() if sent is PeerError]
    if failed and value is not PeerError:
        raise PeerError(f"Process {failed[0]} has failed.")
    return gathered


def tell_of_failure() -> None:
    """Joins the other processes' next `gather`, and makes it raise `PeerError` in each of them."""
    gather(PeerError)


def wait_for_all() -> None:
    gather(None)


def _absent(turn: int) -> str | None:
    """Names the processes that have not reached `gather` call number `turn`, for a "Waiting for ..." message.

    Returns None if none is missing, and in all but the lowest waiting process, so that the message is logged once.
    """
    try:
        coordinator().key_value_set(f"rebec/waiting/{number()}", str(turn), allow_overwrite=True)
        turns = coordinator().key_value_dir_get("rebec/waiting/")
    except (jax.errors.JaxRuntimeError, ConfigError):  # The job is ending.
        return None
    waiting = {int(key.rpartition("/")[2]) for key, text in turns if int(text) == turn}
    absent = [str(index) for index in range(jax.process_count()) if index not in waiting]
    if not absent or number() != min(waiting):
        return None
    if len(absent) > _MOST_NAMED:
        return f"processes {', '.join(absent[:_MOST_NAMED])} and {len(absent) - _MOST_NAMED} more to catch up"
    return f"{'process' if len(absent) == 1 else 'processes'} {', '.join(absent)} to catch up"
