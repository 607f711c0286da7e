"""Imports modules from a copy of the user's code.

Each module keeps the original's `__file__`, so that it finds the data files that lie beside the original.
"""

import contextlib
import importlib.abc
import importlib.machinery
import importlib.readers
import importlib.util
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType


class Copy(importlib.abc.MetaPathFinder):
    """An import finder for the copy in `folder`. It wins even over an original that adds its folder to `sys.path`.

    `original` is the experiment's folder. `folders` gives the folder of origin for each path that came from elsewhere.
    """

    def __init__(self, folder: Path, original: Path, folders: Mapping[str, str]) -> None:
        self.folder = folder.absolute()
        self.original = original
        self.folders = folders

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        file = None if name in sys.stdlib_module_names else file_in(self.folder, name)
        if file is None:
            return None
        return importlib.util.spec_from_file_location(name, file, loader=Loader(name, str(file)))

    def install(self) -> None:
        """Makes imports use the copy. What it lacks, such as a module that git ignores, comes from the originals."""
        sys.meta_path.insert(0, self)
        sys.path += dict.fromkeys([str(self.folder), str(self.original), *self.folders.values()])

    def original_of(self, file: Path) -> Path:
        """Returns the path that a file in the copy was copied from."""
        path = file.relative_to(self.folder)
        return Path(self.folders.get(str(path), self.original), path)


def installed() -> list[Copy]:
    """Returns the copies that imports currently use, the latest first."""
    return [finder for finder in sys.meta_path if isinstance(finder, Copy)]


def file_in(folder: Path, name: str) -> Path | None:
    """Returns the file under `folder` that holds the module or package `name`, or None."""
    path = folder.joinpath(*name.split("."))
    return next((file for file in (path / "__init__.py", path.with_name(f"{path.name}.py")) if file.is_file()), None)


class Loader(importlib.machinery.SourceFileLoader):
    """Executes a source file. If the file is in a copy, the module's `__file__` and resources are the original's."""

    def __init__(self, name: str, path: str) -> None:
        super().__init__(name, path)
        copy = next((finder for finder in installed() if Path(path).is_relative_to(finder.folder)), None)
        self._original = copy.original_of(Path(path)) if copy else Path(path)

    def exec_module(self, module: ModuleType) -> None:
        module.__file__ = str(self._original)
        if hasattr(module, "__path__"):
            module.__path__.append(str(self._original.parent))
        super().exec_module(module)

    def get_resource_reader(self, name: str | None = None) -> importlib.readers.FileReader:
        return importlib.machinery.SourceFileLoader(self.name, str(self._original)).get_resource_reader(name)


@contextlib.contextmanager
def isolated(copy: Copy) -> Iterator[None]:
    """Within the block, the copy's modules replace any of the same name, so that two runs' copies never mix."""
    names = {entry.stem for entry in copy.folder.glob("*")} - set(sys.stdlib_module_names)

    def take_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in names}

    originals = take_out()
    old_path = list(sys.path)
    old_dont_write = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    copy.install()
    importlib.invalidate_caches()
    try:
        yield
    finally:
        take_out()
        sys.modules.update(originals)
        sys.meta_path.remove(copy)
        sys.path[:] = old_path
        sys.dont_write_bytecode = old_dont_write
