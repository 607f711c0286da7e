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


def initial_weights(model: BoundModel, seed: int, pretrained: Arrays | None = None) -> Arrays:
    """Returns all of the model's weights, sharded over its mesh. Those that are not `pretrained` are initialized.

    It empties `pretrained`, so that the caller holds on to no second copy.
    """
    pretrained = pretrained or {}
    weights = {
        path: jax.device_put(pretrained.pop(path), model.abstract_weights[path].sharding) for path in list(pretrained)
    }
    missing = [weight for path, weight in model.weights.items() if path not in weights]
    return weights | initialize(model, missing, seed)


def initialize(model: BoundModel, weights: Sequence[Weight], seed: int) -> Arrays:
    """Returns random values for these weights. A stacked layer gets the values that it would have if unrolled."""
    keys = _key_data(seed, [name for weight in weights for name in weight.unrolled_paths])
    values = {}
    linen_shardings = {}  # The weights of plain Linen modules, which use their own initializers.
    for weight in weights:
        hparams = weight.hparams
        sharding = NamedSharding(model.mesh, weight.spec)
        if hparams.init is None:
            linen_shardings[weight.path] = sharding
        else:
            stacked_keys = np.reshape([keys[name] for name in weight.unrolled_paths], (*weight.stack_shape, -1))
            values[weight.path] = _initializer(hparams.init, hparams.fans, hparams.dtype, sharding)(stacked_keys)

    def linen_init() -> Arrays:
        all_values = model.init(random_keys.key(seed, "init", 0))
        return {path: value for path, value in all_values.items() if path in linen_shardings}

    if linen_shardings:
        values |= jax.jit(linen_init, out_shardings=linen_shardings)()
    return values


def _key_data(seed: int, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Returns the data of each name's random key. All come from one call, since each call takes a while to compile."""
    key_of = jax.vmap(lambda name: jax.random.key_data(random_keys.key(seed, "init", name)))
    hashes = np.array([name_hash(name) for name in names], np.uint32)
    return dict(zip(names, np.asarray(jax.jit(key_of)(hashes)), strict=True))


@functools.cache
def _initializer(
    init: WeightInit, fans: Fans, dtype: DTypeLike, sharding: NamedSharding
) -> Callable[[np.ndarray], Array]:
    """Returns a jitted function that initializes a weight from key data, with one key for each stacked layer.

    It is cached, so that weights that are alike share one compilation.
    """

    def draw(key_data: Array) -> Array:
        if key_data.ndim > 1:
            return jax.vmap(draw)(key_data)
        return init.sample(jax.random.wrap_key_data(key_data, impl=random_keys.GENERATOR), fans, dtype)

    return jax.jit(draw, out_shardings=sharding)
