"""Fiddle configs with templates: fields that stay unbuilt, for the object that gets them to fill in and build."""

import copy
import dataclasses
import functools
import inspect
import re
import sys
import typing
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Self, TypeVar, dataclass_transform

import fiddle as fdl
from fiddle import daglish, history, selectors
from flax import linen as nn

from rebec.core import fiddle_formats
from rebec.core.config_trees import config_fields
from rebec.core.errors import ConfigError, UnknownFieldError, did_you_mean

T = TypeVar("T")

_DEFAULT_CONFIG = "rebec.default_config"
_IS_TEMPLATE = "rebec.is_template"

# The history of a field should name the line that set it, also if that line used a selector.
history.add_exclude_location(__file__)
history.add_exclude_location(inspect.getfile(selectors.select))


class Config(fdl.Config[T]):
    """A Fiddle config whose sub-configs exist from the start, so that a nested field can be set at once.

    For example:
        model = rebec.Config(layers.LanguageModel)
        model.lm_tpl.vocab_size = 256
    """

    def __init__(self, cls: Callable[..., T], /, *args: Any, **fields: Any) -> None:
        super().__init__(cls, *args)
        self._add_tags()
        self._add_defaults(skip={*fields, *self.__arguments__})
        self.set(**fields)

    @classmethod
    def __unflatten__(cls, values: Iterable[Any], metadata: Any) -> Self:
        config: Self = super().__unflatten__(values, metadata)
        # `new_codegen` fails on a tagged field that has no value. The code that it writes gets these tags anyway.
        is_for_codegen = sys._getframe(2).f_globals["__name__"].startswith("fiddle._src.codegen")
        return config._without_declared_tags() if is_for_codegen else config

    def __build__(self, /, *args: Any, **fields: Any) -> T:
        """Builds the object. Template fields are passed as unbuilt configs, even if `fdl.build` has built them."""
        for name in _template_names(self.cls) & self.__arguments__.keys() & fields.keys():
            if fields[name] is not self.__arguments__[name]:
                fields[name] = adopted(self.__arguments__[name])
        try:
            return super().__build__(*args, **fields)
        except TypeError as error:
            if not re.search(r"missing \d+ required", str(error)):
                raise
            advice = "Set it. If a parent fills it in, build the parent with rebec.instantiate, and not with fdl.build"
            raise ConfigError(f"{error}. {advice}.") from error

    def _without_declared_tags(self) -> Self:
        """Returns a shallow copy that has only the tags that its class does not declare."""
        declared = field_tags(self.cls) if isinstance(self.cls, Hashable) else {}
        config = copy.copy(self)
        config.__argument_tags__.clear()
        for name, tags in self.__argument_tags__.items():
            if added := tags - declared.get(str(name), frozenset()):
                config.__argument_tags__[name] = added
        return config

    def _add_tags(self) -> None:
        """Gives the fields the tags that the class and its parents declare, and drops those of absent fields.

        Fiddle by itself reads tags only from a field's last declaration, and only for the config's first class.
        """
        fields = self.__signature_info__.parameters
        for name in self.__argument_tags__.keys() - fields.keys():
            del self.__argument_tags__[name]
        if not isinstance(self.cls, Hashable):  # `field_tags` caches by class.
            return
        for name, tags in field_tags(self.cls).items():
            if name in fields:
                self.__argument_tags__[name].update(tags)

    def _add_defaults(self, skip: typing.Container[str]) -> None:
        for field in _dataclass_fields(self.cls):
            factory = field.metadata.get(_DEFAULT_CONFIG, field.default_factory)
            if field.init and field.name not in skip and factory is not dataclasses.MISSING:
                with history.suspend_tracking():  # A default is nobody's edit.
                    setattr(self, field.name, factory())

    def _widen_mappings(self) -> None:
        """Gives sharding mappings that were copied from another layer's config the entries that this layer adds."""
        for name, fresh in config_fields(Config(self.cls)).items():
            if name.endswith("_split_dims_mapping") and isinstance(fresh, Config):
                copied = config_fields(getattr(self, name))
                entries = {entry: copied[entry] for entry in config_fields(fresh) if entry in copied}
                setattr(self, name, fresh.set(**entries))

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
        """The configured class. Assigning another class keeps the fields."""
        return fdl.get_callable(self)

    @property
    def mesh_shape(self) -> list[int] | None:
        """The size of each mesh axis over all nodes, or None if the config sets no mesh."""
        return whole_mesh_shape(self.ici_mesh_shape, self.dcn_mesh_shape)

    def set(self, **fields: object) -> Self:
        """Sets these fields and returns the same config, as in `config.set(num_layers=2, num_heads=4)`."""
        for name, value in fields.items():
            setattr(self, name, value)
        return self

    Set = set

    def clone(self) -> Self:
        """Returns a deep copy, which can be edited without changing this config."""
        return copy.deepcopy(self)

    def copy_fields_from(self, source: fdl.Config[Any], missing_fields_in_self: Sequence[str] = ()) -> None:
        """Copies every field of `source`, also those at their defaults. Fields that only this config has stay.

        A field that this config lacks is refused, unless `missing_fields_in_self` lists it.
        """
        for name, value in config_fields(source).items():
            if name in self.__signature_info__.parameters:
                setattr(self, name, copy.deepcopy(value))
                self.__argument_history__[name] = list(source.__argument_history__.get(name, ()))
            elif name not in missing_fields_in_self:
                raise ConfigError(f"{self.cls.__name__} has no field {name!r}; list it in missing_fields_in_self.")
        self._widen_mappings()

    def Instantiate(self, **overrides: object) -> T:
        """Builds the configured object. This is Pax's spelling of `instantiate(config)`."""
        return instantiate(self, **overrides)


