"""Experiments by name."""

from collections.abc import Sequence
from typing import Any, TypeVar

from rebec.core.errors import ConfigError

C = TypeVar("C", bound=type)

_classes: dict[str, Any] = {}
_tags: dict[str, list[str]] = {}


def register(cls: C | None = None, *, tags: Sequence[str] | None = None, allow_overwrite: bool = True) -> Any:
    """A class decorator, bare or with keywords. Defining a class again replaces it, as a notebook needs."""

    def add(cls: C) -> C:
        key = f"{cls.__module__}.{cls.__name__}"
        if key in _classes and not allow_overwrite:
            raise ConfigError(f"{key} is already registered. Rename it, or pass allow_overwrite=True.")
        _classes[key], _tags[key] = cls, list(tags or ())
        return cls

    return add if cls is None else add(cls)


def get(name: str) -> Any:
    """The class whose `module.Class` ends with `name`; None if there is none. As in Pax, `params` may be left out."""
    keys = [key for key in _classes if any(f".{k}".endswith(f".{name}") for k in (key, key.replace(".params.", ".")))]
    if len(keys) > 1 and name not in keys:
        raise ConfigError(f"{name} could be any of {', '.join(keys)}. Give more of its name.")
    return _classes[name if name in keys else keys[0]] if keys else None


def get_all() -> dict[str, Any]:
    return dict(_classes)


def get_registry_tags(full_key: str) -> list[str]:
    return list(_tags.get(full_key, ()))
