"""Arranges a language model's weights for passes over few tokens, which spend most of their time reading weights."""

import re
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from flax.typing import VariableDict
from jaxtyping import Array

from rebec.core import hardware
from rebec.core.hints import Arrays
from rebec.weights.bound_model import BoundModel

_PROJECTION = re.compile(r"/(linear|query|key|value)/w$")  # These multiply their input by their first dimension.


class Transposed(struct.PyTreeNode):
    """A weight of `shape` that is stored as a matrix with one row for each output."""

    rows: Array
    shape: tuple[int, ...] = struct.field(pytree_node=False)


def unstack(bound: BoundModel, arrays: Arrays) -> None:
    """Replaces each stacked weight in turn by nested lists of its slices, so that no pass has to cut them out."""
    for path, weight in bound.weights.items():
        arrays[path] = _unstacked(arrays.pop(path), len(weight.stack))


def transpose(bound: BoundModel, arrays: Arrays) -> None:
    """Transposes each unstacked projection in turn, for `matmul.few_rows`, if the model is on one CPU.

    Batches then take about a quarter less time, and a single text a fifth more.
    """
    if hardware.current().platform == "cpu" and bound.mesh.size == 1:
        for path in filter(_PROJECTION.search, bound.weights):
            arrays[path] = jax.tree.map(_transposed, arrays[path], is_leaf=lambda x: isinstance(x, Transposed))


def for_layers(variables: VariableDict) -> tuple[VariableDict, set[tuple[str, ...]]]:
    """Returns the variables in the shapes that layers expect, and the paths of the layers whose weight is transposed.

    Within a compiled program this moves no data, since the matmul transposes the weight back.
    """
    paths = set()

    def restored(keys: tuple[Any, ...], leaf: Any) -> Any:
        if not isinstance(leaf, Transposed):
            return leaf
        _, *path, _ = (key.key for key in keys if isinstance(key, jax.tree_util.DictKey))
        paths.add(tuple(path))
        return leaf.rows.T.reshape(leaf.shape)

    return jax.tree.map_with_path(restored, variables, is_leaf=lambda x: isinstance(x, Transposed)), paths


def _transposed(w: Array | Transposed) -> Transposed:
    return w if isinstance(w, Transposed) else Transposed(w.reshape(len(w), -1).T, w.shape)


def _unstacked(array: Array, rank: int) -> Any:
    return [_unstacked(part, rank - 1) for part in jnp.unstack(array)] if rank else array
