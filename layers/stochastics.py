"""Layers that draw at random. Each row of the global batch has its own key, so no split of the batch changes a draw."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from rebec.core.errors import ConfigError
from rebec.core.hints import Fraction, Natural
from rebec.layers import context
from rebec.layers.base import BaseLayer


def draw_by_row(layer: BaseLayer, shape: Sequence[int], draw: Callable[..., Array]) -> Array:
    """An array of `shape` whose rows come from `draw(row_key, shape=shape[1:])`."""
    rows = context.current().rows
    is_batch = rows is not None and len(rows) == shape[0]  # Within an expert, the first dimension is something else.
    key, rows = layer.next_prng_key(by_row=is_batch), rows if is_batch else jnp.arange(shape[0])
    return jax.vmap(lambda row: draw(jax.random.fold_in(key, row), shape=tuple(shape[1:])))(rows)


class Dropout(BaseLayer):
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
        keep = draw_by_row(self, shape, jax.random.uniform) < self.keep_prob
        return jnp.where(keep, inputs / self.keep_prob, 0)


class MaskedLmDataAugmenter(BaseLayer):
    """Selects tokens for BERT to predict, and hides most of them."""

    vocab_size: Natural = 0
    mask_token_id: Natural = 0
    mask_prob: Fraction = 0.12
    random_prob: Fraction = 0.015
    same_prob: Fraction = 0.015

    def __call__(self, ids: Int[Array, "B T"], paddings: Shaped[Array, "B T"]) -> tuple[Array, Array]:
        """Returns the changed ids, and 1.0 at each selected position."""
        lot = jnp.where(paddings == 0, draw_by_row(self, ids.shape, jax.random.uniform), 1)
        random_ids = draw_by_row(self, ids.shape, lambda key, shape: jax.random.randint(key, shape, 0, self.vocab_size))
        changed_prob = self.mask_prob + self.random_prob
        changed = jnp.select([lot < self.mask_prob, lot < changed_prob], [self.mask_token_id, random_ids], ids)
        return changed, (lot < changed_prob + self.same_prob).astype(jnp.float32)
