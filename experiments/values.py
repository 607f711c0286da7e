"""Settings as users give them, turned into what an annotation asks for, or refused."""

import ast
import enum
import inspect
import math
import numbers
import os
import sys
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from rebec.core.classes import descendants, is_shipped
from rebec.core.errors import ConfigError, did_you_mean
from rebec.core.hints import DType, IsDType, Lacking, Range
from rebec.experiments.flag_text import Text
from rebec.layers import BaseLayer

_DTYPES = {"float32": jnp.float32, "bfloat16": jnp.bfloat16, "float16": jnp.float16}
_INT_LIMIT = 2**63
_NOUNS = {bool: "True or False", int: "a whole number", float: "a number", str: "text", types.NoneType: "None"}


class _Mismatch(Exception):
    """Its arguments are the names that would have been accepted."""


def parse(text: str, hint: Any, name: str) -> Any:
    """Reads the text of a flag: a Python literal, a bare word, or a list or a dict of those."""
    try:
        return convert(Text(text), hint, name)
    except (RecursionError, TypeError):  # The latter is for a key that is a list.
        raise ConfigError(f"{name}={text:.60} is nested too deeply, or has a list for a key.") from None


def to_text(value: Any) -> str | None:
    """What `parse` would read as this value; None if nothing would."""
    if isinstance(value, enum.Enum):
        return repr(value.name)
    if inspect.isclass(value) and _by_name(BaseLayer).get(value.__name__, value) is not value:
        return None
    if inspect.isclass(value) or isinstance(value, np.dtype):
        return repr(getattr(value, "__name__", str(value)))
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    text = repr(os.fspath(value) if isinstance(value, os.PathLike) else value)
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return None
    return text


def convert(value: Any, hint: Any, name: str) -> Any:
    try:
        return _convert(value, hint)
    except _Mismatch as mismatch:
        value = _convert(value, Any)
        if isinstance(value, int | float) and not -_INT_LIMIT < value < _INT_LIMIT:
            raise ConfigError(f"{name} is out of range. It must be {_describe(hint)}, and fit in 64 bits.") from None
        advice = did_you_mean(value, mismatch.args) if isinstance(value, str) else ""
        raise ConfigError(f"{name}={value!r:.200} must be {_describe(hint)}.{advice}") from None


def hint_like(value: Any) -> Any:
    """An annotation for a knob that has only a default."""
    if value in _DTYPES.values() if inspect.isclass(value) else isinstance(value, np.dtype):
        return DType
    if inspect.isclass(value):
        return type[BaseLayer] if issubclass(value, BaseLayer) else Any
    if isinstance(value, list | tuple) and value and inspect.isclass(value[0]):
        return types.GenericAlias(Sequence, hint_like(value[0])) | None
    if isinstance(value, bool | str | enum.Enum):
        return type(value) | None
    return int | float | None if isinstance(value, numbers.Real) else Any


def _convert(value: Any, hint: Any) -> Any:
    if isinstance(value, Text):
        try:
            return _convert(value.read(), hint)
        except _Mismatch:
            return _convert(str(value), hint)  # A file may be called 2024.
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated and isinstance(args[1], Lacking):
        _require(not value)
        return value
    if origin is typing.Annotated:
        return _to_dtype(value) if args[1] is IsDType else _in_range(_convert(value, args[0]), args[1])
    if origin in (typing.Union, types.UnionType):
        names: list[str] = []
        for option in args:
            try:
                return _convert(value, option)
            except _Mismatch as mismatch:
                names += mismatch.args
        raise _Mismatch(*names)
    if origin is typing.Literal:
        return _choose(value, {choice: choice for choice in args})
    if origin is type:
        return value if inspect.isclass(value) else _choose(value, _by_name(args[0]))
    if origin in (Sequence, list, tuple):
        _require(isinstance(value, list | tuple | range | np.ndarray))
        hints = args if origin is tuple and args[-1] is not ... else args[:1] * len(value)
        _require(len(hints) == len(value))
        return (tuple if isinstance(value, tuple) else list)(map(_convert, value, hints))
    if origin in (Mapping, dict):
        _require(isinstance(value, Mapping))
        return type(value)({_convert(key, args[0]): _convert(item, args[1]) for key, item in value.items()})
    return _to_class(_read_items(value), origin or hint)


