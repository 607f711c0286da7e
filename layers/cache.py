"""The key-value cache for decoding. B: rows of a pass, T: new tokens, C: cached positions, K: heads, H: head width.

The cache has a slot for each text. Each array is a ring: position p lies at index p % C. A layer without a window has
room for the whole text, so its ring never wraps around.
"""

import collections
import dataclasses
import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from rebec.core.hints import SplitDims
from rebec.layers.masks import AttentionMask

MAX_POSITIONS = 2**17  # The longest text for a model that has no table of position embeddings.


class Pieces(NamedTuple):
    """The piece of a text that each row of a pass holds. Every field has the shape [B].

    Several rows may hold consecutive pieces of one text, since a layer writes all rows before it reads any.
    """

    start: ArrayLike  # The position of the row's first token.
    size: ArrayLike  # The number of its tokens. The rest of the row is padding.
    text_length: ArrayLike  # The length of the whole text.
    slot: ArrayLike | None = None  # The text's slot. With None, row i has slot i.
    # A text may branch off another. It then reads its first `shared` positions from the slot `parent`.
    parent: ArrayLike | None = None
    shared: ArrayLike | None = None


class Entry(NamedTuple):
    """The description of one of the cache's arrays, which has the shape [slots, K, C, H]."""

    heads: int
    width: int
    dtype: DTypeLike
    window: int | None  # How many positions a token looks at, itself included. None means all.
    mapping: SplitDims  # How the layer shards its [B, T, K, H].

    def shape(self, slots: int, length: int, tokens_per_pass: int) -> tuple[int, ...]:
        """Returns the array's shape. A ring holds the window of a pass's first token while its last is written."""
        positions = min(length, self.window + tokens_per_pass - 1) if self.window else length
        return slots, self.heads, positions, self.width


@dataclasses.dataclass
class Cache:
    """The cache during one forward pass. With no `arrays`, the pass only finds out the `entries` and the `limits`."""

    pieces: Pieces
    length: int  # The most positions that a text may have.
    arrays: dict[str, Array] = dataclasses.field(default_factory=dict)  # The pass replaces each as it writes to it.
    entries: dict[str, Entry] = dataclasses.field(default_factory=dict)
    # The lengths that layers have compared the text with. Once the text outgrows one, it must be read from its start.
    limits: set[int] = dataclasses.field(default_factory=set)
    _calls: collections.Counter[tuple[str, ...]] = dataclasses.field(default_factory=collections.Counter)

    def positions(self, tokens: int) -> Int[Array, "B T"]:
        """Returns the positions of the new tokens."""
        return _column(self.pieces.start) + jnp.arange(tokens)

    def held_positions(self, capacity: int) -> Int[Array, "B C"]:
        """Returns the position at each index of a ring, once the row is written. An empty place has a negative one."""
        last = _column(self.pieces.start) + _column(self.pieces.size) - 1
        return last - (last - jnp.arange(capacity)) % capacity

    def extend(
        self, path: tuple[str, ...], new: Float[Array, "B T K H"], window: int | None, mapping: SplitDims = None
    ) -> Float[Array, "B C K H"]:
        """Writes new keys or values into the array for `path`, and returns each row's ring."""
        name = "/".join([*path, str(self._calls[path])])  # Repeated layers share a path.
        self._calls[path] += 1
        rows, tokens, heads, width = new.shape
        self.entries[name] = Entry(heads, width, new.dtype, window, mapping)
        if name not in self.arrays:
            return jnp.zeros((rows, self.length, heads, width), new.dtype)

        capacity = self.arrays[name].shape[2]
        slot_B1 = _column(jnp.arange(rows) if self.pieces.slot is None else self.pieces.slot)
        is_text_BT = jnp.arange(tokens) < _column(self.pieces.size)
        index_BT = jnp.where(is_text_BT, self.positions(tokens) % capacity, capacity)  # Padding is dropped.
        # With the heads indexed too, XLA updates the array in place instead of transposing it.
        places = slot_B1[..., None], jnp.arange(heads), index_BT[..., None]
        stored = self.arrays[name] = self.arrays[name].at[places].set(new, mode="drop")

        rings_BKCH = stored if self.pieces.slot is None else stored[slot_B1[:, 0]]
        if self.pieces.parent is not None and self.pieces.shared is not None:
            is_shared_BC = self.held_positions(capacity) < _column(self.pieces.shared)
            rings_BKCH = jnp.where(is_shared_BC[:, None, :, None], stored[self.pieces.parent], rings_BKCH)
        return rings_BKCH.swapaxes(1, 2)

    def recent(self, path: tuple[str, ...], new: Float[Array, "B T K H"], count: int) -> Float[Array, "B count K H"]:
        """Writes `new`, and returns the `count` entries before it. Those before the text's start are arbitrary."""
        rings = self.extend(path, new, window=count + 1)
        indices = (self.positions(count) - count) % rings.shape[1]
        return jnp.take_along_axis(rings, indices[:, :, None, None], axis=1)

    def mask(self, tokens: int, capacity: int, window: int | None) -> AttentionMask:
        """Returns the mask from the new tokens to a ring: a token sees its text up to itself, within the window."""
        key_pos_B1C = self.held_positions(capacity)[:, None, :]
        distance_BTC = self.positions(tokens)[:, :, None] - key_pos_B1C
        allowed_BTC = (key_pos_B1C >= 0) & (distance_BTC >= 0) & (distance_BTC < (window or self.length))
        return AttentionMask.of(None, len(allowed_BTC), tokens, capacity).restricted(allowed_BTC[:, None])

    def is_text_longer_than(self, limit: int) -> Bool[Array, "B 1"]:
        """Returns whether each whole text is longer than `limit`, for a layer that treats a long text differently."""
        self.limits.add(limit)
        return _column(self.pieces.text_length) > limit


def _column(values: ArrayLike) -> Int[Array, "B 1"]:
    return jnp.asarray(values)[:, None]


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
