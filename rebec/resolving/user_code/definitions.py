"""Computes a checksum for each of the user's classes, functions and globals that a config depends on.

Comments, docstrings and layout do not affect the checksums.
"""

import ast
import collections
import contextlib
import dataclasses
import functools
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import fiddle as fdl

from rebec.core.classes import is_shipped
from rebec.core.config_trees import config_fields
from rebec.resolving.user_code import kept_code, modules
from rebec.resolving.user_code.modules import Module
from rebec.runs import plain_values

_ITEMS_SEARCHED = 1000  # Only so many items of a collection are searched, since a longer one is data.
_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Root(NamedTuple):
    """A class or a function of the user's that a config holds."""

    module: str
    name: str  # The qualified name, such as "Model.__call__".
    live: str  # What the source file does not show: the captured numbers and, in a notebook, its code.


def roots(value: object) -> set[Root]:
    """Returns the user's classes and functions that `value` holds at any depth."""
    result = set()
    seen = {}  # Keeping the objects alive stops their ids from being reused.
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        match value:
            case fdl.Buildable():
                waiting += [fdl.get_callable(value), *config_fields(value).values()]
            case list() | tuple() | dict():
                waiting += itertools.islice(value.values() if isinstance(value, dict) else value, _ITEMS_SEARCHED)
            case type():
                waiting += value.__bases__
                if _is_users(value.__module__):
                    result.add(Root(value.__module__, value.__qualname__, ""))
                if not is_shipped(value):  # A class that `type` made may claim any module.
                    waiting += [member for member in vars(value).values() if isinstance(member, types.FunctionType)]
            case types.FunctionType():
                if root := _root_of_function(value):
                    result.add(root)
                    if value.__code__.co_name == "<lambda>":  # Its name also fits the other lambdas in its scope.
                        result.add(Root(root.module, f"{root.name}.body", plain_values.body_of_lambda(value)))
                waiting += filter(callable, _captured(value))
            case functools.partial():
                waiting += [value.func, value.args, value.keywords]
            case types.MethodType():
                waiting += [value.__self__, value.__func__]
            case _ if callable(value) or dataclasses.is_dataclass(value) or _is_users(type(value).__module__):
                members = getattr(value, "__dict__", {}).values()
                waiting += [type(value), *(item for item in members if callable(item) or isinstance(item, tuple))]
    return result


def _root_of_function(function: types.FunctionType) -> Root | None:
    module = function.__globals__.get("__name__", "")
    is_generated = function.__code__.co_filename == "<string>"  # `dataclasses` generates such methods.
    if is_generated or not _is_users(module):
        return None
    live = repr([value for value in _captured(function) if isinstance(value, int | float)])
    if not modules.loaded(module):
        live += str(plain_values.plain(function))
    return Root(module, function.__code__.co_qualname, live)


def _is_users(module: str) -> bool:
    is_notebook = module == "__main__" and not hasattr(sys.modules[module], "__file__")
    return is_notebook or modules.loaded(module) is not None


