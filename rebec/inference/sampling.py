"""Choosing the next token, on the device. B: rows, V: the model's vocabulary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from rebec.layers.kernels.cross_entropy import argmax
from rebec.layers.weights import fold_in
from rebec.weights.random_keys import GENERATOR

_BITS_BELOW_ONE = 30  # The bits of any float32 from 0 to 1 fit in an integer of this width.


class Sampler(NamedTuple):
    """How to choose tokens. Its fields are traced, so that one compiled program serves all settings."""

    allowed: ArrayLike  # [V]: which ids may be chosen.
    temperature: ArrayLike = 0.0  # With 0, the likeliest id is always chosen.
    top_k: ArrayLike = 0  # 0 keeps all ids.
    top_p: ArrayLike = 1.0
    seed: ArrayLike = 0

    def draw(
        self, logits: Float[Array, "B V"], identity: Int[Array, "B 2"], position: Int[Array, " B"]
    ) -> tuple[Int[Array, " B"], Float[Array, " B"]]:
        """Returns each row's token, and its log-probability under the model, before any of these settings.

        The temperature applies first, then top-k, then top-p. The random numbers depend only on the seed, the position,
        and the row's `identity`, which is the index of its prompt and of its sample.
        """
        scores = jnp.where(self.allowed, logits, -jnp.inf)
        is_random = jnp.greater(self.temperature, 0)
        scores = jax.lax.cond(is_random, self._perturbed, lambda x, *_: x, scores, identity, position)
        token = argmax(scores)
        chosen = jnp.take_along_axis(logits, token[:, None], axis=-1)[:, 0]
        return token, chosen - jax.nn.logsumexp(logits, axis=-1)

    def _perturbed(self, scores: Array, identity: Array, position: Array) -> Array:
        """Returns scores whose largest is a sample, by adding Gumbel noise."""
        scores -= scores.max(axis=-1, keepdims=True)
        scores = jax.lax.cond(jnp.greater(self.top_k, 0), self._top_k, lambda x: x, scores) / self.temperature
        scores = jax.lax.cond(jnp.less(self.top_p, 1), self._top_p, lambda x: x, scores)
        key = jax.random.key(jnp.uint32(self.seed), impl=GENERATOR)
        keys = jax.vmap(lambda row, place: fold_in(key, row[0], row[1], place))(identity, position)
        return scores + jax.vmap(lambda key: jax.random.gumbel(key, scores.shape[1:]))(keys)

    def _top_k(self, scores: Array) -> Array:
        return _likeliest(scores, jnp.ones_like(scores), self.top_k)

    def _top_p(self, scores: Array) -> Array:
        odds = jnp.exp(scores)
        return _likeliest(scores, odds, self.top_p * odds.sum(axis=-1, keepdims=True))


def _likeliest(scores: Float[Array, "B V"], weights: Float[Array, "B V"], goal: ArrayLike) -> Float[Array, "B V"]:
    """Keeps the fewest of the highest scores whose weights add up to `goal`, and any that tie with the last.

    The highest score must be 0. Sorting a vocabulary is slow, so the threshold is found one bit at a time.
    """
    # Positive floats have the same order as their bits. Unlike exp(scores), this never underflows.
    closeness = (1 / (1 - scores)).view(jnp.int32)

    def refine(index: Array, threshold: Array) -> Array:
        higher = threshold | (1 << (_BITS_BELOW_ONE - 1 - index))
        total = jnp.sum(weights, axis=-1, where=closeness >= higher, keepdims=True)
        return jnp.where((total >= goal) & (total > 0), higher, threshold)

    threshold = jax.lax.fori_loop(0, _BITS_BELOW_ONE, refine, jnp.zeros((len(scores), 1), jnp.int32))
    return jnp.where(closeness >= threshold, scores, -jnp.inf)
