"""What layers remember of earlier tokens while a model writes. B: batch, T: new tokens, S: all positions."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from rebec.layers.masks import AttentionMask


@dataclasses.dataclass
class Cache:
    """One pass over new tokens. Layers ask for their arrays in the same order in every pass, so those need no names."""

    start: int | Int[Array, ""]  # The position of the first new token.
    length: int  # S
    before: Sequence[Array] = ()  # What the last pass left. Without it, every array starts as zeros.
    after: list[Array] = dataclasses.field(default_factory=list)

    def extend(self, new: Float[Array, "B T ..."]) -> Float[Array, "B S ..."]:
        """Writes keys or values in place, and gives those of all positions."""
        self.after.append(jax.lax.dynamic_update_slice_in_dim(self._next(new, self.length), new, self.start, axis=1))
        return self.after[-1]

    def widen(self, mask: AttentionMask) -> AttentionMask:
        """From the mask among the new tokens to one over all positions. Every earlier token in the window is seen."""
        (batch, queries), among_new, places = mask.segments.shape, mask.allowed(), jnp.arange(self.length)
        earlier = (places < self.start) & mask.reaches(self.start + jnp.arange(queries)[:, None] - places)
        earlier = jnp.broadcast_to(earlier, (*among_new.shape[:-1], self.length))
        allowed = jax.lax.dynamic_update_slice_in_dim(earlier, among_new, self.start, axis=3)
        return AttentionMask.of(None, batch, queries, self.length).restricted(allowed)

    def recent(self, new: Float[Array, "B T ..."], count: int) -> Float[Array, "B count ..."]:
        """The `count` entries that came before `new`."""
        stored = self._next(new, count)
        self.after.append(jnp.concatenate([stored, new], axis=1)[:, new.shape[1] :])
        return stored

    def _next(self, new: Array, length: int) -> Array:
        if self.before:
            return self.before[len(self.after)]
        return jnp.zeros((len(new), length, *new.shape[2:]), new.dtype)


def is_supported_by(layer: Callable[..., object]) -> bool:
    """Whether a layer says, by `supports_cache = True`, that it looks at other positions only through the cache.

    The statement is about that class's own code, so a subclass inherits it only if it adds no method.
    """
    if not inspect.isclass(layer) or "supports_cache" in vars(layer):
        return getattr(layer, "supports_cache", False)
    methods = [name for name, member in vars(layer).items() if inspect.isroutine(member)]
    if any(name == "__call__" or not name.startswith("__") for name in methods):  # Dataclasses generate the others.
        return False
    return bool(layer.__bases__) and all(map(is_supported_by, layer.__bases__))
