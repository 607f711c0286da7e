"""Which keys each query may see. B: batch, T: queries, S: keys."""

from typing import Any

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

MASKED = -0.7 * float(jnp.finfo(jnp.float32).max)  # What Pax's additive masks hold where attention is barred.


class AttentionMask(struct.PyTreeNode):
    """A mask by its structure, which lets a kernel skip what it hides.

    A layer written for Pax can use it as the additive array [B, 1, T, S] that it stands for.
    """

    segments: Int[Array, "B T"]  # A query sees the keys of its own segment.
    key_segments: Int[Array, "B S"] | None = None  # None: as the queries'.
    extra: Bool[Array, "#B #N #T S"] | None = None  # Any further restriction.
    causal: bool = struct.field(pytree_node=False, default=False)

    @classmethod
    def of(cls, mask: "AttentionMask | Array | None", batch: int, queries: int, keys: int) -> "AttentionMask":
        """From an additive array, or from None for a mask that hides nothing."""
        if isinstance(mask, AttentionMask):
            return mask
        key_segments = None if keys == queries else jnp.zeros((batch, keys), jnp.int32)
        whole = cls(jnp.zeros((batch, queries), jnp.int32), key_segments)
        return whole if mask is None else whole.restricted(jnp.asarray(mask) > MASKED / 2)

    def restricted(self, allowed: Bool[Array, "#B #N #T S"]) -> "AttentionMask":
        return self.replace(extra=allowed if self.extra is None else self.extra & allowed)

    def without_keys(self, paddings: Float[Array, "B S"]) -> "AttentionMask":
        return self.restricted(paddings[:, None, None, :] == 0)

    def allowed(self) -> Bool[Array, "B #N T S"]:
        key_segments = self.segments if self.key_segments is None else self.key_segments
        allowed = self.segments[:, None, :, None] == key_segments[:, None, None, :]
        if self.causal:  # The last query lines up with the last key.
            queries, keys = allowed.shape[-2:]
            allowed &= jnp.tri(queries, keys, keys - queries, dtype=bool)
        return allowed if self.extra is None else allowed & self.extra

    def __jax_array__(self) -> Float[Array, "B #N T S"]:
        return jnp.where(self.allowed(), 0.0, jnp.float32(MASKED))

    def __getattr__(self, name: str) -> Any:
        if name not in ("shape", "ndim", "dtype", "size", "astype", "reshape", "transpose", "squeeze", "max", "at"):
            raise AttributeError(name)
        return getattr(self.__jax_array__(), name)


def _as_array(operator: str) -> Any:
    return lambda mask, other: getattr(mask.__jax_array__(), operator)(other)


for _operator in "getitem add radd sub rsub mul rmul truediv lt le gt ge eq ne".split():  # noqa: SIM905
    setattr(AttentionMask, f"__{_operator}__", _as_array(f"__{_operator}__"))
