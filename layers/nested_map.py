"""The container of batches and of named outputs."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import traverse_util

from rebec.core.errors import UnknownFieldError


class NestedMap(dict[str, Any]):
    """A dict whose items are also attributes, as in `NestedMap(ids=ids).ids`.

    It is a JAX pytree. The methods with capitalized names are Pax's.
    """

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise UnknownFieldError(f"No entry named {name!r}; the entries are {', '.join(sorted(self)) or 'none'}.")
        return self[name]

    def __setattr__(self, name: str, value: object) -> None:
        self[name] = value

    def __delattr__(self, name: str) -> None:
        del self[name]

    def copy(self) -> "NestedMap":
        return NestedMap(self)

    def DeepCopy(self) -> "NestedMap":
        return copy.deepcopy(self)

    def FlattenItems(self) -> list[tuple[str, Any]]:
        """Returns the leaves with their dotted keys, sorted by key."""
        return sorted(traverse_util.flatten_dict(self, sep=".").items())

    def Flatten(self) -> list[Any]:
        return [value for _, value in self.FlattenItems()]

    def Transform(self, fn: Callable[[Any], Any]) -> "NestedMap":
        return jax.tree.map(fn, self)

    def Get(self, dotted_key: str, default: object = None) -> Any:
        node: Any = self
        for key in dotted_key.split("."):
            if not isinstance(node, Mapping) or key not in node:
                return default
            node = node[key]
        return node

    def Set(self, dotted_key: str, value: object) -> None:
        *parents, last = dotted_key.split(".")
        node = self
        for key in parents:
            node = node.setdefault(key, NestedMap())
        node[last] = value

    @classmethod
    def FromNestedDict(cls, tree: Any) -> Any:
        if not isinstance(tree, Mapping):
            return tree
        return cls({key: cls.FromNestedDict(value) for key, value in tree.items()})

    def ToNestedDict(self) -> dict[str, Any]:
        return {key: value.ToNestedDict() if isinstance(value, NestedMap) else value for key, value in self.items()}


jax.tree_util.register_pytree_with_keys(
    NestedMap,
    lambda items: ([(jax.tree_util.DictKey(key), items[key]) for key in sorted(items)], tuple(sorted(items))),
    lambda keys, values: NestedMap(zip(keys, values, strict=True)),
)