def _rebuilt(values: Iterable[Any], metadata: Any) -> Config[Any]:
    config: Config[Any] = Config.__unflatten__(values, metadata)
    config._add_tags()
    return config


# Declared tags would be most of the JSON, and they come back with the class.
fiddle_formats.register_config(Config, lambda config: config._without_declared_tags().__flatten__(), _rebuilt)


def adopted(root: T) -> T:
    """Returns a copy in which every plain `fdl.Config` is a `Config`. It shares all other values with `root`."""

    def adopt(node: Any, state: daglish.State) -> object:
        node = state.map_children(node)
        if type(node) is not fdl.Config:
            return node
        if fiddle_formats.makes_a_value(fdl.get_callable(node)):  # `auto_config` turns every call into a config.
            return fdl.build(node)
        config = _rebuilt(*node.__flatten__())
        config._add_defaults(skip=config.__arguments__)
        return config

    copied: T = daglish.MemoizedTraversal.run(adopt, root)
    return copied


def whole_mesh_shape(ici: Sequence[int] | None, dcn: Sequence[int] | None) -> list[int] | None:
    """Returns the size of each mesh axis: its size within a node (ICI) times its size between nodes (DCN)."""
    if ici is None:
        return None
    if dcn is not None and len(dcn) != len(ici):
        raise ConfigError(f"The ICI mesh shape {list(ici)} and the DCN mesh shape {list(dcn)} must be equally long.")
    return [within * between for within, between in zip(ici, dcn or [1] * len(ici), strict=True)]


def template_field(cls: Callable[..., Any] | None) -> Any:
    """Declares a dataclass field whose config is passed on unbuilt. It defaults to a config of `cls`, or to None."""
    return dataclasses.field(default_factory=lambda: cls and Config(cls), metadata={_IS_TEMPLATE: True})


def instance_field(cls: Callable[..., Any]) -> Any:
    """Declares a dataclass field whose config is built before it is passed on. It defaults to a config of `cls`."""
    default = functools.partial(Config, cls)
    return dataclasses.field(default_factory=lambda: _build_nested(default(), {}), metadata={_DEFAULT_CONFIG: default})


