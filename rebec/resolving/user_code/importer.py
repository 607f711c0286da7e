"""Imports from a copy of the user's code. Its modules keep the original's `__file__`, to find what lies beside that."""

import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any


class Copy(importlib.abc.MetaPathFinder):
    """It also wins over an original that puts its own folder on `sys.path`.

    `original` is the experiment's folder. For each path in the copy, `folders` may name another that it came from.
    """

    def __init__(self, folder: Path, original: Path, folders: Mapping[str, str]) -> None:
        self.folder, self.original, self.folders = folder.absolute(), original, folders

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name in sys.stdlib_module_names or not (file := file_in(self.folder, name)):
            return None
        return importlib.util.spec_from_file_location(name, file, loader=Loader(name, str(file)))

    def install(self) -> None:
        """What the copy lacks, such as a module that git ignores, comes from the originals."""
        sys.meta_path.insert(0, self)
        sys.path += dict.fromkeys([str(self.folder), str(self.original), *self.folders.values()])

    def original_of(self, file: Path) -> Path:
        path = file.relative_to(self.folder)
        return Path(self.folders.get(str(path), self.original), path)


def installed() -> list[Copy]:
    return [finder for finder in sys.meta_path if isinstance(finder, Copy)]


def file_in(folder: Path, name: str) -> Path | None:
    """The file under this folder that holds the module or package of that name."""
    path = folder.joinpath(*name.split("."))
    return next((file for file in (path / "__init__.py", path.with_name(f"{path.name}.py")) if file.is_file()), None)


class Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str) -> None:
        super().__init__(name, path)
        copy = next((each for each in installed() if Path(path).is_relative_to(each.folder)), None)
        self._original = copy.original_of(Path(path)) if copy else Path(path)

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
