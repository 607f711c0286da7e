"""An input's batches on the mesh. Each process reads only the rows that its own devices hold."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from rebec.core import processes
from rebec.core.errors import ConfigError
from rebec.data.base import BaseInput, as_arrays, num_rows
from rebec.layers.nested_map import NestedMap


class Reader:
    """Every process must ask for the same batches, and is told of the end at the same one."""

    def __init__(self, source: BaseInput, placement: Callable[[Sequence[int]], NamedSharding]) -> None:
        self.source, self._placement = source, placement
        self._global_rows = source.serve_own_rows(self._own_rows)

    def _own_rows(self, shape: tuple[int, ...]) -> list[int]:
        return _rows_by_process(self._placement(shape), shape)[processes.number()]

    def __iter__(self) -> "Reader":
        return self

    def __next__(self) -> NestedMap:
        batch = next(map(as_arrays, self.source), None)
        batch, rows = self._pooled(batch) if self._global_rows is None else (batch, self._global_rows)
        if batch is None:
            raise StopIteration
        own_rows = num_rows(batch)

        def place(entry: np.ndarray) -> jax.Array:
            shape = (len(entry) * rows // own_rows, *entry.shape[1:]) if entry.ndim else ()
            return jax.make_array_from_process_local_data(self._placement(shape), entry, shape)

        return jax.tree.map(place, batch)

    def one_pass(self) -> Iterator[NestedMap]:
        """The batches of one evaluation."""
        limit, served = self.source.eval_loop_num_batches, 0
        limit = None if limit is None or limit < 0 else limit
        for batch in itertools.islice(self, limit):
            served += 1
            yield batch
        if self.source.reset_for_eval or served != limit:
            self.source.reset()
        if not served:  # The last evaluation ended exactly with the input.
            for batch in itertools.islice(self, limit):
                served += 1
                yield batch
        if not served:
            raise ConfigError(
                f"The evaluation input {self.source.name} gave no batch. Does its reset() start it again?"
            )

    def skip_passes(self, count: int) -> None:
        """An input that is not reset serves other batches to each evaluation, so a resumed run must catch up."""
        moves_on = not self.source.reset_for_eval and (self.source.eval_loop_num_batches or -1) > 0
        for _ in range(count if moves_on else 0):
            collections.deque(self.one_pass(), maxlen=0)

    def _pooled(self, share: NestedMap | None) -> tuple[NestedMap | None, int]:
        """As in Pax, a user's input gives each process a share, and the batch is all shares in order."""
        sizes = processes.gather(None if share is None else num_rows(share))
        rows = sum(sizes.values())
        if not rows:
            return None, 0
        ends = itertools.accumulate(sizes.values())
        read = {index: list(range(end - size, end)) for (index, size), end in zip(sizes.items(), ends, strict=True)}
        if read == _rows_by_process(self._placement((rows, 1)), (rows, 1)):
            return share, rows
        shares = processes.gather(share).values()  # They are uneven, or the mesh wants them elsewhere.
        return jax.tree.map(lambda *parts: np.concatenate(parts) if parts[0].ndim else parts[0], *shares), rows


@functools.lru_cache(maxsize=16)
def _rows_by_process(placement: NamedSharding, shape: tuple[int, ...]) -> dict[int, list[int]]:
    rows = collections.defaultdict[int, set[int]](set)
    indices: Any = placement.devices_indices_map(shape)
    for device, index in indices.items():
        rows[device.process_index].update(range(shape[0])[index[0]])
    return {process: sorted(held) for process, held in rows.items()}
