"""Fiddle configs with templates: fields that stay configs when their owner is built, for it to fill in."""

import copy
import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar, dataclass_transform

import fiddle as fdl
import numpy as np
from fiddle import daglish, history, selectors
from flax import linen as nn

from rebec.core.errors import ConfigError, UnknownFieldError, did_you_mean

T = TypeVar("T")

_DEFAULT_CONFIG = "rebec.default_config"
_IS_TEMPLATE = "rebec.is_template"

# The history of a field should name the line that set it, also if that line used a selector.
history.add_exclude_location(__file__)
history.add_exclude_location(inspect.getfile(selectors.select))


class Config(fdl.Config[T]):
    """A Fiddle config whose sub-configs exist from the start, so that `config.a.b.c = 1` works at once."""

    def __init__(self, cls: Callable[..., T], /, *args: Any, **fields: Any) -> None:
        super().__init__(cls, *args)
        self._add_tags()
        self._add_defaults(skip=fields)
        self.set(**fields)

    def _add_tags(self) -> None:
        """Fiddle reads only a field's last declaration, and only for the class that a config starts with."""
        fields = self.__signature_info__.parameters
        for name in self.__argument_tags__.keys() - fields.keys():
            del self.__argument_tags__[name]
        for name, tags in field_tags(self.cls).items() if isinstance(self.cls, Hashable) else ():
            if name in fields:
                self.__argument_tags__[name].update(tags)

    def _add_defaults(self, skip: typing.Container[str]) -> None:
        for field in dataclasses.fields(self.cls) if dataclasses.is_dataclass(self.cls) else ():
            factory = field.metadata.get(_DEFAULT_CONFIG, field.default_factory)
            if field.init and field.name not in skip and factory is not dataclasses.MISSING:
                with history.suspend_tracking():  # A default is nobody's edit.
                    setattr(self, field.name, factory())

    def _widen_mappings(self) -> None:
        """After taking over another layer's split mappings, gives them the entries that this layer adds."""
        for name, fresh in config_fields(Config(self.cls)).items():
            if name.endswith("_split_dims_mapping") and isinstance(fresh, Config):
                taken = config_fields(getattr(self, name))
                setattr(
                    self, name, fresh.set(**{entry: taken[entry] for entry in config_fields(fresh) if entry in taken})
                )

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):
            self._check_field(name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "cls":
            fdl.update_callable(self, value)
            self._add_tags()
            self._add_defaults(skip=self.__arguments__)
            self._widen_mappings()
        else:
            self._check_field(name)
            super().__setattr__(name, value)

    def _check_field(self, name: str) -> None:
        signature = self.__signature_info__
        if name not in signature.parameters and not signature.has_var_keyword:
            owner = getattr(self.cls, "__name__", self.cls)
            raise UnknownFieldError(f"{owner} has no field {name!r}.{did_you_mean(name, signature.parameters)}")

    @property
    def cls(self) -> Any:
        """The configured class. Assigning another keeps the fields."""
        return fdl.get_callable(self)

    @property
    def mesh_shape(self) -> list[int] | None:
        return whole_mesh_shape(self.ici_mesh_shape, self.dcn_mesh_shape)

    def set(self, **fields: Any) -> Self:
        for name, value in fields.items():
            setattr(self, name, value)
        return self

    Set = set

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def copy_fields_from(self, source: fdl.Config[Any], missing_fields_in_self: Sequence[str] = ()) -> None:
        """Copies every field of `source`, also those at their defaults. Fields that only this config has stay."""
        for name, value in config_fields(source).items():
            if name in self.__signature_info__.parameters:
                setattr(self, name, copy.deepcopy(value))
                self.__argument_history__[name] = list(source.__argument_history__.get(name, ()))
            elif name not in missing_fields_in_self:
                raise ConfigError(f"{self.cls.__name__} has no field {name!r}; list it in missing_fields_in_self.")
        self._widen_mappings()

    def Instantiate(self, **overrides: Any) -> T:
        return instantiate(self, **overrides)


def whole_mesh_shape(ici: Sequence[int] | None, dcn: Sequence[int] | None) -> list[int] | None:
    """The size of each mesh axis: within a node (ICI) times between nodes (DCN)."""
    if ici is None:
        return None
    if dcn is not None and len(dcn) != len(ici):
        raise ConfigError(f"The ICI mesh shape {list(ici)} and the DCN mesh shape {list(dcn)} must be equally long.")
    return [within * between for within, between in zip(ici, dcn or [1] * len(ici), strict=True)]


def template_field(cls: Callable[..., Any] | None) -> Any:
    """A field that defaults to a fresh config of `cls`, or to None, and is handed to its owner unbuilt."""
    return dataclasses.field(default_factory=lambda: cls and Config(cls), metadata={_IS_TEMPLATE: True})


def instance_field(cls: Callable[..., Any]) -> Any:
    """A field that is a config of `cls` within a config, and a built object within its owner."""
    default = functools.partial(Config, cls)
    return dataclasses.field(default_factory=lambda: _build_nested(default(), {}), metadata={_DEFAULT_CONFIG: default})


def instantiate(config: fdl.Config[Any], **overrides: Any) -> Any:
    """Builds the configured object, and the configs in all of its fields but templates. `config` is left as it is."""
    return build_in_place(copy.deepcopy(config), **overrides)


def build_in_place(config: fdl.Config[Any], built: dict[int, Any] | None = None, /, **overrides: Any) -> Any:
    """As `instantiate`, but the result shares its templates with `config`."""
    cls = fdl.get_callable(config)
    built = {} if built is None else built
    templates = _template_names(cls)
    fields = {**fdl.ordered_arguments(config), **overrides}
    return config.__build__(**{k: v if k in templates else _build_nested(v, built) for k, v in fields.items()})


def _build_nested(value: Any, built: dict[int, Any]) -> Any:
    if isinstance(value, fdl.Config):
        if id(value) not in built:  # A config that stands in two places is one object.
            cls = fdl.get_callable(value)
            is_module = inspect.isclass(cls) and issubclass(cls, nn.Module)  # Its owner adopts it.
            built[id(value)] = build_in_place(value, built, **({"parent": None} if is_module else {}))
        return built[id(value)]
    if isinstance(value, fdl.Buildable):
        return fdl.build(value)
    if type(value) in (list, tuple):
        return type(value)(_build_nested(item, built) for item in value)
    if type(value) is dict:
        return {key: _build_nested(item, built) for key, item in value.items()}
    return value


@functools.cache
def declarations(cls: Any) -> dict[str, tuple[type, Any]]:
    """For each annotated attribute of `cls`: the class that declares it, and its annotation."""
    found = {}
    for owner in reversed(getattr(cls, "__mro__", ())):
        for name, hint in inspect.get_annotations(owner).items():
            try:
                module = sys.modules.get(owner.__module__)
                found[name] = owner, eval(hint, getattr(module, "__dict__", {})) if isinstance(hint, str) else hint
            except NameError:  # Imported for type checkers only.
                found[name] = owner, Any
    return found


@functools.cache
def field_tags(cls: Any) -> dict[str, frozenset[type[fdl.Tag]]]:
    """Returns the tags of each field that has any. A subclass that declares a field again keeps its parents' tags."""
    hints = [pair for owner in getattr(cls, "__mro__", ()) for pair in inspect.get_annotations(owner).items()]
    hints += [(name, hint) for name, (_, hint) in declarations(cls).items()]  # Evaluated, in case they were text.
    found: dict[str, frozenset[type[fdl.Tag]]] = {}
    for name, hint in hints:
        marks = hint.__metadata__ if typing.get_origin(hint) is typing.Annotated else ()
        if tags := {mark for mark in marks if inspect.isclass(mark) and issubclass(mark, fdl.Tag)}:
            found[name] = found.get(name, frozenset()) | tags
    return found


@functools.cache
def _template_names(cls: Any) -> frozenset[str]:
    def mentions_config(hint: Any) -> bool:
        return (typing.get_origin(hint) or hint) is Config or any(map(mentions_config, typing.get_args(hint)))

    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    marked = {field.name for field in fields if field.metadata.get(_IS_TEMPLATE)}
    return frozenset(marked | {name for name, (_, hint) in declarations(cls).items() if mentions_config(hint)})


def config_fields(config: fdl.Buildable[Any]) -> dict[str, Any]:
    """The fields of a config, with their defaults where they are not set."""
    fields = fdl.ordered_arguments(config, include_defaults=True)
    return {str(name): value for name, value in fields.items() if name != "parent"}  # Linen's, and never a setting.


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


def are_same(one: Any, other: Any) -> bool:
    """Whether two values of a field are equal. Objects that cannot be compared count as different."""
    if isinstance(one, fdl.Buildable) and isinstance(other, fdl.Buildable):
        is_same_class = are_same(fdl.get_callable(one), fdl.get_callable(other))
        return is_same_class and are_same(config_fields(one), config_fields(other))
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(are_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(are_same, one, other))
    if isinstance(one, types.FunctionType) and isinstance(other, types.FunctionType):
        captured = [[cell.cell_contents for cell in each.__closure__ or ()] for each in (one, other)]
        return one is other or (one.__code__ is other.__code__ and are_same(*captured))
    try:
        return one is other or bool(np.all(one == other))
    except (ValueError, TypeError):  # Arrays of different shapes.
        return False


class HasConfig:
    @classmethod
    def config(cls, **fields: Any) -> Config[Self]:
        return Config(cls, **fields)

    HParams = config


@dataclass_transform(kw_only_default=True)
@dataclasses.dataclass(kw_only=True)
class Settings(HasConfig):
    """A base whose subclasses are dataclasses with keyword-only fields."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        dataclasses.dataclass(cls, kw_only=True, eq=False)


class Configurable(Settings):
    """The base of tasks, optimizers, schedules and inputs."""

    name: str = ""

    def __post_init__(self) -> None:
        """Subclasses check their fields here."""
