"""Imports from a copy of the user's code. Its modules keep the original's `__file__`, to find what lies beside that."""

import contextlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType


class Copy(importlib.abc.MetaPathFinder):
    """At the front of `sys.meta_path`, it also wins over an original that puts its own folder on `sys.path`."""

    def __init__(self, folder: Path, original: Path) -> None:
        self.folder, self.original = folder.absolute(), original

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path or [str(self.folder)])
        if name in sys.stdlib_module_names or not (spec and spec.origin and self.holds(spec.origin)):
            return None
        spec.loader = Loader(name, spec.origin)
        return spec

    def holds(self, file: str) -> bool:
        return file.endswith(".py") and Path(file).is_relative_to(self.folder)


class Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        for copy in (finder for finder in sys.meta_path if isinstance(finder, Copy) and finder.holds(self.path)):
            module.__file__ = str(copy.original / Path(self.path).relative_to(copy.folder))
        super().exec_module(module)


@contextlib.contextmanager
def isolated(copy: Copy) -> Iterator[None]:
    """Within it, the copy's modules stand in for any of the same name, so that two runs' copies never mix."""
    names = {entry.stem for entry in copy.folder.glob("*")} - set(sys.stdlib_module_names)

    def take_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in names}

    originals, path, writes = take_out(), list(sys.path), sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    sys.meta_path.insert(0, copy)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        take_out()
        sys.modules.update(originals)
        sys.meta_path.remove(copy)
        sys.path[:], sys.dont_write_bytecode = path, writes
