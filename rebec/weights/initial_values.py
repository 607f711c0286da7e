"""The initial values of weights. They depend on the seed and on each weight's path, and not on the mesh."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array

from rebec.core.hints import Arrays
from rebec.layers.initializers import Fans, WeightInit
from rebec.layers.weights import Weight, name_hash
from rebec.weights import random_keys
from rebec.weights.bound_model import BoundModel


def initial_weights(model: BoundModel, seed: int, given: Arrays | None = None) -> Arrays:
    """Returns all of the model's weights, sharded over its mesh. Those that are not `given` are drawn at random.

    It empties `given`, so that the caller holds on to no second copy.
    """
    given = given or {}
    weights = {path: jax.device_put(given.pop(path), model.abstract_weights[path].sharding) for path in list(given)}
    missing = [weight for path, weight in model.weights.items() if path not in weights]
    return weights | _draw(model, missing, seed)


def _draw(model: BoundModel, weights: Sequence[Weight], seed: int) -> Arrays:
    """Each layer of a stacked weight gets the values that it would have in an unrolled model."""
    # The keys of all slices come from one call, because each use of the generator takes a while to compile.
    names = [name for weight in weights for name in weight.unrolled_paths]
    key_of = jax.vmap(lambda name: jax.random.key_data(random_keys.key(seed, "init", name)))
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
        return {path: x for path, x in model.init(random_keys.key(seed, "init", 0)).items() if path in of_plain_linen}

    return drawn | (jax.jit(linen_init, out_shardings=of_plain_linen)() if of_plain_linen else {})


@functools.cache
def _drawer(init: WeightInit, fans: Fans, dtype: DTypeLike, placement: NamedSharding) -> Callable[[np.ndarray], Array]:
    """Draws one slice for each key. Weights that are alike share one small compilation."""

    def draw(key_data: Array) -> Array:
        if key_data.ndim > 1:
            return jax.vmap(draw)(key_data)
        return init.draw(jax.random.wrap_key_data(key_data, impl=random_keys.GENERATOR), fans, dtype)

    return jax.jit(draw, out_shardings=placement)
