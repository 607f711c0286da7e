"""The registry in which experiments are looked up by name."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, TypeVar

from rebec.core.errors import ConfigError

C = TypeVar("C", bound=type)

_tags: dict[Any, list[str]] = {}  # The registered classes, oldest first, each with its tags.


def register(cls: C | None = None, *, tags: str | Sequence[str] | None = None, allow_overwrite: bool = True) -> Any:
    """Registers an experiment class, so that commands find it by name. Use it as `@register` or `@register(tags=...)`.

    By default, defining a class again replaces it, as a notebook needs.
    """

    def add(cls: C) -> C:
        if not isinstance(cls, type):
            raise ConfigError(f"register takes the class of an experiment, not {cls!r:.60}. Give tags as tags=[...].")
        if not allow_overwrite and _key(cls) in get_all():
            raise ConfigError(f"{_key(cls)} is already registered. Rename it, or pass allow_overwrite=True.")
        _tags.pop(cls, None)
        _tags[cls] = [tags] if isinstance(tags, str) else list(map(str, tags or ()))
        return cls

    return add if cls is None else add(cls)


def get(name: str) -> Any:
    """Returns the registered class whose `module.Class` ends with `name`, or None if there is none."""
    return find(name, get_all())


def find(name: str, classes: Mapping[str, type]) -> Any:
    """Returns the one of these classes whose key ends with `name`, or None if there is none."""
    keys = [name] if name in classes else [key for key in classes if _ends_with(key, name)]
    if len(keys) > 1:
        raise ConfigError(f"{name} could be any of {', '.join(keys)}. Give more of its name.")
    return classes[keys[0]] if keys else None


def short_name(cls: type) -> str:
    """Returns a registered class's name or, if another has that too, its `module.Class`."""
    is_unique = all(other.__name__ != cls.__name__ or _key(other) == _key(cls) for other in _tags)
    return cls.__name__ if is_unique else _key(cls)


def _key(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def _ends_with(key: str, name: str) -> bool:
    spellings = (key, key.replace(".params.", "."))  # As in Pax, a name may leave out the package `params`.
    return any(f".{spelling}".endswith(f".{name}") for spelling in spellings)


def get_all() -> dict[str, Any]:
    """Returns every registered class, by its `module.Class`."""
    return {_key(cls): cls for cls in _tags}


def registrations() -> set[type]:
    """Returns every class that has been registered, also those that a later one of the same name has replaced."""
    return set(_tags)


def tags_of(cls: type) -> list[str]:
    return list(_tags.get(cls, ()))


def get_registry_tags(full_key: str) -> list[str]:
    return tags_of(get_all().get(full_key, object))


def forget(modules: Container[str]) -> None:
    """Removes the classes of these modules, which are about to be imported afresh."""
    for cls in [cls for cls in _tags if cls.__module__ in modules]:
        del _tags[cls]
