"""A model that reads one text, and gives the logits of its tokens. T: tokens of a pass, V: the model's vocabulary."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax.typing import VariableDict
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from rebec.core.hints import Arrays
from rebec.layers import NestedMap, context
from rebec.layers.cache import Cache
from rebec.layers.models import BaseModel
from rebec.weights import random_keys
from rebec.weights.bound_model import BoundModel

MAX_POSITIONS = 2**17  # The longest text for a model that has no table of position embeddings.
_CHUNK = 32  # A prompt is read in chunks and then in single tokens, so two compiled programs serve every length.
_SHORTEST_ROW = 256
_MOST_ROOM = 1024  # How many positions a cache reserves ahead. Every token attends over all of them, written or not.

_log = logging.getLogger(__name__)


def position_limit(model: BaseModel, trained: int | None = None) -> int:
    """Returns the most tokens that the model can read: its position embeddings, or `trained` if fewer were trained."""
    size = model.position_limit
    return MAX_POSITIONS if size is None else min(size, trained or size)


class Decoder:
    """Runs a model on one text at a time, with or without a key/value cache.

    The weights keep the bound model's sharding. The compiler partitions the work, since the model's own sharding of
    activations is meant for batches.
    """

    def __init__(self, bound: BoundModel, weights: Arrays, seed: int = 0) -> None:
        """Takes over and empties `weights`, so that none is held twice. `seed` is for layers that use a random key."""
        self.model = bound.model
        self._key = random_keys.key(seed, "decode", 0)
        unstacked = {path: _unstack(weights.pop(path), len(weight.stack)) for path, weight in bound.weights.items()}
        self._variables = bound.variables(unstacked)
        self._cache_limits: set[int] = set()  # Tracing the cached pass adds its `Cache.limits`.
        self._replicated = NamedSharding(bound.mesh, PartitionSpec())
        self.whole_pass = jax.jit(self._whole_pass, out_shardings=self._replicated)
        self.cached_pass = jax.jit(
            self._cached_pass, static_argnums=0, donate_argnums=2, out_shardings=self._replicated
        )

    def logits(self, ids: Sequence[int], at: Sequence[int], prefix: int = 0) -> Float[np.ndarray, "at V"]:
        """Returns the logits of `ids` at the positions `at`, with no cache.

        A prefix language model attends in both directions within the first `prefix` ids.
        """
        row = np.pad(np.array(ids, np.int32), (0, self._row_length(len(ids)) - len(ids)))
        return np.asarray(self.whole_pass(self._variables, row, len(ids), np.array(at, np.int32), prefix))

    def reader(self, prompt_length: int, positions: int) -> Callable[[Sequence[int]], Float[np.ndarray, " V"]]:
        """Returns a function from a growing text, of up to `positions` ids, to the logits of its next token.

        The text starts as a prompt of `prompt_length` ids. The function keeps a key/value cache if the model allows
        one.
        """
        if obstacle := self.model.cache_obstacle:
            _log.warning("Decoding reads the whole text again for each token, because %s", obstacle)
            return lambda ids: self.logits(ids, [len(ids) - 1], prompt_length)[0]
        length = 0  # How many positions the cache has.
        done = 0  # How many of them are written.
        stored: list[Array] = []

        def read(ids: Sequence[int]) -> np.ndarray:
            nonlocal length, stored, done
            if len(ids) > length:
                length = self._row_length(min(positions, len(ids) + _MOST_ROOM))
                stored = self._grown(stored, length)
            if any(done <= limit < len(ids) for limit in self._cache_limits):
                done, stored = 0, self._grown([], length)
            while done < len(ids):
                count = _CHUNK if len(ids) - done >= _CHUNK else 1
                new = np.array(ids[done : done + count], np.int32)
                logits, stored = self.cached_pass(length, self._variables, stored, new, done, len(ids))
                done += len(new)
            return np.asarray(logits)

        return read

    def _grown(self, stored: list[Array], length: int) -> list[Array]:
        """Returns the arrays of a cache of `length` positions, with the shorter `stored` arrays copied in."""
        _, shapes = self.cached_pass.eval_shape(length, self._variables, [], np.zeros(1, np.int32), 0, 1)
        arrays = [jnp.zeros(x.shape, x.dtype, device=self._replicated) for x in shapes]
        if not stored:
            return arrays
        return [new.at[:, : old.shape[1]].set(old) for new, old in zip(arrays, stored, strict=False)]

    def _row_length(self, positions: int) -> int:
        """Rounds a number of positions up to one of a few lengths, since each length is compiled."""
        power_of_two = 1 << (positions - 1).bit_length()
        return min(max(_SHORTEST_ROW, power_of_two), position_limit(self.model))

    def _whole_pass(self, variables: VariableDict, row: Int[Array, " T"], count: int, at: Array, prefix: int) -> Array:
        return self._forward(variables, row, count, prefix)[at]

    def _cached_pass(
        self, length: int, variables: VariableDict, stored: list[Array], new: Int[Array, " T"], start: int, total: int
    ) -> tuple[Float[Array, " V"], list[Array]]:
        cache = Cache(start, length, stored, text_length=total, limits=self._cache_limits)
        return self._forward(variables, new, start + len(new), cache=cache)[-1], cache.after

    def _forward(
        self, variables: VariableDict, ids: Int[Array, " T"], count: int, prefix: int = 0, cache: Cache | None = None
    ) -> Float[Array, "T V"]:
        """Returns the model's logits for a row that is padding from position `count` on."""
        with context.enter(do_eval=True, is_decoding=True, cache=cache, key=self._key):
            row = ids[None]
            positions = context.indices(len(ids))[None]
            is_text = jnp.float32(positions < count)
            batch = NestedMap(ids=row, labels=row, weights=is_text, paddings=1 - is_text)
            batch.update(segment_ids=jnp.int32(is_text), segment_pos=positions, masked_ids=row, masked_pos=is_text)
            batch.update(inputs_indicator=jnp.int32(positions < prefix), eval_sample_weights=jnp.ones(1))
            predictions = cast(NestedMap, self.model.apply(variables, batch, method="compute_predictions"))
            return jnp.float32(predictions.logits[0])


def _unstack(array: Array, rank: int) -> Any:
    """Returns each layer's slice of a stacked weight, in nested lists, so that no pass has to cut it out."""
    return [_unstack(part, rank - 1) for part in jnp.unstack(array)] if rank else array
