"""The key-value cache for decoding. B: batch, T: new tokens, S: all positions."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rebec.layers.masks import AttentionMask


@dataclasses.dataclass
class Cache:
    """The cache during one forward pass over new tokens.

    Layers ask for their arrays in the same order in every pass, so the arrays need no names.
    """

    start: int | Int[Array, ""]  # The position of the first new token.
    length: int  # The number of positions, S.
    before: Sequence[Array] = ()  # The arrays that the previous pass left. If empty, every array starts as zeros.
    after: list[Array] = dataclasses.field(default_factory=list)  # The arrays that this pass leaves for the next.
    # The length of the whole text, if this pass reads only a chunk of it. With None, the text ends with the new tokens.
    text_length: int | Int[Array, ""] | None = None
    # The lengths that layers have compared the text with. Once the text outgrows one, it must be read from its start.
    limits: set[int] = dataclasses.field(default_factory=set)

    def extend(self, new: Float[Array, "B T ..."]) -> Float[Array, "B S ..."]:
        """Writes new keys or values into the cache, and returns the keys or values of all positions."""
        stored = self._next(new, self.length)
        updated = jax.lax.dynamic_update_slice_in_dim(stored, new, self.start, axis=1)
        self.after.append(updated)
        return updated

    def widen(self, mask: AttentionMask) -> AttentionMask:
        """Extends a mask among the new tokens to all positions. Every earlier token within the window is visible."""
        batch, queries = mask.segments.shape
        among_new = mask.allowed()
        key_pos = jnp.arange(self.length)
        is_cached = key_pos < self.start
        query_pos = self.start + jnp.arange(queries)[:, None]
        earlier = is_cached & mask.reaches(query_pos - key_pos)
        earlier = jnp.broadcast_to(earlier, (*among_new.shape[:-1], self.length))
        allowed = jax.lax.dynamic_update_slice_in_dim(earlier, among_new, self.start, axis=3)
        return AttentionMask.of(None, batch, queries, self.length).restricted(allowed)

    def recent(self, new: Float[Array, "B T ..."], count: int) -> Float[Array, "B count ..."]:
        """Returns the `count` entries that came before `new`, and stores the latest `count` for the next pass."""
        stored = self._next(new, count)
        self.after.append(jnp.concatenate([stored, new], axis=1)[:, new.shape[1] :])
        return stored

    def is_text_longer_than(self, limit: int, new_tokens: int) -> Bool[Array, ""]:
        """Returns whether the whole text is longer than `limit`, for a layer that treats a long text differently."""
        self.limits.add(limit)
        return jnp.asarray(self.start + new_tokens if self.text_length is None else self.text_length) > limit

    def _next(self, new: Array, length: int) -> Array:
        if self.before:
            return self.before[len(self.after)]
        return jnp.zeros((len(new), length, *new.shape[2:]), new.dtype)


def is_supported_by(layer: Callable[..., object]) -> bool:
    """Returns whether a layer class declares `supports_cache = True`: it sees other positions only through the cache.

    The declaration covers only that class's own code, so a subclass inherits it only if the subclass adds no method.
    """
    if not inspect.isclass(layer) or "supports_cache" in vars(layer):
        return getattr(layer, "supports_cache", False)
    methods = [name for name, member in vars(layer).items() if inspect.isroutine(member)]
    # Dunder methods other than `__call__` do not count, because dataclasses generate them.
    if any(name == "__call__" or not name.startswith("__") for name in methods):
        return False
    return bool(layer.__bases__) and all(map(is_supported_by, layer.__bases__))
