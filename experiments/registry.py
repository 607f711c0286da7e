"""The registry in which experiments are looked up by name."""

from collections.abc import Sequence
from typing import Any, TypeVar

from rebec.core.errors import ConfigError

C = TypeVar("C", bound=type)

_classes: dict[str, Any] = {}
_tags: dict[str, list[str]] = {}


def register(cls: C | None = None, *, tags: Sequence[str] | None = None, allow_overwrite: bool = True) -> Any:
    """Registers an experiment class, so that commands find it by name. Use it as `@register` or `@register(tags=...)`.

    By default, defining a class again replaces it, as a notebook needs.
    """

    def add(cls: C) -> C:
        key = f"{cls.__module__}.{cls.__name__}"
        if key in _classes and not allow_overwrite:
            raise ConfigError(f"{key} is already registered. Rename it, or pass allow_overwrite=True.")
        _classes[key] = cls
        _tags[key] = list(tags or ())
        return cls

    return add if cls is None else add(cls)


def get(name: str) -> Any:
    """Returns the registered class whose `module.Class` ends with `name`, or None if there is none."""
    if name in _classes:
        return _classes[name]
    keys = [key for key in _classes if _ends_with(key, name)]
    if len(keys) > 1:
        raise ConfigError(f"{name} could be any of {', '.join(keys)}. Give more of its name.")
    return _classes[keys[0]] if keys else None


def _ends_with(key: str, name: str) -> bool:
    spellings = (key, key.replace(".params.", "."))  # As in Pax, a name may leave out the package `params`.
    return any(f".{spelling}".endswith(f".{name}") for spelling in spellings)


def get_all() -> dict[str, Any]:
    """Returns every registered class, by its `module.Class`."""
    return dict(_classes)


def get_registry_tags(full_key: str) -> list[str]:
    return list(_tags.get(full_key, ()))
