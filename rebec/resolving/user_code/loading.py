"""Imports the user's modules and files, and blames their exceptions on their lines."""

import contextlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

from rebec.core.errors import ConfigError, did_you_mean
from rebec.pax import checkout
from rebec.resolving.user_code import importer, modules


@contextlib.contextmanager
def blaming_users_code() -> Iterator[None]:
    """Turns an exception from the user's code into a short `ConfigError` that gives the file and the line."""
    try:
        yield
    except SyntaxError as error:
        where = f"{error.filename}, line {error.lineno}" if error.filename else "Save the experiment's code as UTF-8"
        raise ConfigError(f"{where}: {error.msg}.") from error
    except Exception as error:
        frames = [
            (frame.f_code.co_filename, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if modules.is_users(frame.f_globals.get("__name__", ""), frame.f_code.co_filename)
        ]
        if not frames:
            raise
        cause = str(error) if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}".rstrip(": ")
        file, line = frames[-1]
        raise ConfigError(f"{cause} ({file}, line {line})") from error


def _is_imported_from(name: str, file: Path) -> bool:
    module = modules.loaded(name)
    return module is not None and module.file == file


def import_all(names: Iterable[str]) -> None:
    with blaming_users_code():
        for name in names:
            importlib.import_module(name)


def _search_first(folder: Path) -> None:
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    checkout.forget_hidden_aliases()


def import_module(name: str, *folders: Path) -> ModuleType | None:
    """Imports a module, looking in `folders` first, from the last. Returns None if there is no such module."""
    if not all(part.isidentifier() for part in name.split(".")):
        return None
    for folder in folders:
        _search_first(folder)
    if name in sys.modules and not modules.loaded(name):  # A library has the name, as NVIDIA's has that of nvidia.py.
        for file in filter(Path.is_file, (folder / f"{name}.py" for folder in reversed(folders))):
            return _execute(file, reuse=True)
    with blaming_users_code():
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):  # The module exists, but an import within it failed.
                raise
    return None


def import_file(file: Path, reuse: bool = False) -> ModuleType:
    """Executes the file as a module. With `reuse`, a file that has been imported is not executed again."""
    if not file.is_file():
        advice = did_you_mean(file.name, [other.name for other in file.parent.glob("*.py")])
        raise ConfigError(f"There is no file {file}.{advice}")
    return _import_from_package(file) or _execute(file, reuse)


def _import_from_package(file: Path) -> ModuleType | None:
    """Imports a file by its full name, which its relative imports need. Returns None if no such name leads to it."""
    root = file.parent
    while (root / "__init__.py").exists():
        root = root.parent
    if (pax_root := checkout.root_of(file)) and checkout.find(_name_in(pax_root, file), [pax_root]):
        root = pax_root  # Pax's folders need no __init__.py.
    name = _name_in(root, file)
    if root == file.parent or (checkout.is_paxs(name) and not checkout.find(name, [root])):
        return None
    module = import_module(name, root)
    members = vars(module) if module else {}
    sources = [members.get("__file__"), getattr(members.get("__spec__"), "origin", None)]  # They differ in a copy.
    is_the_file = "__file__" in members and file.resolve() in [Path(path).resolve() for path in sources if path]
    return module if is_the_file else None


def _name_in(root: Path, file: Path) -> str:
    return ".".join(file.relative_to(root).with_suffix("").parts)


def _execute(file: Path, reuse: bool) -> ModuleType:
    """Executes the file as a module outside any package."""
    name = file.stem.replace(".", "_")
    is_taken = name in sys.modules and not _is_imported_from(name, file)
    if name in sys.stdlib_module_names or is_taken:
        name = f"{name}_experiment"
    if reuse and _is_imported_from(name, file):
        return sys.modules[name]
    sys.modules.pop(name, None)  # `modules_of` relies on the module's own imports following it in `sys.modules`.
    loader = importer.Loader(name, str(file))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _search_first(file.parent)
    with blaming_users_code():
        loader.exec_module(module)
    return module


def spec_of(module: str, member: str) -> str:
    """Returns the text that names a member of an imported module, also in a copy of the user's code."""
    source = modules.loaded(module)
    # In a checkout of Pax, the dotted name is also that of Rebec's own module.
    file = source.path if source and checkout.is_paxs(module) else single_file(module)
    return f"{file}:{member}" if file else f"{module}.{member}"


def single_file(module: str) -> str | None:
    """Returns the file name of a user's module that lies outside any package, and None for any other module."""
    source = modules.loaded(module)
    return source.path if source and "/" not in source.path else None
