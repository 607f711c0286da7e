"""The interface of inputs."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any

import jax

from rebec.core.config import Configurable
from rebec.core.hints import Batch, Count, Lacking, Natural, Seed
from rebec.core.tags import Layout
from rebec.layers.nested_map import NestedMap


class BaseInput(Configurable):
    """A source of batches. Subclasses add fields, and implement `get_next` and `reset`.

    A resumed run replays its training input to the step, unless the input has `get_state` and `set_state`. The state
    must be made of Python literals: bytes, numbers, strings, and lists, tuples and dicts of those.
    """

    batch_size: Count | None = None
    is_training: bool = False
    input_random_seed: Seed | None = None  # None: the trainer fills in SEED, alike in every process.
    takes_seed: bool = True  # False leaves that None.
    num_infeed_hosts: Annotated[Natural, Layout] = 0  # The trainer fills in these two.
    infeed_host_index: Annotated[Natural, Layout] = 0
    reset_for_eval: bool = False  # Starts again after each evaluation.
    eval_loop_num_batches: int | None = 1  # Batches in one evaluation; None or -1: all.
    batch_padding_size: Annotated[Any, Lacking("pad in get_next")] = 0

    def get_next(self) -> NestedMap:
        """The next batch of arrays. Raises StopIteration at the end."""
        raise NotImplementedError

    def reset(self) -> None:
        """Goes back to the first batch."""

    def skip(self, num_batches: int) -> None:
        for _ in itertools.islice(self, num_batches):
            pass

    def __iter__(self) -> Iterator[Any]:
        while True:
            try:
                yield self.get_next()
            except StopIteration:
                return


def num_rows(batch: Batch) -> int:
    return max((len(entry) for entry in jax.tree.leaves(batch) if entry.ndim), default=0)


def count_tokens(batch: Batch) -> Any:
    """Unpadded tokens; for a batch that is not of tokens, rows."""
    if "paddings" in batch:
        return (batch["paddings"] == 0).sum()
    return batch["ids"].size if "ids" in batch else num_rows(batch)
