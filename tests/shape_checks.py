"""Checks jaxtyping's annotations, such as `Float[Array, "B T D"]`, whenever a test calls one of Rebec's functions.

jaxtyping's own import hook wraps every function and checks every annotation. That slows each call, and changes the
frames and code objects that Rebec inspects. This hook applies the same decorator only where there is a shape to check.
"""

import ast
import importlib.abc
import importlib.machinery
import sys
import types
import typing

import beartype
import jaxtyping

_DECORATOR = f"__import__({__name__!r}).checked"


def install():
    """Turns the checks on. It must be called before any of Rebec's modules is imported."""
    assert "rebec" not in sys.modules, "Rebec was imported too early for its shapes to be checked."
    sys.meta_path.insert(0, _Finder())


def checked(function):
    return jaxtyping.jaxtyped(function, typechecker=_check_shapes)


def _check_shapes(function):
    """Leaves the annotations that have no shape to mypy."""
    hints = function.__annotations__
    function.__annotations__ = {name: _for_any_array(hint) for name, hint in hints.items() if _has_shape(hint)}
    return beartype.beartype(function)


def _is_shape(hint):
    return isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray)


def _has_shape(hint):
    return _is_shape(hint) or any(map(_has_shape, typing.get_args(hint)))


def _for_any_array(hint):
    """JAX takes a NumPy array wherever it takes its own, so only the shape and the dtype are checked."""
    if _is_shape(hint):
        return hint.dtype[typing.Any, hint.dim_str]
    if not _has_shape(hint):
        return hint
    origin = typing.Union if isinstance(hint, types.UnionType) else typing.get_origin(hint)
    return origin[tuple(map(_for_any_array, typing.get_args(hint)))]


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path=None, target=None):
        if not name.startswith("rebec."):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.has_location and b"from jaxtyping import" in spec.loader.get_data(spec.origin):
            spec.loader = _Loader(name, spec.origin)
            return spec
        return None


class _Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, name):
        """Decorates each function that has a shape in its signature. No bytecode is read or written."""
        tree = ast.parse(self.get_data(self.path), self.path)
        for function in ast.walk(tree):
            if isinstance(function, ast.FunctionDef) and _names_a_shape(function):
                decorator = ast.parse(_DECORATOR, mode="eval").body
                for node in ast.walk(decorator):
                    ast.copy_location(node, function)
                function.decorator_list.append(decorator)  # It goes innermost, under `jit` and `custom_vjp`.
        return compile(tree, self.path, "exec", dont_inherit=True)


def _names_a_shape(function):
    nodes = [*ast.walk(function.args), *(ast.walk(function.returns) if function.returns else ())]
    subscripted = {ast.unparse(node.value) for node in nodes if isinstance(node, ast.Subscript)}
    return any(hasattr(jaxtyping, name) for name in subscripted)
