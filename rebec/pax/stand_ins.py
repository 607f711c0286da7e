"""Stand-ins for the names that Pax's files import and Rebec lacks. They let a file be imported, and refuse to run."""

import abc
import inspect
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import fiddle as fdl
from fiddle import daglish

from rebec.core.config import HasConfig
from rebec.core.errors import ConfigError
from rebec.experiments.base import BaseExperiment


class MissingName(ConfigError, ImportError):
    """A name that Rebec lacks has been used. If it were an AttributeError, callers would hide its message."""

    name: str  # The dotted name.


class StandIn:
    """A missing module, class, function or value.

    While a module is being imported, whatever is done to a stand-in gives another. Later it can only be named and
    compared, as annotations and `isinstance` do. Any other use raises `MissingName`.
    """

    __slots__ = ("__dict__",)  # Without weak references, Fiddle cannot cache the signature, and asks for it each time.

    _path: str  # The dotted name.
    _advice: str  # What to use instead.

    def __init__(self, path: str, advice: str) -> None:
        vars(self).update(_path=path, _advice=advice, __name__=path.rpartition(".")[2])

    def _error(self) -> MissingName:
        error = MissingName(f"Rebec has no {self._path}: {self._advice}")
        error.name = self._path
        return error

    def _use(self, *args: object, **kwargs: object) -> "StandIn":
        if not _is_importing():
            raise self._error()
        return self

    def __getattr__(self, name: str) -> "StandIn":
        if name.startswith("_"):  # Libraries probe for such names.
            raise AttributeError(name)
        return StandIn(f"{self._path}.{name}", self._advice)

    def __call__(self, *args: Any, **kwargs: object) -> Any:
        self._use()
        if len(args) == 1 and inspect.isclass(args[0]) and issubclass(args[0], HasConfig | BaseExperiment):
            # A decorated class must still be found by its name, so that the error can name the decorator.
            return _Derived(args[0].__name__, (args[0], _base_for(self)), {"__module__": args[0].__module__})
        return self

    def __mro_entries__(self, bases: tuple[object, ...]) -> tuple[type]:
        return (_base_for(self),)

    @property
    def __signature__(self) -> None:
        self._use()  # Making a config of the stand-in starts here.

    def __bool__(self) -> bool:
        if sys._getframe(1).f_globals.get("__name__") != "fiddle._src.tag_type":  # That tests each annotation.
            self._use()
        return True

    def __iter__(self) -> Iterator["StandIn"]:
        return iter([self._use()])

    def _as_annotation(self, other: object) -> "StandIn":
        return self

    __getitem__ = __or__ = __ror__ = _as_annotation

    def __instancecheck__(self, other: object) -> bool:
        return False

    __subclasscheck__ = __instancecheck__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StandIn) and other._path == self._path

    def __hash__(self) -> int:
        return hash(self._path)

    def __repr__(self) -> str:
        return f"<{self._path}, which Rebec lacks: {self._advice}>"


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_OTHER_USES = ("lt", "le", "gt", "ge", "neg", "setattr", "setitem", "enter", "jax_array")
for _operator in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_OTHER_USES):
    setattr(StandIn, f"__{_operator}__", StandIn._use)
StandIn.__exit__ = lambda *args: None  # type: ignore[attr-defined]


class _Derived(abc.ABCMeta):
    """The type of classes that derive from a stand-in. They inherit all of its attributes."""

    _stand_in: StandIn

    def __getattr__(cls, name: str) -> StandIn:
        if name == "__dataclass_fields__":  # A config of the class asks for these, and would find none of the parent's.
            cls._stand_in._use()
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(cls._stand_in, name)


def _base_for(stand_in: StandIn) -> type:
    """Returns the class that takes a stand-in's place among the bases of another. It cannot be instantiated."""
    path = stand_in._path
    is_experiment = path.startswith(("paxml.tasks.", "paxml.contrib.")) and "input" not in path.lower()
    members: dict[str, object] = {
        "_stand_in": stand_in,
        "__new__": lambda cls, *args, **kwargs: stand_in._use(),
        "__class_getitem__": classmethod(lambda cls, item: cls),
        "add": stand_in.add,  # Task registries call `super().add`, which does not ask the metaclass.
    }
    return _Derived(path.rpartition(".")[2], (BaseExperiment,) if is_experiment else (), members)


def _is_importing() -> bool:
    """Returns whether the caller runs for a module's top-level code, and not for a job that Rebec builds or runs."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == "<module>":
            return True
        # Top-level code may define classes and make configs.
        only_declares = module in (__name__, "rebec.core.config") or frame.f_code.co_name == "__init_subclass__"
        if module.startswith("rebec.") and not only_declares:
            return False
    return False


def refuse_within(root: object) -> None:
    """Refuses a stand-in, or a class that derives from one, anywhere within these configs."""
    for node, _ in daglish.iterate(root):
        refuse(node)


def refuse(node: object) -> None:
    """Refuses a stand-in, a class that derives from one, or a config of either."""
    value = fdl.get_callable(node) if isinstance(node, fdl.Buildable) else node
    if isinstance(value, _Derived):
        value = value._stand_in
    if isinstance(value, StandIn):
        raise value._error()
