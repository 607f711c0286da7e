"""What the processes of a job tell each other. It goes through JAX's coordinator, so it never waits for a device."""

import itertools
import pickle
from typing import Any, TypeVar

import jax
from jax._src import distributed

_A_MONTH_MS = 30 * 86_400_000  # Another process may be tokenising. A dead one is noticed by its heartbeat.

T = TypeVar("T")
_turns = itertools.count()


def coordinator() -> Any:
    return distributed.global_state.client


def number() -> int:
    """Unlike `jax.process_index`, this opens no device."""
    return distributed.global_state.process_id


def is_leader() -> bool:
    """Whether this is the process that writes and prints for all."""
    return number() == 0


def gather(value: T | None) -> dict[int, T]:
    """Waits for all processes, and returns each one's value, in their order. None is left out, and costs least."""
    if jax.process_count() == 1:
        return {} if value is None else {0: value}
    client, turn = coordinator(), next(_turns)
    if value is not None:
        client.key_value_set_bytes(f"rebec/{turn}/{number()}", pickle.dumps(value))
    client.wait_at_barrier("rebec", _A_MONTH_MS)
    values = {int(key.rpartition("/")[2]): data for key, data in client.key_value_dir_get_bytes(f"rebec/{turn}/")}
    if is_leader():
        client.key_value_delete(f"rebec/{turn - 1}/")
    return {index: pickle.loads(values[index]) for index in sorted(values)}


def wait_for_all() -> None:
    gather(None)
