"""Checksums of the user's code that a config leads to, by definition. Comments, docstrings and layout do not count."""

import ast
import collections
import contextlib
import dataclasses
import functools
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import fiddle as fdl

from rebec.core.classes import is_shipped
from rebec.core.config import config_fields
from rebec.resolving.user_code import kept_code, modules
from rebec.resolving.user_code.modules import Module
from rebec.runs import plain_values

_ITEMS_SEARCHED = 1000  # A longer list is data.
_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Root(NamedTuple):
    """A class or a function of the user's that a config holds."""

    module: str
    name: str  # Qualified.
    live: str  # What its file does not show: the numbers that it has captured and, in a notebook, its code.


def roots(value: Any) -> set[Root]:
    found, seen, waiting = set(), {}, [value]
    while waiting:
        if id(value := waiting.pop()) in seen:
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
                    found.add(Root(value.__module__, value.__qualname__, ""))
                if not is_shipped(value):  # A class that `type` made may claim any module.
                    waiting += [member for member in vars(value).values() if isinstance(member, types.FunctionType)]
            case types.FunctionType():
                captured, module = list(_captured(value)), value.__globals__.get("__name__", "")
                if _is_users(module) and value.__code__.co_filename != "<string>":  # Those are dataclasses' own.
                    live = repr([each for each in captured if isinstance(each, int | float)])
                    live += "" if modules.loaded(module) else str(plain_values.plain(value))
                    found.add(Root(module, value.__code__.co_qualname, live))
                waiting += [each for each in captured if callable(each)]
            case functools.partial():
                waiting += [value.func, value.args, value.keywords]
            case types.MethodType():
                waiting += [value.__self__, value.__func__]
            case _ if callable(value) or dataclasses.is_dataclass(value) or _is_users(type(value).__module__):
                members = getattr(value, "__dict__", {}).values()
                waiting += [type(value), *(each for each in members if callable(each) or isinstance(each, tuple))]
    return found


def _is_users(module: str) -> bool:
    is_notebook = module == "__main__" and not hasattr(sys.modules[module], "__file__")
    return is_notebook or modules.loaded(module) is not None


def _captured(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # A cell may be empty.
            yield cell.cell_contents


def checksums(found: Iterable[Root], locate: Callable[[str], Module | None] = modules.locate) -> dict[str, str]:
    """Of the roots, and of all that they refer to by name, in any of the user's modules."""
    search = _Search(functools.cache(locate))
    for root in found:
        search.add(root.module, root.name)
        if search.locate(root.module) or root.module == "__main__":
            search.texts[root.name].add(root.live)
    return {name: plain_values.checksum(repr(sorted(texts))) for name, texts in sorted(search.texts.items())}


def checksum_of_module(module: Module) -> str:
    return plain_values.checksum(plain_values.without_remarks(_tree(module.file.read_bytes())))


class _Search:
    def __init__(self, locate: Callable[[str], Module | None]) -> None:
        self.locate = locate
        self.texts: dict[str, set[str]] = collections.defaultdict(set)  # By name alone, since a file may be renamed.
        self._code = functools.cache(lambda module: module.file.read_bytes())
        self._seen: set[tuple[str, str]] = set()

    def add(self, module_name: str, name: str) -> None:
        waiting = [(module_name, name)]
        while waiting:
            if (entry := waiting.pop()) in self._seen or not (module := self.locate(entry[0])):
                continue
            self._seen.add(entry)
            for node in _definitions(self._code(module), entry[1]):
                self.texts[entry[1]].add(plain_values.without_remarks(node))
                waiting += self._references(module, node)

    def _references(self, module: Module, node: ast.AST) -> Iterator[tuple[str, str]]:
        """Errs toward more: any word of the code may name a member of any module that the code uses."""
        names, bindings = _free_names(node), _bindings(self._code(module))
        yield from ((module.name, name) for name in names)
        words = {each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute)}
        words |= {each.name for each in ast.walk(node) if isinstance(each, ast.alias)} | names
        statements = [node, *(each for name in (*names, "*") for each in bindings.get(name, ()) if _imports(each))]
        used = [name for each in statements for name in modules.imported_in(each, module)]
        used += [name.partition(".")[0] for name in used]
        for name in used:
            if self.locate(name) or self.locate(name.partition(".")[0]):
                yield from ((name, word) for word in words)
                used += [f"{name}.{word}" for word in words if self.locate(f"{name}.{word}")]


def _tree(code: bytes) -> ast.Module:
    """As in a run's copy, so that the two agree, and a new credential is no edit."""
    return modules.parse(kept_code.without_credentials(code)[0])


def _definitions(code: bytes, qualified_name: str) -> list[ast.AST]:
    first, *inner = qualified_name.replace(".<locals>", "").split(".")
    nodes: list[ast.AST] = [_tree(code)] if first.startswith("<") else list(_bindings(code).get(first, ()))
    for name in [first, *inner] if first.startswith("<") else inner:
        if name == "<lambda>":
            nodes = [each for node in nodes for each in _in_scope(node) if isinstance(each, ast.Lambda)]
        elif not name.startswith("<"):  # A comprehension is no scope here.
            definitions = (each for node in nodes for each in _in_scope(node))
            nodes = [each for each in definitions if isinstance(each, ast.stmt) and getattr(each, "name", "") == name]
    return nodes


@functools.lru_cache(maxsize=256)
def _bindings(code: bytes) -> dict[str, list[ast.stmt]]:
    """For each name of a module, the statements that give it its value or change that."""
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
    imported = {name for each in statements if _imports(each) for name in _bound(ast.Module([each], []))}
    for statement in statements:
        for name in _bound(ast.Module([statement], [])) | (_changed(statement) - imported):
            bindings[name].append(statement)
    return dict(bindings)


def _imports(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.alias) for node in _in_scope(ast.Module([statement], [])))


def _in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """What a node holds, down to the functions and classes within it but not into them."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _Function | ast.ClassDef):
            yield from _in_scope(child)


def _bound(scope: ast.AST) -> set[str]:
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
    """Such as `table` in `table["a"] = 1` and in `table.update(a=1)`."""
    names = set()
    for node in _in_scope(ast.Module([statement], [])):
        match node:
            case (
                ast.Attribute(value=base, ctx=ast.Store())
                | ast.Subscript(value=base, ctx=ast.Store())
                | ast.Expr(value=ast.Call(func=ast.Attribute(value=base)))
            ):
                names |= {each.id for each in ast.walk(base) if isinstance(each, ast.Name)}
    return names


def _free_names(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Name):
        return {node.id}
    names = set[str]().union(*map(_free_names, ast.iter_child_nodes(node)))
    if not isinstance(node, _Function):
        return names
    outer = {name for each in _in_scope(node) if isinstance(each, ast.Global) for name in each.names}
    imported = {each.asname or each.name for each in _in_scope(node) if isinstance(each, ast.alias)}
    return (names - (_bound(node) - outer - imported)) | _free_names(node.args)  # Defaults are read outside it.
