"""Random keys. They depend on the seed, and not on the mesh or on where a run was stopped."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from rebec.core.hints import Batch
from rebec.data.base import num_rows
from rebec.layers.weights import fold_in, name_hash

GENERATOR = "threefry2x32"  # Its random numbers do not depend on how their array is sharded.


def key(seed: int, purpose: str, index: int | np.integer | Array) -> PRNGKeyArray:
    """Returns the random key for a purpose, such as "init" or "train", and an index, such as the step."""
    return fold_in(jax.random.key(np.uint32(seed), impl=GENERATOR), name_hash(purpose), index)


def row_checksums(batch: Batch) -> Array | None:
    """Returns a checksum of each row's integer entries, or of its other entries if the batch has no integers.

    Returns None if no entry of the batch has rows.
    """
    rows = num_rows(batch)
    entries = [entry.reshape(rows, -1) for entry in jax.tree.leaves(batch) if entry.shape[:1] == (rows,)]
    integers = [entry.astype(jnp.uint32) for entry in entries if jnp.issubdtype(entry.dtype, jnp.integer)]
    words = integers or [entry.astype(jnp.float32).view(jnp.uint32) for entry in entries]
    if not words:
        return None
    factors = [np.random.RandomState(0).randint(2**32, size=entry.shape[1], dtype=np.uint32) | 1 for entry in words]
    sums = [jnp.sum(entry * factor, axis=1) for entry, factor in zip(words, factors, strict=True)]
    return functools.reduce(jnp.add, sums).astype(jnp.int32)
