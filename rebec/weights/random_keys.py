"""Random keys and initial weights. They depend on the seed, and not on the mesh or on where a run was stopped."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, PRNGKeyArray

from rebec.core.hints import Arrays
from rebec.data.base import num_rows
from rebec.layers.weights import Weight, fold_in, name_hash
from rebec.weights.bound_model import FlatModel

_GENERATOR = "threefry2x32"  # Its draws do not depend on how their array is split.


def key(seed: int, purpose: str, index: int | np.integer | Array) -> PRNGKeyArray:
    """Every draw starts here."""
    return fold_in(jax.random.key(np.uint32(seed), impl=_GENERATOR), name_hash(purpose), index)


def row_checksums(batch: Any) -> Array | None:
    """A number for each row that follows from its ids alone, or from its other entries if it has no integers."""
    rows = num_rows(batch)
    entries = [entry.reshape(rows, -1) for entry in jax.tree.leaves(batch) if entry.shape[:1] == (rows,)]
    integers = [entry.astype(jnp.uint32) for entry in entries if jnp.issubdtype(entry.dtype, jnp.integer)]
    words = integers or [entry.astype(jnp.float32).view(jnp.uint32) for entry in entries]
    if not words:
        return None
    factors = [np.random.RandomState(0).randint(2**32, size=entry.shape[1], dtype=np.uint32) | 1 for entry in words]
    sums = [jnp.sum(entry * factor, axis=1) for entry, factor in zip(words, factors, strict=True)]
    return functools.reduce(jnp.add, sums).astype(jnp.int32)


def initial_weights(model: FlatModel, weights: Sequence[Weight], seed: int) -> Arrays:
    """Already split. Each layer of a stacked weight gets the values that it would have in an unrolled model."""
    # The keys of all slices come from one call, because each use of the generator takes a while to compile.
    names = [name for weight in weights for name in weight.unrolled_paths]
    key_of = jax.vmap(lambda name: jax.random.key_data(key(seed, "init", name)))
    keys = dict(zip(names, np.asarray(jax.jit(key_of)(np.array([*map(name_hash, names)], np.uint32))), strict=True))
    drawn, of_plain_linen = {}, {}
    for weight in weights:
        hparams, placement = weight.hparams, NamedSharding(model.mesh, weight.spec)
        if hparams.init is None:
            of_plain_linen[weight.path] = placement
        else:
            own_keys = np.reshape([keys[name] for name in weight.unrolled_paths], (*weight.stack_shape, -1))
            drawn[weight.path] = _drawer(hparams.init, hparams.fans, hparams.dtype, placement)(own_keys)

    def linen_init() -> Arrays:
        return {path: x for path, x in model.init(key(seed, "init", 0)).items() if path in of_plain_linen}

    return drawn | (jax.jit(linen_init, out_shardings=of_plain_linen)() if of_plain_linen else {})


@functools.cache
def _drawer(init: Any, fans: Any, dtype: Any, placement: NamedSharding) -> Any:
    """Draws one slice for each key. Weights that are alike share one small compilation."""

    def draw(key_data: Array) -> Array:
        if key_data.ndim > 1:
            return jax.vmap(draw)(key_data)
        return init.draw(jax.random.wrap_key_data(key_data, impl=_GENERATOR), fans, dtype)

    return jax.jit(draw, out_shardings=placement)