def instantiate(config: fdl.Config[Any], **overrides: object) -> Any:
    """Builds the configured object, with `overrides` in place of those fields. `config` is left as it is.

    Nested configs are built too, except in template fields, which the object receives as configs.
    """
    return build_in_place(adopted(copy.deepcopy(config)), **overrides)


def build_in_place(config: fdl.Config[Any], built: dict[int, object] | None = None, /, **overrides: object) -> Any:
    """Like `instantiate`, but without copying `config`, so the object shares its unbuilt sub-configs with it.

    `built` maps the id of each config that has been built so far to its object.
    """
    cls = fdl.get_callable(config)
    built = {} if built is None else built
    templates = _template_names(cls)
    if replaced := templates & overrides.keys():
        config = fdl.copy_with(config, **{name: overrides[name] for name in replaced})
    fields = {**fdl.ordered_arguments(config), **overrides}
    arguments = {name: value if name in templates else _build_nested(value, built) for name, value in fields.items()}
    args, kwargs = config.__signature_info__.transform_to_args_kwargs(arguments)
    return config.__build__(*args, **kwargs)


def _build_nested(value: Any, built: dict[int, object]) -> object:
    if isinstance(value, fdl.Config):
        if id(value) not in built:  # A config that is used in two places becomes one object.
            cls = fdl.get_callable(value)
            is_module = inspect.isclass(cls) and issubclass(cls, nn.Module)
            overrides = {"parent": None} if is_module else {}  # Linen makes it a child of the module that receives it.
            built[id(value)] = build_in_place(value, built, **overrides)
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
    """Maps each annotated attribute of `cls` to the class that declares it and to its evaluated annotation."""
    declared = {}
    for owner in reversed(getattr(cls, "__mro__", ())):
        namespace = getattr(sys.modules.get(owner.__module__), "__dict__", {})
        for name, hint in inspect.get_annotations(owner).items():
            try:
                declared[name] = owner, eval(hint, namespace) if isinstance(hint, str) else hint
            except NameError:  # The annotation names something that is imported only for type checkers.
                declared[name] = owner, Any
    return declared


@functools.cache
def field_tags(cls: Any) -> dict[str, frozenset[type[fdl.Tag]]]:
    """Returns the tags of each field that has any. A subclass that declares a field again keeps its parents' tags."""
    hints = [pair for owner in getattr(cls, "__mro__", ()) for pair in inspect.get_annotations(owner).items()]
    hints += [(name, hint) for name, (_, hint) in declarations(cls).items()]  # Evaluated, in case they were text.
    tags_by_field: dict[str, frozenset[type[fdl.Tag]]] = {}
    for name, hint in hints:
        marks = hint.__metadata__ if typing.get_origin(hint) is typing.Annotated else ()
        if tags := {mark for mark in marks if inspect.isclass(mark) and issubclass(mark, fdl.Tag)}:
            tags_by_field[name] = tags_by_field.get(name, frozenset()) | tags
    return tags_by_field


def _dataclass_fields(cls: object) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()


@functools.cache
def _template_names(cls: Any) -> frozenset[str]:
    """Returns the fields that are declared with `template_field`, or whose annotation mentions `Config`."""

    def mentions_config(hint: object) -> bool:
        is_config = (typing.get_origin(hint) or hint) in (Config, fdl.Config)
        return is_config or any(map(mentions_config, typing.get_args(hint)))

    marked = {field.name for field in _dataclass_fields(cls) if field.metadata.get(_IS_TEMPLATE)}
    return frozenset(marked | {name for name, (_, hint) in declarations(cls).items() if mentions_config(hint)})


class HasConfig:
    """A mix-in that lets a class make its own config: `Linear.config(input_dims=8)`."""

    @classmethod
    def config(cls, **fields: object) -> Config[Self]:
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
