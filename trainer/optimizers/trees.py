"""Converts between the trainer's flat dicts of weights by path and the nested trees that Optax's users expect."""

import itertools
from collections.abc import Container, Mapping, Sequence

import jax
import optax
from flax import traverse_util
from jaxtyping import PyTree

KeyPath = Sequence[object]  # The keys that lead to a leaf, as `jax.tree.leaves_with_path` gives them.


def as_tree(arrays: Mapping[str, PyTree]) -> PyTree:
    return traverse_util.unflatten_dict(dict(arrays), sep="/")


def by_path(tree: PyTree) -> dict[str, PyTree]:
    return {path_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def path_of(keys: KeyPath) -> str:
    return jax.tree_util.keystr(tuple(keys), simple=True, separator="/")


def weight_at(keys: KeyPath, paths: Container[str]) -> str | None:
    """Returns the path of the weight, if any, that a leaf of a nested or flat optimizer state belongs to."""
    names = [str(key.key) if isinstance(key, jax.tree_util.DictKey) else "" for key in keys]
    # The state nests the weight's path among keys of its own, so the longest run of keys that is a path wins.
    matches = []
    for start, end in itertools.combinations(range(len(names) + 1), 2):
        path = "/".join(names[start:end])
        if path in paths:
            matches.append(path)
    return max(matches, key=len, default=None)


def on_trees(rule: optax.GradientTransformation) -> optax.GradientTransformation:
    """Wraps `rule`, which sees nested trees, as a transformation that takes and returns flat dicts."""

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        updates, state = rule.update(as_tree(grads), state, as_tree(params))
        return by_path(updates), state

    return optax.GradientTransformation(lambda params: rule.init(as_tree(params)), update)


def except_for(
    paths: Container[str], rule: optax.GradientTransformation, other: optax.GradientTransformation
) -> optax.GradientTransformation:
    """Returns an optimizer that uses `other` for the weights in `paths`, and `rule` for the rest.

    Unlike in `optax.partition`, the two share one state, so their states must have the same structure.
    """

    def pick(keys: KeyPath, by_rule: PyTree, by_other: PyTree) -> PyTree:
        return by_other if weight_at(keys, paths) else by_rule

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        return jax.tree.map_with_path(pick, rule.update(grads, state, params), other.update(grads, state, params))

    return optax.GradientTransformation(rule.init, update)
