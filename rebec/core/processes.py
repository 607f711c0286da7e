"""What the processes of a job tell each other. It goes through JAX's coordinator, so it never waits for a device.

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

_A_MONTH_MS = 30 * 86_400_000  # Another process may be tokenising. A dead one is noticed by its heartbeat.
_MOST_NAMED = 8

T = TypeVar("T")
_turns = itertools.count()


class PeerError(RuntimeError):
    """Another process has failed, and will report why."""


def distributed_state() -> "State":
    """JAX's record of the job that this process has joined, or is joining."""
    from jax._src import distributed

    return distributed.global_state


def coordinator() -> Any:
    """The client of the job's key-value store and barriers."""
    if not jax.distributed.is_initialized():
        raise ConfigError(
            f"This process is one of {jax.process_count()}, and has not joined the others. "
            f"Use {option('--multiprocess_gpu')}, which serves TPU pods too."
        )
    return distributed_state().client


def number() -> int:
    """This process's `jax.process_index()`, by which devices, Orbax and users' inputs know it. It opens no device.

    Until the devices are open it is the number with which the process joined, which differs on a TPU pod.
    """
    if not jax.distributed.is_initialized():
        return 0
    from jax._src import xla_bridge

    backend = xla_bridge._default_backend
    return backend.process_index() if backend else distributed_state().process_id


def is_leader() -> bool:
    """Whether this is the process that writes and prints for all."""
    return number() == 0


def holds_coordinator() -> bool:
    """Whether the coordinator runs in this process. On a TPU pod, that need not be the leader."""
    return distributed_state().service is not None


def gather(value: T | None) -> dict[int, T]:
    """Waits for all processes, and returns each one's value, in their order. None is left out, and costs least."""
    if jax.process_count() == 1:
        return {} if value is None else {0: value}
    client, turn = coordinator(), next(_turns)
    if value is not None:
        client.key_value_set_bytes(f"rebec/{turn}/{number()}", pickle.dumps(value))
    with waits.announced(lambda: _absent(turn)):
        client.wait_at_barrier("rebec", _A_MONTH_MS)
    values = {int(key.rpartition("/")[2]): data for key, data in client.key_value_dir_get_bytes(f"rebec/{turn}/")}
    if is_leader():
        client.key_value_delete(f"rebec/{turn - 1}/")
    gathered = {index: pickle.loads(values[index]) for index in sorted(values)}
    if value is not PeerError and (failed := [index for index, x in gathered.items() if x is PeerError]):
        raise PeerError(f"Process {failed[0]} has failed.")
    return gathered


def tell_of_failure() -> None:
    """Takes this process's turn at the others' next `gather`, which raises `PeerError` for them."""
    gather(PeerError)


def wait_for_all() -> None:
    gather(None)


def _absent(turn: int) -> str | None:
    """Names the processes that are not waiting at this turn. Only the first of those that wait gets an answer."""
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
