"""Turns any value of a setting into a short JSON value, with checksums in place of data and possible secrets.

Runs store these values and compare them when they resume, so a change in the output needs a migration.
"""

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

# A Python string or bytes literal.
QUOTED = r"""b?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
CODE_CHECKSUM = re.compile(r" \(code [0-9a-f]{8}\)")

_LONGEST_VECTOR = 128  # A setting has at most one number for each layer. A longer vector is data.
_LARGEST_MATRIX = 16  # In elements.
_LONGEST_COLLECTION = 1000  # In characters of JSON.
_LONGEST_OBJECT = 200  # In characters of its `repr`.
_NAMES_NOT_DATA = re.compile(r"(paths|labels|class_names|_data)$", re.IGNORECASE)
_HOLDS_NO_SECRET = re.compile(r"(WeightInit|PartitionSpec|P)\(")
_NUMBERS_AT_ONCE = 2**20


def checksum(content: str | bytes) -> str:
    """Returns the first eight hexadecimal digits of the content's SHA-256."""
    content = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    return hashlib.sha256(content).hexdigest()[:8]


def plain(value: object) -> Any:
    """Returns a JSON value that stands for `value`, and that is the same in every process."""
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


def shortened(value: object, path: str) -> Any:
    """Returns the JSON value of the setting at `path`, or its size and checksum if it is so long that it is data."""
    if not isinstance(value, list | dict) or _names_files_or_classes(value, path):
        return value
    text = json.dumps(value)
    return value if len(text) <= _LONGEST_COLLECTION else f"<{len(value)} items {checksum(text)}>"


def printed_object(text: str) -> str:
    """Returns an object's `repr` with checksums in place of its strings, which may be credentials or data."""
    if _HOLDS_NO_SECRET.match(text):
        return text
    if len(text) > _LONGEST_OBJECT or "\n" in text or "array(" in text.lower():
        kind = re.match(r"<?([\w.]+)[( ]", text)
        return f"<{kind[1] if kind else 'object'} {checksum(text)}>"
    return _without_quoted(text)


def printed_function(text: str) -> str:
    """Returns `text`, a function's name and captured values, with checksums in place of strings and long data."""
    name, _, captured = text.partition(" ")
    return f"{name} <values {checksum(captured)}>" if len(captured) > _LONGEST_OBJECT else _without_quoted(text)


def _without_quoted(text: str) -> str:
    return re.sub(QUOTED, lambda match: f"<text {checksum(match[0])}>", text)


def normalized_code(node: ast.AST) -> str:
    """Returns the node's code in a standard layout, without comments, docstrings and `pass`."""
    node = ast.parse(ast.unparse(node))  # This makes a copy, since the body is edited below.
    for parent in ast.walk(node):
        body = getattr(parent, "body", None)
        if isinstance(body, list):
            body[:] = [statement for statement in body if not _has_no_effect(statement)]
    return ast.unparse(node)


def _has_no_effect(node: ast.AST) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _names_files_or_classes(value: object, path: str) -> bool:
    holds_records = isinstance(value, list) and any(isinstance(item, dict) for item in value)
    return _NAMES_NOT_DATA.search(path) is not None and not holds_records


def _numbers(value: object) -> str | None:
    """Returns the shape and checksum of a large array or nested list of numbers, and None for any other value.

    An array and a list of the same numbers give the same result, because a run may have stored either.
    """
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
    """Returns a function's name and captured numbers, with checksums of its captured strings and of a user's code."""
    text = printed_function(" ".join([function.__name__, *_captured(function, depth=6)]))
    if not storage.is_installed(function.__code__.co_filename) and not is_shipped(function):
        with contextlib.suppress(OSError):  # Code that was typed at a prompt has no source file.
            text += f" (code {checksum(_code_of(function))})"
    return text


def _code_of(function: types.FunctionType) -> str:
    """Returns a function's normalized code. For a lambda, this is the code of all lambdas that start on its line."""
    code = function.__code__
    if code.co_name != "<lambda>":
        source = inspect.getsource(code)
        with contextlib.suppress(SyntaxError):  # `dedent` fails if a string has lines left of the function's indent.
            return normalized_code(ast.parse(textwrap.dedent(source)))
        return source
    try:
        nodes = ast.walk(ast.parse("".join(inspect.findsource(code)[0])))
    except SyntaxError:  # A notebook's cell may hold more than Python.
        return inspect.getsource(code)
    lambdas = [node for node in nodes if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno]
    return "".join(map(ast.unparse, lambdas))


def body_of_lambda(function: types.FunctionType) -> str:
    """Returns the normalized code of just this lambda, or a checksum of its bytecode if it has no source."""
    code = function.__code__
    # An instruction that the compiler has added has an empty span.
    spans = [span for span in code.co_positions() if None not in span and span[2] != span[3]]
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        start = min((line, column) for line, _, column, _ in spans)
        end = max((line, column) for _, line, _, column in spans)
        nodes = ast.walk(ast.parse("".join(inspect.findsource(code)[0])))
        for body in reversed([node.body for node in nodes if isinstance(node, ast.Lambda)]):  # The innermost first.
            if (body.lineno, body.col_offset) <= start and end <= (body.end_lineno, body.end_col_offset):
                return ast.unparse(body)
    constants = [plain(constant) for constant in code.co_consts if not isinstance(constant, types.CodeType)]
    return checksum(repr([code.co_code, code.co_names, constants]))


def _captured(value: object, depth: int) -> Iterator[str]:
    """Yields the numbers and strings in a closure, also within lists and inner functions, as in Optax's schedules."""
    if isinstance(value, int | float | str):
        yield repr(value)
    elif isinstance(value, types.FunctionType | list | tuple) and depth:
        items = value.__closure__ if isinstance(value, types.FunctionType) else value
        for item in items or ():
            with contextlib.suppress(ValueError):  # A cell may be empty.
                yield from _captured(item.cell_contents if isinstance(item, types.CellType) else item, depth - 1)
