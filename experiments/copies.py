"""Imports from a copy of the user's code. Its modules keep the original's `__file__`, to find what lies beside that."""

import contextlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any


class Copy(importlib.abc.MetaPathFinder):
    """It also wins over an original that puts its own folder on `sys.path`."""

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

    def install(self) -> None:
        """What the copy lacks, such as a module that is imported late, comes from the original."""
        sys.meta_path.insert(0, self)
        sys.path.append(str(self.original))

    def holds(self, file: str) -> bool:
        return file.endswith(".py") and Path(file).is_relative_to(self.folder)


class Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str) -> None:
        super().__init__(name, path)
        copy = next((finder for finder in sys.meta_path if isinstance(finder, Copy) and finder.holds(path)), None)
        self._original = copy.original / Path(path).relative_to(copy.folder) if copy else Path(path)

    def exec_module(self, module: ModuleType) -> None:
        module.__file__ = str(self._original)
        if hasattr(module, "__path__"):
            module.__path__.append(str(self._original.parent))
        super().exec_module(module)

    def get_resource_reader(self, name: str | None = None) -> Any:
        return importlib.machinery.SourceFileLoader(self.name, str(self._original)).get_resource_reader(name)


@contextlib.contextmanager
def isolated(copy: Copy) -> Iterator[None]:
    """Within it, the copy's modules stand in for any of the same name, so that two runs' copies never mix."""
    names = {entry.stem for entry in copy.folder.glob("*")} - set(sys.stdlib_module_names)

    def take_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in names}

    originals, path, writes = take_out(), list(sys.path), sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    copy.install()
    importlib.invalidate_caches()
    try:
        yield
    finally:
        take_out()
        sys.modules.update(originals)
        sys.meta_path.remove(copy)
        sys.path[:], sys.dont_write_bytecode = path, writes
