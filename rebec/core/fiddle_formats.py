"""Teaches Fiddle's JSON, YAML and code generators the types that Rebec's configs hold."""

import enum
import inspect
import types
from collections.abc import Callable
from typing import Any

import fiddle as fdl
import jax
import libcst
import yaml
from fiddle import daglish
from fiddle.codegen import codegen, py_val_to_cst_converter
from fiddle.experimental import serialization

_arguments_by_type: dict[type, Callable[[Any], tuple[object, ...]]] = {}


def register_value(cls: type, arguments_of: Callable[[Any], tuple[object, ...]]) -> None:
    """Registers a type of Rebec's whose values are written as the call `cls(*arguments_of(value))`."""
    _arguments_by_type[cls] = arguments_of
    serialization.register_node_traverser(
        cls,
        flatten_fn=lambda value: (arguments_of(value), None),
        unflatten_fn=lambda arguments, _: cls(*arguments),
        path_elements_fn=lambda value: tuple(map(daglish.Index, range(len(arguments_of(value))))),
    )

    @py_val_to_cst_converter.register_py_val_to_cst_converter(cls)
    def as_code(value: object, convert: Callable[[object], Any]) -> libcst.Call:
        return libcst.Call(convert(cls), [libcst.Arg(convert(argument)) for argument in arguments_of(value)])


def makes_a_value(function: object) -> bool:
    """Returns whether this is a type from `register_value`, or a method of one, such as `WeightInit.Gaussian`."""
    makers = [*_arguments_by_type, *(getattr(cls, name) for cls in _arguments_by_type for name in vars(cls))]
    return any(function is maker for maker in makers)


def register_config(cls: type[fdl.Buildable[Any]], flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> None:
    """Registers a subclass of `fdl.Config`, with the functions that take it apart for JSON and rebuild it."""
    serialization.register_node_traverser(
        cls, flatten_fn=flatten, unflatten_fn=unflatten, path_elements_fn=cls.__path_elements__
    )

    def as_yaml(dumper: yaml.SafeDumper, config: fdl.Buildable[Any]) -> yaml.Node:
        fields = {name: _for_yaml(value) for name, value in fdl.ordered_arguments(config).items()}
        return dumper.represent_mapping("!fdl.Config", {"__fn_or_cls__": _name(fdl.get_callable(config)), **fields})

    yaml.SafeDumper.add_representer(cls, as_yaml)
    # Generated code names registered values in full, and Fiddle adds no import for them. These imports define `rebec`.
    for module in (cls.__module__, "rebec.layers.base"):
        codegen.register_import_alias(module, f"import {module}")


def _for_yaml(value: Any) -> object:
    """Converts a value to YAML's own types. Registering representers instead would affect every `yaml.safe_dump`."""
    if type(value) in _arguments_by_type:
        arguments = _for_yaml(_arguments_by_type[type(value)](value))
        assert isinstance(arguments, list)
        return arguments[0] if len(arguments) == 1 else {type(value).__name__: arguments}
    if isinstance(value, list | tuple):
        return [_for_yaml(item) for item in value]
    if isinstance(value, dict):
        return {key: _for_yaml(item) for key, item in value.items()}
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, fdl.Buildable) or not (callable(value) and hasattr(value, "__qualname__")):
        return value
    return _name(value)


def _name(function: Any) -> dict[str, str]:
    return {"module": function.__module__, "name": function.__qualname__}


# Activations such as `jax.nn.relu` are wrapped functions, whose names Fiddle cannot work out by itself.
for _symbol, _member in vars(jax.nn).items():
    if callable(_member) and not (inspect.isclass(_member) or isinstance(_member, types.FunctionType)):
        serialization.register_constant("jax.nn", _symbol, compare_by_identity=True)
