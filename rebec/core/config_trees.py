"""Reads a tree of Fiddle configs: their fields, their paths, and whether two are the same."""

import types
from collections.abc import Iterator, Mapping
from typing import Any

import fiddle as fdl
import numpy as np
from fiddle import daglish


def config_fields(config: fdl.Buildable[Any]) -> dict[str, Any]:
    """Returns the fields of a config by name, with their defaults where they are not set."""
    fields = fdl.ordered_arguments(config, include_defaults=True)
    return {str(name): value for name, value in fields.items() if name != "parent"}  # Linen adds `parent` itself.


def joined(path: str, field: str) -> str:
    """Returns the path of a field of the config at `path`. A positional argument's field is its index."""
    if field.isdigit():
        return f"{path}[{field}]"
    return f"{path}.{field}" if path else field


def configs_in(root: object) -> list[fdl.Buildable[Any]]:
    """Returns every config within `root` once, parents first. For those of one class, use `selectors.select`."""
    return [node for node, _ in daglish.iterate(root) if isinstance(node, fdl.Buildable)]


def configs_with_paths(root: object, prefix: str = "") -> Iterator[tuple[str, fdl.Buildable[Any]]]:
    """Yields every config within `root` with its path, parents first. A shared config comes once for each path.

    Paths are written as flags write them, such as `model.heads.first` for a key of a dict.
    """
    for node, path in daglish.iterate(root, memoized=False):
        if isinstance(node, fdl.Buildable):
            dotted = [daglish.Attr(str(step.key)) if isinstance(step, daglish.Key) else step for step in path]
            yield (prefix + daglish.path_str(tuple(dotted))).removeprefix("."), node


def are_same(one: object, other: object) -> bool:
    """Returns whether two values of a field are equal. Objects that cannot be compared count as different."""
    if isinstance(one, fdl.Buildable) and isinstance(other, fdl.Buildable):
        is_same_class = are_same(fdl.get_callable(one), fdl.get_callable(other))
        return is_same_class and are_same(config_fields(one), config_fields(other))
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(are_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(are_same, one, other))
    if isinstance(one, types.FunctionType) and isinstance(other, types.FunctionType):
        captured = [[cell.cell_contents for cell in function.__closure__ or ()] for function in (one, other)]
        return one is other or (one.__code__ is other.__code__ and are_same(*captured))
    try:
        return one is other or bool(np.all(one == other))
    except (ValueError, TypeError):  # They may be arrays of different shapes.
        return False
