"""Fiddle tags that say what a field means, written beside it: `remat: Annotated[bool, Layout]`.

A field without one shapes what the model computes. A tag on a template holds for all the fields within it.
"""

import functools
import inspect
import typing
from typing import Any

import fiddle as fdl

from rebec.core.config import declarations


class Layout(fdl.Tag):
    """Says where and how the work is done, and not what its result is. A run may change it when it resumes."""


class Bookkeeping(fdl.Tag):
    """A length, an interval, or where something is kept. A run may change it when it resumes."""


class TrainingOnly(fdl.Tag):
    """Bears on training, on rounding or on the metrics, and not on what the model predicts from given weights."""


class Inert(fdl.Tag):
    """Pax's files set it, and each value is met by what Rebec always does."""


@functools.cache
def of_field(cls: Any, name: str) -> frozenset[Any]:
    """A subclass that declares the field again keeps the tags of its parents."""
    hints: list[Any] = [inspect.get_annotations(owner).get(name) for owner in getattr(cls, "__mro__", ())]
    hints.append(declarations(cls).get(name, (None, None))[1])  # Evaluated, in case it was written as text.
    marks = [mark for hint in hints if typing.get_origin(hint) is typing.Annotated for mark in hint.__metadata__]
    return frozenset(mark for mark in marks if inspect.isclass(mark) and issubclass(mark, fdl.Tag))
