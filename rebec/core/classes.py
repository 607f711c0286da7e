"""Two questions about a class: whether it is Rebec's own, and which classes derive from it."""

from collections.abc import Iterator


def is_shipped(cls: object) -> bool:
    """Returns whether a class or a function comes with Rebec."""
    return str(getattr(cls, "__module__", "")).startswith("rebec.")


def descendants(cls: type) -> Iterator[type]:
    """Yields every subclass that has been defined so far, direct or not."""
    children: list[type] = cls.__subclasses__()
    for child in children:
        yield child
        yield from descendants(child)
