"""Settings that differ from layer to layer, as a pattern that repeats over the depth of the model.

With the pattern `[4096, None]`, even layers take 4096 and odd layers None. A layer finds its entry by its depth in the
whole model, so one compiled layer serves a repeated or pipelined stack, whatever the pattern's length.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Int

from rebec.layers import context
from rebec.layers.weights import Path

Entry = TypeVar("Entry", bound=Hashable)


class Choice(NamedTuple, Generic[Entry]):
    """The entries of a pattern that the current layer may have, and which of them it has."""

    options: tuple[Entry, ...]
    chosen: Int[Array, ""] | None  # An index into the options, or None if there is only one option.


def as_pattern(setting: Any) -> tuple[Any, ...]:
    """Returns a setting as a pattern. A single value holds for all layers."""
    return tuple(setting) if isinstance(setting, list | tuple) else (setting,)


def by_layer(setting: Any, num_layers: int) -> list[Any]:
    """Returns the entry of each layer."""
    pattern = as_pattern(setting)
    return [pattern[depth % len(pattern)] for depth in range(num_layers)]


def shortest(entries: Sequence[Any]) -> Any:
    """Returns the shortest pattern that gives the layers these entries, or their value if all are the same."""
    entries = list(entries)
    period = next(size for size in range(1, len(entries) + 1) if entries[size:] == entries[:-size])
    return entries[0] if period == 1 else entries[:period]


def choice(pattern: Sequence[Entry]) -> Choice[Entry]:
    """Returns the current layer's entry. Within a compiled loop, which entry that is shows only as the loop runs."""
    depth = context.current().depth
    options = tuple(dict.fromkeys(pattern))
    if isinstance(depth, int):
        return Choice((pattern[depth % len(pattern)],), None)
    if len(options) == 1:
        return Choice(options, None)
    indices = jnp.array([options.index(entry) for entry in pattern])
    return Choice(options, indices[depth % len(pattern)])


def select(pattern: Sequence[Entry], compute: Callable[[Entry], Array]) -> Array:
    """Returns `compute` of the current layer's entry. A compiled loop computes every option, so each must be cheap."""
    options, index = choice(pattern)
    result = compute(options[0])
    for position, option in enumerate(options[1:], start=1):
        result = jnp.where(index == position, compute(option), result)
    return result


def of_copies(pattern: Sequence[Entry], path: Path) -> list[Entry]:
    """Returns the entry of each copy of the layer at `path`, while the model is traced for its shapes."""
    return [pattern[depth % len(pattern)] for depth in context.current().report.depths(path)]
