"""Random layers. Each row of the global batch has its own random key, so sharding and microbatching change nothing."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from rebec.core.errors import ConfigError
from rebec.core.hints import Fraction, Natural
from rebec.layers import context
from rebec.layers.base import BaseLayer


def sample_by_row(layer: BaseLayer, shape: Sequence[int], sample: Callable[..., Array]) -> Array:
    """Returns a random array of `shape` whose rows come from `sample(row_key, shape=shape[1:])`."""
    rows = context.current().rows
    is_batch = rows is not None and len(rows) == shape[0]  # Within an expert, the first dimension is not the batch.
    key = layer.next_prng_key(by_row=is_batch)
    if not is_batch:
        rows = jnp.arange(shape[0])
    return jax.vmap(lambda row: sample(jax.random.fold_in(key, row), shape=tuple(shape[1:])))(rows)


class Dropout(BaseLayer):
    """Keeps each element with probability `keep_prob` and scales it by 1 / keep_prob. The rest become zero."""

    keep_prob: float = 1.0
    noise_shape: Sequence[int] | None = None
    noise_shape_broadcast_dims: Sequence[int] | None = None
    dropout_at_eval: bool = False

    supports_cache = True

    def __call__(self, inputs: Array) -> Array:
        if not 0 < self.keep_prob <= 1:
            raise ConfigError(f"{self.label}: keep_prob={self.keep_prob} must be above 0 and at most 1.")
        if self.keep_prob == 1 or (self.do_eval and not self.dropout_at_eval):
            return inputs
        shape = list(self.noise_shape or inputs.shape)
        for dim in self.noise_shape_broadcast_dims or ():
            shape[dim] = 1
        keep = sample_by_row(self, shape, jax.random.uniform) < self.keep_prob
        return jnp.where(keep, inputs / self.keep_prob, 0)


class MaskedLmDataAugmenter(BaseLayer):
    """Selects tokens for BERT to predict, and hides most of them."""

    vocab_size: Natural = 0
    mask_token_id: Natural = 0
    mask_prob: Fraction = 0.12  # The probability that a token is selected and replaced by the mask token.
    random_prob: Fraction = 0.015  # The probability that a token is selected and replaced by a random token.
    same_prob: Fraction = 0.015  # The probability that a token is selected and left unchanged.

    def __call__(
        self, ids: Int[Array, "B T"], paddings: Shaped[Array, "B T"]
    ) -> tuple[Int[Array, "B T"], Float[Array, "B T"]]:
        """Returns the changed ids, and an array with 1.0 at each selected position."""
        uniform = jnp.where(paddings == 0, sample_by_row(self, ids.shape, jax.random.uniform), 1)
        sample_ids = functools.partial(jax.random.randint, minval=0, maxval=self.vocab_size)
        random_ids = sample_by_row(self, ids.shape, sample_ids)
        changed_prob = self.mask_prob + self.random_prob
        changed = jnp.select([uniform < self.mask_prob, uniform < changed_prob], [self.mask_token_id, random_ids], ids)
        is_selected = uniform < changed_prob + self.same_prob
        return changed, is_selected.astype(jnp.float32)