def _read_items(value: Any) -> Any:
    """Reads the items of a flag's list or dict, for which the annotation asks nothing."""
    if type(value) in (list, tuple) and value and isinstance(value[0], Text):
        return type(value)(_convert(item, Any) for item in value)
    if type(value) is dict and isinstance(next(iter(value), None), Text):
        return {_convert(key, Any): _convert(item, Any) for key, item in value.items()}
    return value


def _to_class(value: Any, cls: Any) -> Any:
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    is_number = is_real and (abs(value) <= sys.float_info.max if isinstance(value, int) else math.isfinite(value))
    if cls is bool:
        _require(isinstance(value, bool | np.bool_) or (isinstance(value, int) and value in (0, 1)))
        return bool(value)
    if cls in (int, float):  # Pax's files count steps in floats, such as 1e7.
        _require(is_number and (cls is float or (value == int(value) and abs(value) < _INT_LIMIT)))
        return cls(value)
    if inspect.isclass(cls) and issubclass(cls, enum.Enum) and not isinstance(value, cls):
        return _choose(value, {**{str(member.value): member for member in cls}, **cls.__members__})
    if cls in (str, types.NoneType, os.PathLike):
        _require(isinstance(value, cls))
    elif cls is not Any and inspect.isclass(cls):  # Objects and configs are left to their owner; plain data is neither.
        _require(isinstance(value, cls) or not isinstance(value, str | numbers.Real | list | tuple | types.NoneType))
    return value


def _to_dtype(value: Any) -> Any:
    is_type = inspect.isclass(value) or isinstance(value, np.dtype)
    return _choose(np.dtype(value).name if is_type else str(value).removeprefix("jnp."), _DTYPES)


def _in_range(value: Any, limits: Any) -> Any:
    _require(not isinstance(limits, Range) or limits.low <= value < limits.high)
    return value


def _choose(name: Any, choices: Mapping[str, Any]) -> Any:
    if not isinstance(name, str) or name not in choices:
        raise _Mismatch(*choices)
    return choices[name]


def _require(condition: bool) -> None:
    if not condition:
        raise _Mismatch


def _by_name(base: type) -> dict[str, type]:
    """A name that one of Rebec's classes has always means that class."""
    return {cls.__name__: cls for cls in sorted(descendants(base), key=is_shipped)}


def _describe(hint: Any) -> str:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated and isinstance(limits := args[1], Range):
        return f"{_describe(args[0])} from {limits.low}" + (
            f" to below {limits.high}" if limits.high < math.inf else ""
        )
    if origin is typing.Annotated and isinstance(args[1], Lacking):
        return f"left off, because Rebec lacks it: {args[1].instead}"
    if origin is typing.Annotated:
        return f"one of {', '.join(_DTYPES)}" if args[1] is IsDType else _describe(args[0])
    if origin in (typing.Union, types.UnionType):
        return " or ".join(dict.fromkeys(map(_describe, args)))
    if origin is typing.Literal:
        return f"one of {', '.join(map(repr, args))}"
    if origin is type:
        return "a class or its name"
    if origin in (Sequence, list, tuple):
        return "a list of whole numbers" if _describe(args[0]).startswith(_NOUNS[int]) else "a list"
    if origin in (Mapping, dict, os.PathLike):
        return "a path" if origin is os.PathLike else "a dict"
    if inspect.isclass(hint) and issubclass(hint, enum.Enum):
        return f"one of {', '.join(hint.__members__)}"
    return _NOUNS.get(hint) or f"a {getattr(origin or hint, '__name__', hint)}, set in Python"
