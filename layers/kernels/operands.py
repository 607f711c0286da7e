"""The arguments of every attention kernel: its arrays, and the static options of its layer.

B: batch, T: queries, S: keys, N: query heads, K: key and value heads, H: head width.
"""

from typing import NamedTuple

from jaxtyping import Array, Float

from rebec.layers.masks import AttentionMask


class Operands(NamedTuple):
    """The arrays of one call to attention."""

    query: Float[Array, "B T N H"]  # Already scaled.
    key: Float[Array, "B S K H"]  # Each run of N / K query heads shares one key and value head.
    value: Float[Array, "B S K H"]
    mask: AttentionMask
    bias: Float[Array, "#B #N T S"] | None = None  # Added before the cap.
    dropout: Float[Array, "B N T S"] | None = None  # Multiplies the probabilities.


class Case(NamedTuple):
    """The options of an attention layer. They decide which kernels can serve it, and the mesh changes none of them."""

    dtype: str
    length: int  # The number of keys in a row.
    heads: int
    kv_heads: int
    head_dims: int
    causal: bool
    window: int | None = None
    cap: float | None = None
    extra_logit: float | None = None
    extras: tuple[str, ...] = ()  # The layer's other features, in words. No fused kernel supports any of them.

    @classmethod
    def of(cls, operands: Operands, cap: float | None, extra_logit: float | None) -> "Case":
        query, key, _, mask, bias, dropout = operands
        extras = {
            "a bias": bias,
            "attention dropout": dropout,
            "an extra logit": extra_logit,
            "a mask beyond segments, causality and a window": mask.extra,
            "cross attention": mask.key_segments,
        }
        _, length, kv_heads, head_dims = key.shape
        return cls(
            dtype=query.dtype.name,
            length=length,
            heads=query.shape[2],
            kv_heads=kv_heads,
            head_dims=head_dims,
            causal=bool(mask.causal),
            window=mask.window,
            cap=float(cap) if cap and cap > 0 else None,
            extra_logit=extra_logit,
            extras=tuple(words for words, value in extras.items() if value is not None),
        )

    def __str__(self) -> str:
        """Describes the case for messages. The text is also the key under which a run records the case's kernel."""
        parts = [self.dtype, f"length {self.length}", f"{self.heads} heads of {self.head_dims}"]
        if self.kv_heads != self.heads:
            parts.append(f"{self.kv_heads} key and value heads")
        parts.append("causal" if self.causal else "bidirectional")
        if self.window:
            parts.append(f"window {self.window}")
        if self.cap:
            parts.append(f"cap {self.cap:g}")
        return ", ".join([*parts, *self.extras])
