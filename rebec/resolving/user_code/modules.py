"""The user's own modules: those that are neither Python's, nor Rebec's, nor installed."""

import ast
import functools
import importlib.util
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from rebec.core import storage
from rebec.resolving.user_code import importer

# Even in a checkout of their source, these are never the user's.
LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax", "fiddle", "grain", "numpy", "rebec")
_SCRIPTS = ("__main__", "__mp_main__")


class Module(NamedTuple):
    name: str
    file: Path  # The one whose code runs.
    original: Path  # The same, unless that is a copy.

    @property
    def path(self) -> str:
        """Where it lies under the folder from which it is imported."""
        return str(self.original.relative_to(self.folder))

    @property
    def folder(self) -> Path:
        depth = self.name.count(".") + (self.original.name == "__init__.py")
        return self.original.parents[min(depth, len(self.original.parents) - 1)]

    @property
    def is_script(self) -> bool:
        return self.name in _SCRIPTS


def is_users(name: str, file: str) -> bool:
    """Whether this is a module of the user's that can be imported."""
    return name not in _SCRIPTS and _is_users_or_script(name, file)


def _is_users_or_script(name: str, file: str) -> bool:
    return name.split(".")[0] not in LIBRARIES and not file.startswith("<") and not storage.is_installed(file)


def loaded(name: str) -> Module | None:
    """None unless it has been imported, and is a Python file of the user's. A script counts."""
    members = getattr(sys.modules.get(name), "__dict__", {})
    original, loader = members.get("__file__"), members.get("__loader__")
    if not isinstance(original, str) or not _is_users_or_script(members.get("__name__", name), original):
        return None
    file = Path(loader.path if isinstance(loader, importer.Loader) else original).absolute()
    is_source = file.suffix.lower() == ".py" and file.is_file()
    return Module(members.get("__name__", name), file, Path(original).absolute()) if is_source else None


def locate(name: str) -> Module | None:
    """The same for one that may not be imported yet. It imports nothing."""
    if name in sys.modules:
        return loaded(name)
    top, *parts = name.split(".")
    if top in LIBRARIES or top in sys.stdlib_module_names or not all(map(str.isidentifier, [top, *parts])):
        return None
    for copy in importer.installed():
        if file := importer.file_in(copy.folder, name):
            return Module(name, file, copy.original_of(file))
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    found = [importer.file_in(Path(folder).parent, name) for folder in spec.submodule_search_locations or ()]
    file = next(filter(None, found), Path(spec.origin) if spec.origin and not parts else None)
    is_source = file is not None and file.suffix == ".py" and is_users(name, str(file))
    return Module(name, file.absolute(), file.absolute()) if file and is_source else None


def with_imports(names: Iterable[str]) -> list[Module]:
    """These modules, and all of the user's that they import, also within functions that have not run yet."""
    waiting, found = list(names), dict[str, Module | None]()
    for name in waiting:
        if name in found:
            continue
        module = found[name] = locate(name)
        waiting.append(name.rpartition(".")[0] or name)
        if module and not module.is_script:
            waiting += imported_in(parse(module.file.read_bytes()), module)
            waiting += _modules_of_members(name)
    return [module for module in found.values() if module and not module.is_script]


def _modules_of_members(name: str) -> Iterator[str]:
    """They show imports by a computed name."""
    for value in list(getattr(sys.modules.get(name), "__dict__", {}).values()):
        if type(value) is type(sys):
            yield value.__name__


@functools.lru_cache(maxsize=256)
def parse(code: bytes) -> ast.Module:
    """Code with a mistake counts as empty. Python reports that mistake if it is ever imported."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def imported_in(tree: ast.AST, module: Module) -> Iterator[str]:
    """The full name of everything that this code imports, and that could be a module."""
    package = module.name if module.original.name == "__init__.py" else module.name.rpartition(".")[0]
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=origin, names=aliases, level=level):
                parents = package.rsplit(".", level - 1)[:1] if level else []
                yield (base := ".".join(filter(None, [*parents, origin])))
                yield from (f"{base}.{alias.name}" for alias in aliases)
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield package + name if name.startswith(".") else name
