"""Watches a model being built and traced, to learn which fields of its config reach it."""

import collections
import contextlib
import contextvars
import dataclasses
import sys
import types
from collections.abc import Container, Iterator
from typing import Any

from rebec.core.config import Config, HasConfig

CLASS = "__fn_or_cls__"  # Fiddle keeps the history of a config's class under this name, as if it were a field.

_OBJECTIONS: contextvars.ContextVar[list[str]] = contextvars.ContextVar("rebec.objections")


@dataclasses.dataclass
class Usage:
    """What became of the user's edits while a model was built and traced.

    An edit is identified by the sequence id of its entry in Fiddle's history, which every copy of a config keeps.
    """

    # For each edit, the values that its field had when a config was built. A parent may have replaced it by then.
    built: dict[int, list[Any]] = dataclasses.field(default_factory=lambda: collections.defaultdict(list))
    # The edits that a parent has read from its template.
    consulted: set[int] = dataclasses.field(default_factory=set)
    # For each name of a field, the values that built objects have read from it.
    read: dict[str, list[Any]] = dataclasses.field(default_factory=lambda: collections.defaultdict(list))
    objections: list[str] = dataclasses.field(default_factory=list)  # The messages passed to `object_to`.


def object_to(message: str) -> None:
    """Reports that a config's field has no effect. `message` refuses a new run, but not one that resumes."""
    _OBJECTIONS.get([]).append(message)


@contextlib.contextmanager
def watch(names: Container[str]) -> Iterator[Usage]:
    """Yields a record of how the fields with these names are built and read within the body.

    The hooks slow down every attribute access, so they are removed when the body ends.
    """
    usage = Usage()
    read_template = Config.__getattr__

    def build(config: Config[Any], /, *args: object, **fields: object) -> object:
        for name, entries in config.__argument_history__.items():
            if name not in names:
                continue
            for entry in entries:
                usage.built[entry.sequence_id].append(config.cls if name == CLASS else config.__arguments__.get(name))
        return super(Config, config).__build__(*args, **fields)

    def consult(config: Config[Any], name: str) -> object:
        if name in names and _is_a_use(sys._getframe(1)):
            usage.consulted.update(entry.sequence_id for entry in config.__argument_history__.get(name, ()))
        return read_template(config, name)

    def read(built: HasConfig, name: str) -> object:
        value = object.__getattribute__(built, name)
        if name in names and _is_a_use(sys._getframe(1)):
            usage.read[name].append(value)
        return value

    with contextlib.ExitStack() as stack:
        stack.callback(_OBJECTIONS.reset, _OBJECTIONS.set(usage.objections))
        hooks = [(Config, "__build__", build), (Config, "__getattr__", consult), (HasConfig, "__getattribute__", read)]
        if names:
            for cls, name, hook in hooks:
                if original := vars(cls).get(name):
                    stack.callback(setattr, cls, name, original)
                else:
                    stack.callback(delattr, cls, name)
                setattr(cls, name, hook)
        yield usage


def _is_a_use(reader: types.FrameType) -> bool:
    """Returns whether a read of a field from this stack frame shows that the field has an effect.

    Flax and dataclasses read every field to copy or compare a layer, and a layer passes its inherited fields to every
    child. Such reads do not count.
    """
    is_library = str(reader.f_globals.get("__name__")).partition(".")[0] in ("flax", "dataclasses")
    is_generated = reader.f_code.co_name in ("__eq__", "__hash__", "__repr__")
    is_handed_down = reader.f_code.co_qualname in ("BaseLayer.copy_base_hparams", "BaseLayer.__post_init__")
    return not (is_library or is_generated or is_handed_down)
