"""Any value of a setting as a short JSON value, with checksums in place of data and of what might be secret."""

import ast
import contextlib
import enum
import hashlib
import inspect
import json
import os
import re
import textwrap
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from rebec.core import storage
from rebec.core.classes import is_shipped

QUOTED = r"""b?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
CODE_CHECKSUM = re.compile(r" \(code [0-9a-f]{8}\)")

_LONGEST_VECTOR = 128  # Settings have up to one number for each layer. More are data.
_LARGEST_MATRIX = 16
_LONGEST_COLLECTION = 1000  # In characters of JSON.
_LONGEST_OBJECT = 200
_NAMES_NOT_DATA = re.compile(r"(paths|labels|class_names|_data)$", re.IGNORECASE)
_HOLDS_NO_SECRET = re.compile(r"(WeightInit|PartitionSpec|P)\(")
_NUMBERS_AT_ONCE = 2**20


def checksum(content: str | bytes) -> str:
    content = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    return hashlib.sha256(content).hexdigest()[:8]


def plain(value: Any) -> Any:
    match value:
        case enum.Enum():
            return value.name
        case np.generic():
            return plain(value.tolist())
        case np.ndarray():
            return _numbers(value) or plain(value.tolist())
        case jax.Array() if not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return plain(np.asarray(value))
        case float() if not np.isfinite(value):
            return str(value)
        case None | bool() | int() | float() | str():
            return value
        case list() | tuple() | range():
            return _numbers(value) or [plain(item) for item in value]
        case set() | frozenset():
            return sorted(map(plain, value), key=str)
        case Mapping():
            return {str(key): plain(item) for key, item in value.items()}
        case np.dtype() | os.PathLike():
            return str(value)
        case types.FunctionType():
            return _function(value)
    return getattr(value, "__name__", None) or printed_object(re.sub(r" at 0x[0-9a-f]+", "", repr(value)))


def shortened(value: Any, path: str) -> Any:
    """A JSON value, or its size and checksum if it is so long that it must be data, such as records in memory."""
    if not isinstance(value, list | dict) or _names_files_or_classes(value, path):
        return value
    text = json.dumps(value)
    return value if len(text) <= _LONGEST_COLLECTION else f"<{len(value)} items {checksum(text)}>"


def printed_object(text: str) -> str:
    """What an object prints may be anything that it was given."""
    if _HOLDS_NO_SECRET.match(text):
        return text
    if len(text) > _LONGEST_OBJECT or "\n" in text or "array(" in text.lower():
        kind = re.match(r"<?([\w.]+)[( ]", text)
        return f"<{kind[1] if kind else 'object'} {checksum(text)}>"
    return _without_quoted(text)


def printed_function(text: str) -> str:
    """From its name and what it has captured, which may be a credential or a whole data set."""
    name, _, captured = text.partition(" ")
    return f"{name} <values {checksum(captured)}>" if len(captured) > _LONGEST_OBJECT else _without_quoted(text)


def _without_quoted(text: str) -> str:
    return re.sub(QUOTED, lambda match: f"<text {checksum(match[0])}>", text)


def without_remarks(node: ast.AST) -> str:
    """Code in one standard layout, with no comments and no docstrings."""
    node = ast.parse(ast.unparse(node))  # A copy.
    for parent in ast.walk(node):
        if isinstance(body := getattr(parent, "body", None), list):
            body[:] = [each for each in body if not _is_remark(each)]
    return ast.unparse(node)


def _is_remark(node: ast.AST) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _names_files_or_classes(value: Any, path: str) -> bool:
    holds_records = isinstance(value, list) and any(isinstance(item, dict) for item in value)
    return _NAMES_NOT_DATA.search(path) is not None and not holds_records


def _numbers(value: Any) -> str | None:
    """The shape and checksum of a large array or nested list of numbers. Both give the same, as a run stores either."""
    if not isinstance(value, np.ndarray):
        first = value
        while isinstance(first, list | tuple | range) and first:
            first = first[0]
        if not isinstance(first, int | float | np.number | np.ndarray):
            return None
    try:
        array = np.asarray(value)
    except ValueError:  # Its rows differ in length.
        return None
    limit = _LONGEST_VECTOR if array.ndim == 1 else _LARGEST_MATRIX
    if array.size <= limit or not np.can_cast(array.dtype, np.float64, "same_kind"):
        return None
    digest = hashlib.sha256()
    for start in range(0, array.size, _NUMBERS_AT_ONCE):
        digest.update(array.flat[start : start + _NUMBERS_AT_ONCE].astype(np.float64).tobytes())
    return f"<array {list(array.shape)} {digest.hexdigest()[:8]}>"


def _function(function: types.FunctionType) -> str:
    """Its name, the numbers that it has captured, and checksums of captured texts and of a user's code."""
    text, code = printed_function(" ".join([function.__name__, *_captured(function, depth=6)])), function.__code__
    if not storage.is_installed(code.co_filename) and not is_shipped(function):
        with contextlib.suppress(OSError):  # Code that was typed in has no source.
            text += f" (code {checksum(_code_of(function))})"
    return text


def _code_of(function: types.FunctionType) -> str:
    """For a lambda, that of the lambdas which start on its line."""
    code = function.__code__
    if code.co_name != "<lambda>":
        source = inspect.getsource(code)
        with contextlib.suppress(SyntaxError):  # A text within it may be less indented than the function.
            return without_remarks(ast.parse(textwrap.dedent(source)))
        return source
    try:
        nodes = ast.walk(ast.parse("".join(inspect.findsource(code)[0])))
    except SyntaxError:  # A notebook's cell may hold more than Python.
        return inspect.getsource(code)
    return "".join(ast.unparse(x) for x in nodes if isinstance(x, ast.Lambda) and x.lineno == code.co_firstlineno)


def _captured(value: Any, depth: int) -> Iterator[str]:
    """Also within lists and other functions, which is where Optax's schedules keep their numbers."""
    if isinstance(value, int | float | str):
        yield repr(value)
    elif isinstance(value, types.FunctionType | list | tuple) and depth:
        for item in (value.__closure__ or ()) if callable(value) else value:
            with contextlib.suppress(ValueError):  # A cell may be empty.
                yield from _captured(item.cell_contents if isinstance(item, types.CellType) else item, depth - 1)
