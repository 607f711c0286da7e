"""Finds an experiment's class by name, and the user's modules that a copy of the class needs."""

import contextlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from rebec.core import hub
from rebec.core.classes import is_shipped
from rebec.core.errors import ConfigError, did_you_mean
from rebec.experiments import registry
from rebec.experiments.base import BaseExperiment
from rebec.experiments.open_models.importing import open_model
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


def find(spec: str, folder: Path | None = None) -> type[BaseExperiment]:
    """Returns the class that `spec` names: a registered name, `module.Class`, `file.py:Class` or `hf:NAME`.

    Files and modules are looked for in `folder`, which is the working directory by default.
    """
    if spec.startswith(hub.PREFIX):
        return open_model(spec)
    folder = (folder or Path.cwd()).absolute()
    file, has_file, name = spec.rpartition(":")
    if has_file or spec.lower().endswith(".py"):
        return _member(import_file(folder / Path(file or spec).expanduser()), name if has_file else "")
    module_name, _, name = spec.rpartition(".")
    module = import_module(module_name, folder) if module_name else None
    if module:
        return _member(module, name)
    if cls := registry.get(spec):
        return cls
    advice = did_you_mean(name, [cls.__name__ for cls in registry.get_all().values()])
    missing = f", and no module {module_name} is in {folder} or installed" if module_name else ""
    raise ConfigError(
        f"No experiment is named {spec}{missing}.{advice} "
        "`rebec list` shows the names; give your own as file.py:Class, an open model as hf:NAME, or a run in "
        "--job_log_dir."
    )


def find_shipped(spec: str) -> type[BaseExperiment] | None:
    """Returns the class if `spec` names one of Rebec's own, or None. It imports nothing and leaves `sys.path` alone."""
    module, _, name = spec.rpartition(".")
    is_rebecs = f"{module}.".startswith("rebec.experiments.") and module in sys.modules
    return _experiments_in(sys.modules[module]).get(name) if is_rebecs else None


def importable_as(cls: type) -> str | None:
    """Returns the spec by which `find` finds `cls` in a copy of its code, or None if no module has a name for it."""
    if is_shipped(cls) and cls in registry.get_all().values():  # Rebec's own classes go by their public names.
        return f"rebec.experiments.{cls.__name__}"
    home = _home(cls)
    if home is None:
        return None
    module = modules.loaded(home.module)
    if module and "/" not in module.path:  # The module is a single file, outside any package.
        return f"{module.path}:{home.name}"
    return f"{home.module}.{home.name}"


class _Home(NamedTuple):
    module: str
    name: str


def _home(cls: type) -> _Home | None:
    """Returns the module and the name under which `cls` can be imported, or None.

    A class that a function made may be bound to another name than its own, and in another module.
    """
    if cls.__module__ != "__main__" and getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls:
        return _Home(cls.__module__, cls.__name__)
    if is_shipped(cls):
        return None
    for name in [cls.__module__, *reversed(sys.modules)]:
        module = modules.loaded(name)
        if module and not module.is_script:
            for attribute, value in _experiments_in(sys.modules[name]).items():
                if value is cls:
                    return _Home(name, attribute)
    return None


def module_of(cls: type) -> modules.Module | None:
    """Returns the user's module in which `find` finds `cls`, or None if the class is installed or has no module."""
    home = _home(cls)
    return modules.loaded(home.module) if home else None


def modules_of(cls: type, others: Iterable[str] = ()) -> list[modules.Module]:
    """Returns the user's modules that `cls`, its bases and the modules in `others` may need, with the class's first."""
    names = [*others, *(base.__module__ for base in cls.__mro__)]
    if home := module_of(cls):
        # Reading the code cannot find an import by a computed name. So the modules that were imported from the same
        # folder, or after the class's own, count too.
        imported = list(sys.modules)
        later = imported[imported.index(home.name) :] if home.name in imported else []
        beside = [name for name in imported if _lies_in(name, home.folder)]
        names = [home.name, *names, *beside, *filter(modules.loaded, later)]
    return modules.with_imports(names)


def _lies_in(name: str, folder: Path) -> bool:
    module = modules.loaded(name)
    return module is not None and module.original.is_relative_to(folder)


def _is_imported_from(name: str, file: Path) -> bool:
    module = modules.loaded(name)
    return module is not None and module.file == file


def import_all(names: Iterable[str]) -> None:
    with blaming_users_code():
        for name in names:
            importlib.import_module(name)


def _search_first(folder: Path) -> None:
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]


def import_module(name: str, folder: Path) -> ModuleType | None:
    """Imports a module, looking in `folder` first. Returns None if there is no such module."""
    if not all(part.isidentifier() for part in name.split(".")):
        return None
    _search_first(folder)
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
    root = file.parent
    while (root / "__init__.py").exists():
        root = root.parent
    if root != file.parent:  # The file is in a package, so its relative imports need its full name.
        full_name = ".".join(file.relative_to(root).with_suffix("").parts)
        if module := import_module(full_name, root):
            return module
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


def _experiments_in(module: ModuleType) -> dict[str, type[BaseExperiment]]:
    """Returns a module's experiments by name, including any that it registers without a variable, as in a loop."""
    registered = {cls.__name__: cls for cls in registry.get_all().values() if cls.__module__ == module.__name__}
    members = registered | vars(module)
    return {name: cls for name, cls in members.items() if inspect.isclass(cls) and issubclass(cls, BaseExperiment)}


def _member(module: ModuleType, name: str) -> type[BaseExperiment]:
    members = _experiments_in(module)
    if name in members:
        return members[name]
    defined_here = [member for member, cls in members.items() if cls.__module__ == module.__name__]
    # In a copy of the code, `__file__` names the original, which is not the file that was read.
    where = getattr(module.__spec__, "origin", None) or module.__name__
    advice = did_you_mean(name, members) or f" Its experiments: {', '.join(defined_here) or 'none'}."
    if not name:
        raise ConfigError(f"Name a class, as {where}:Class.{advice}")
    raise ConfigError(f"{where} has no experiment {name}.{advice}")
