"""Finds the user's own modules, which are all except the standard library, Rebec and installed packages."""

import ast
import functools
import importlib.util
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from rebec.core import storage
from rebec.pax import checkout
from rebec.resolving.user_code import importer

# Even in a checkout of their source, these packages are never the user's.
LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax", "fiddle", "grain", "numpy", "rebec")
_SCRIPTS = ("__main__", "__mp_main__")


class Module(NamedTuple):
    """A Python source file of the user's."""

    name: str
    file: Path  # The file whose code runs, which may be a copy.
    original: Path  # The file that the copy was made from, or else `file` itself.

    @property
    def path(self) -> str:
        """The file's path relative to `folder`, such as "lab/models.py"."""
        return str(self.original.relative_to(self.folder))

    @property
    def folder(self) -> Path:
        """The folder from which the original is imported, as `sys.path` would name it."""
        depth = self.name.count(".")
        if self.original.name == "__init__.py":
            depth += 1
        return self.original.parents[min(depth, len(self.original.parents) - 1)]

    @property
    def is_script(self) -> bool:
        return self.name in _SCRIPTS


def is_users(name: str, file: str) -> bool:
    """Returns whether the module with this name and file is the user's, and is not a script."""
    return name not in _SCRIPTS and _is_users_or_script(name, file)


def _is_users_or_script(name: str, file: str) -> bool:
    return name.split(".")[0] not in LIBRARIES and not file.startswith("<") and not storage.is_installed(file)


def loaded(name: str) -> Module | None:
    """Returns the user's module or script of this name if it has been imported from source, and otherwise None."""
    members = getattr(sys.modules.get(name), "__dict__", {})
    original = members.get("__file__")
    loader = members.get("__loader__")
    if not isinstance(original, str) or not _is_users_or_script(members.get("__name__", name), original):
        return None
    file = Path(loader.path if isinstance(loader, importer.Loader) else original).absolute()
    is_source = file.suffix.lower() == ".py" and file.is_file()
    return Module(members.get("__name__", name), file, Path(original).absolute()) if is_source else None


def locate(name: str) -> Module | None:
    """Returns the user's module of this name, imported or not, or None if there is none. It imports nothing."""
    if name in sys.modules:
        return loaded(name)
    top, *parts = name.split(".")
    if top in LIBRARIES or top in sys.stdlib_module_names or not all(map(str.isidentifier, [top, *parts])):
        return None
    for copy in importer.installed():
        if file := importer.file_in(copy.folder, name):
            return Module(name, file, copy.original_of(file))
    if checkout.is_paxs(name):
        file = checkout.find(name)
        return Module(name, file, file) if file and file.is_file() else None
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    candidates = [importer.file_in(Path(folder).parent, name) for folder in spec.submodule_search_locations or ()]
    if spec.origin and not parts:
        candidates.append(Path(spec.origin))
    file = next(filter(None, candidates), None)
    if file is None or file.suffix != ".py" or not is_users(name, str(file)):
        return None
    return Module(name, file.absolute(), file.absolute())


def with_imports(names: Iterable[str]) -> list[Module]:
    """Returns the user's modules among `names`, and all that they import, even in functions that have not run yet."""
    waiting = list(names)
    located: dict[str, Module | None] = {}
    for name in waiting:  # The list grows as imports are found.
        if name in located:
            continue
        module = located[name] = locate(name)
        waiting.append(name.rpartition(".")[0] or name)
        if module and not module.is_script:
            waiting += imported_in(parse(module.file.read_bytes()), module)
            waiting += _modules_of_members(name)
    return [module for module in located.values() if module and not module.is_script]


def _modules_of_members(name: str) -> Iterator[str]:
    """Yields the modules among a module's globals, which reveal imports by a computed name."""
    for value in list(getattr(sys.modules.get(name), "__dict__", {}).values()):
        if type(value) is type(sys):
            yield value.__name__


@functools.lru_cache(maxsize=256)
def parse(code: bytes) -> ast.Module:
    """Returns the code's syntax tree, which is empty if the code is invalid. Python reports that error on import."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def imported_in(tree: ast.AST, module: Module) -> Iterator[str]:
    """Yields the full name of everything that `tree`, a part of `module`, imports and that could be a module."""
    package = module.name if module.original.name == "__init__.py" else module.name.rpartition(".")[0]
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=origin, names=aliases, level=level):
                parents = package.rsplit(".", level - 1)[:1] if level else []
                base = ".".join(filter(None, [*parents, origin]))
                yield base
                yield from (f"{base}.{alias.name}" for alias in aliases)
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield package + name if name.startswith(".") else name