def _captured(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # A cell may be empty.
            yield cell.cell_contents


def checksums(start_from: Iterable[Root], locate: Callable[[str], Module | None] = modules.locate) -> dict[str, str]:
    """Returns checksums, by name, of the definitions in `start_from` and all the user's code that they use.

    `locate` finds a module's source by its name.
    """
    search = _Search(functools.cache(locate))
    for root in start_from:
        search.add(root.module, root.name)
        if search.locate(root.module) or root.module == "__main__":
            search.texts[root.name].add(root.live)
    return {name: plain_values.checksum(repr(sorted(texts))) for name, texts in sorted(search.texts.items())}


def checksum_of_module(module: Module) -> str:
    """Returns a checksum of all of a module's code."""
    return plain_values.checksum(plain_values.normalized_code(_tree(module.file.read_bytes())))


class _Search:
    """Collects the code of definitions, following the names that each refers to."""

    def __init__(self, locate: Callable[[str], Module | None]) -> None:
        self.locate = locate
        # The code of each definition. The key leaves out the module, since a file may be renamed.
        self.texts: dict[str, set[str]] = collections.defaultdict(set)
        self._code = functools.cache(lambda module: module.file.read_bytes())
        self._seen: set[tuple[str, str]] = set()

    def add(self, module_name: str, name: str) -> None:
        waiting = [(module_name, name)]
        while waiting:
            entry = waiting.pop()
            module_name, name = entry
            module = None if entry in self._seen else self.locate(module_name)
            if module is None:
                continue
            self._seen.add(entry)
            for node in _definitions(self._code(module), name):
                self.texts[name].add(plain_values.normalized_code(node))
                waiting += self._references(module, node)

    def _references(self, module: Module, node: ast.AST) -> Iterator[tuple[str, str]]:
        """Yields the module and the name of each definition that `node` may refer to.

        It errs toward too many: any word of the code may name a member of any module that the code uses.
        """
        names = _free_names(node)
        yield from ((module.name, name) for name in names)
        words = set(names)
        for child in ast.walk(node):
            if isinstance(child, ast.Attribute):
                words.add(child.attr)
            elif isinstance(child, ast.alias):
                words.add(child.name)
        bindings = _bindings(self._code(module))
        used = list(modules.imported_in(node, module))
        for name in (*names, "*"):
            for statement in filter(_imports, bindings.get(name, ())):
                used += modules.imported_in(statement, module)
        used += [name.partition(".")[0] for name in used]
        for name in used:  # The list grows as submodules are found.
            if self.locate(name) or self.locate(name.partition(".")[0]):
                yield from ((name, word) for word in words)
                used += [f"{name}.{word}" for word in words if self.locate(f"{name}.{word}")]


def _tree(code: bytes) -> ast.Module:
    """Parses the code with its credentials taken out, as in a run's copy, so that the two have equal checksums."""
    return modules.parse(kept_code.without_credentials(code)[0])


def _definitions(code: bytes, qualified_name: str) -> list[ast.AST]:
    """Returns the nodes that define a qualified name in a module's code. A name may be defined more than once."""
    names = qualified_name.replace(".<locals>", "").split(".")
    nodes: list[ast.AST] = [_tree(code)]
    if not names[0].startswith("<"):  # Only a lambda or a comprehension has no name in the module.
        nodes = list(_bindings(code).get(names.pop(0), ()))
    for name in names:
        children = [child for node in nodes for child in _in_scope(node)]
        if name == "<lambda>":
            nodes = [child for child in children if isinstance(child, ast.Lambda)]
        elif not name.startswith("<"):  # A comprehension is skipped, since `_in_scope` looks into it.
            nodes = [child for child in children if isinstance(child, ast.stmt) and getattr(child, "name", "") == name]
    return nodes


@functools.lru_cache(maxsize=256)
def _bindings(code: bytes) -> dict[str, list[ast.stmt]]:
    """Returns, for each global name in a module's code, the statements that assign or modify it."""
    statements: list[ast.stmt] = []
    for statement in _tree(code).body:
        match statement:
            case ast.Import(names=aliases):
                statements += [ast.Import([alias]) for alias in aliases]
            case ast.ImportFrom(module=origin, names=aliases, level=level):
                statements += [ast.ImportFrom(origin, [alias], level) for alias in aliases]
            case ast.If(test=ast.Compare(left=ast.Name(id="__name__")), body=body):
                statements += body
            case _:
                statements.append(statement)
    bindings = collections.defaultdict(list)
    imported: set[str] = set()
    for statement in filter(_imports, statements):
        imported |= _bound(ast.Module([statement], []))
    for statement in statements:
        for name in _bound(ast.Module([statement], [])) | (_changed(statement) - imported):
            bindings[name].append(statement)
    return dict(bindings)


def _imports(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.alias) for node in _in_scope(ast.Module([statement], [])))


def _in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Yields a node's descendants, including nested functions and classes but not their contents."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _Function | ast.ClassDef):
            yield from _in_scope(child)


def _bound(scope: ast.AST) -> set[str]:
    """Returns the names that are assigned, defined or imported in a scope."""
    names = set()
    for node in _in_scope(scope):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                names.add(name)
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.alias(name=name, asname=alias):
                names.add(alias or name.partition(".")[0])
    return names


def _changed(statement: ast.stmt) -> set[str]:
    """Returns the names that a statement modifies, such as `table` in `table["a"] = 1` or `table.update(a=1)`."""
    names = set()
    for node in _in_scope(ast.Module([statement], [])):
        match node:
            case (
                ast.Attribute(value=base, ctx=ast.Store())
                | ast.Subscript(value=base, ctx=ast.Store())
                | ast.Expr(value=ast.Call(func=ast.Attribute(value=base)))
            ):
                names |= {part.id for part in ast.walk(base) if isinstance(part, ast.Name)}
    return names


def _free_names(node: ast.AST) -> set[str]:
    """Returns the names that a node takes from its enclosing scopes."""
    if isinstance(node, ast.Name):
        return {node.id}
    names = set[str]().union(*map(_free_names, ast.iter_child_nodes(node)))
    if not isinstance(node, _Function):
        return names
    declared_global = {name for child in _in_scope(node) if isinstance(child, ast.Global) for name in child.names}
    imported = {child.asname or child.name for child in _in_scope(node) if isinstance(child, ast.alias)}
    local = _bound(node) - declared_global - imported
    return (names - local) | _free_names(node.args)  # Defaults are evaluated outside the function.
