"""Converts between Flax's variables, which are nested by collection, and Rebec's weights, which are flat by path."""

from collections.abc import Callable, Iterable
from typing import Any

import flax
import jax
from flax import linen as nn
from flax import traverse_util
from flax.typing import VariableDict

from rebec.core.hints import Arrays


def path_of(names: Iterable[object]) -> str:
    """Returns the path for a variable's names. A slash within a name, as `nn.WeightNorm` has, becomes a dot."""
    return "/".join(str(name).replace("/", ".") for name in names)


def leaves(variables: VariableDict) -> dict[tuple[str, ...], Any]:
    """Returns each variable by its collection and names. It leaves out the tuples that `sow` has collected."""
    flat = traverse_util.flatten_dict(dict(variables))
    return {key: leaf for key, leaf in flat.items() if key[0] == "params" or not isinstance(leaf, tuple)}


def unboxed(leaf: Any) -> Any:
    """Returns a variable's value without its annotation. `nn.unbox` would also try to shard the value."""
    return leaf.unbox(apply_constraint=False) if isinstance(leaf, nn.Partitioned) else nn.unbox(leaf)


def by_path(variables: VariableDict) -> Arrays:
    """Returns the values of all collections in one dict by path."""
    return {path_of(key[1:]): unboxed(leaf) for key, leaf in leaves(variables).items()}


def in_collections(variables: VariableDict, init: Callable[[], VariableDict]) -> VariableDict:
    """Returns the variables under the collections and names that `init` gives them. `init` is only traced."""
    values = by_path(variables)
    keys = [key for key in leaves(jax.eval_shape(init)) if path_of(key[1:]) in values]
    return traverse_util.unflatten_dict({key: values[path_of(key[1:])] for key in keys})


def apply_to_one_tree(module: nn.Module, variables: VariableDict, *args: Any, **kwargs: Any) -> Any:
    """Calls the module's `apply`, even if `variables` holds state such as batch statistics under "params"."""
    apply = type(module).apply
    is_one_tree = set(variables) == {"params"}
    if not (is_one_tree and kwargs.get("mutable")):  # A mutable collection that is missing would start afresh.
        try:
            return apply(module, variables, *args, **kwargs)
        except flax.errors.FlaxError:
            if not is_one_tree:
                raise
    arguments = {name: value for name, value in kwargs.items() if name not in ("rngs", "mutable")}
    variables = in_collections(variables, lambda: module.init(jax.random.key(0), *args, **arguments))
    return apply(module, variables, *args, **kwargs)
