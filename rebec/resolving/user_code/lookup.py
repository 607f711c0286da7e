"""Users' code: finding an experiment by name, and copying what defines it so that a run can do without the original."""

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
    """Turns an error in the user's experiment into a short one that gives the line."""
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
        raise ConfigError(f"{cause} ({frames[-1][0]}, line {frames[-1][1]})") from error


def find(spec: str, folder: Path | None = None) -> type[BaseExperiment]:
    """`spec` is a registered name, `module.Class`, `file.py:Class` or `hf:NAME`. Code is looked for in `folder`."""
    if spec.startswith(hub.PREFIX):
        return open_model(spec)
    folder = (folder or Path.cwd()).absolute()
    file, has_file, name = spec.rpartition(":")
    if has_file or spec.lower().endswith(".py"):
        return _member(import_file(folder / Path(file or spec).expanduser()), name if has_file else "")
    module_name, _, name = spec.rpartition(".")
    if not module_name or not (module := import_module(module_name, folder)):
        if cls := registry.get(spec):
            return cls
        advice = did_you_mean(name, [cls.__name__ for cls in registry.get_all().values()])
        missing = f", and no module {module_name} is in {folder} or installed" if module_name else ""
        raise ConfigError(
            f"No experiment is named {spec}{missing}.{advice} "
            "`rebec list` shows the names; give your own as file.py:Class, an open model as hf:NAME, or a run in "
            "--job_log_dir."
        )
    return _member(module, name)


def find_shipped(spec: str) -> type[BaseExperiment] | None:
    """The class, if `spec` names one of Rebec's. It imports nothing and leaves `sys.path` alone."""
    module, _, name = spec.rpartition(".")
    is_rebecs = f"{module}.".startswith("rebec.experiments.") and module in sys.modules
    return _experiments_in(sys.modules[module]).get(name) if is_rebecs else None


def importable_as(cls: type) -> str | None:
    """What `find` takes to find this class in a copy of its sources; None if no module has a name for it."""
    if is_shipped(cls) and cls in registry.get_all().values():  # By its public name.
        return f"rebec.experiments.{cls.__name__}"
    if not (home := _home(cls)):
        return None
    module = modules.loaded(home.module)
    is_single_file = module is not None and "/" not in module.path
    return f"{module.path}:{home.name}" if module and is_single_file else f"{home.module}.{home.name}"


class _Home(NamedTuple):
    module: str
    name: str


def _home(cls: type) -> _Home | None:
    """A class that a function made may have another name than its own, and have it in another module."""
    if cls.__module__ != "__main__" and getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls:
        return _Home(cls.__module__, cls.__name__)
    if is_shipped(cls):
        return None
    for name in [cls.__module__, *reversed(sys.modules)]:
        if (module := modules.loaded(name)) and not module.is_script:
            for attribute, value in _experiments_in(sys.modules[name]).items():
                if value is cls:
                    return _Home(name, attribute)
    return None


def module_of(cls: type) -> modules.Module | None:
    """The user's module in which `find` finds this class; None for an installed one."""
    return modules.loaded(home.module) if (home := _home(cls)) else None


def modules_of(cls: type, others: Iterable[str] = ()) -> list[modules.Module]:
    """All of the user's modules that this class, its bases and the `others` may need. Its own comes first."""
    names = [*others, *(base.__module__ for base in cls.__mro__)]
    if own := module_of(cls):
        # No reading of the code finds an import by a computed name, so these count too.
        imported = list(sys.modules)
        later = imported[imported.index(own.name) :] if own.name in imported else []
        beside = (name for name in imported if (x := modules.loaded(name)) and x.original.is_relative_to(own.folder))
        names = [own.name, *names, *beside, *filter(modules.loaded, later)]
    return modules.with_imports(names)


def import_all(names: Iterable[str]) -> None:
    with blaming_users_code():
        for name in names:
            importlib.import_module(name)


def _search_first(folder: Path) -> None:
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]


def import_module(name: str, folder: Path) -> ModuleType | None:
    """Looks in `folder` first. Returns None if there is no such module."""
    if not all(part.isidentifier() for part in name.split(".")):
        return None
    _search_first(folder)
    with blaming_users_code():
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):  # The module exists, and lacks something of its own.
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
    if root != file.parent and (module := import_module(".".join(file.relative_to(root).with_suffix("").parts), root)):
        return module
    name = file.stem.replace(".", "_")
    is_taken = name in sys.modules and not ((same := modules.loaded(name)) and same.file == file)
    if name in sys.stdlib_module_names or is_taken:
        name = f"{name}_experiment"
    if reuse and (same := modules.loaded(name)) and same.file == file:
        return sys.modules[name]
    sys.modules.pop(name, None)  # So that it comes last, and whatever follows it was imported since.
    spec = importlib.util.spec_from_loader(name, loader := importer.Loader(name, str(file)))
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _search_first(file.parent)
    with blaming_users_code():
        loader.exec_module(module)
    return module


def _experiments_in(module: ModuleType) -> dict[str, type[BaseExperiment]]:
    """Also those that it has only registered, as in a loop."""
    registered = {cls.__name__: cls for cls in registry.get_all().values() if cls.__module__ == module.__name__}
    return {
        n: x for n, x in (registered | vars(module)).items() if inspect.isclass(x) and issubclass(x, BaseExperiment)
    }


def _member(module: ModuleType, name: str) -> type[BaseExperiment]:
    members = _experiments_in(module)
    if name in members:
        return members[name]
    own = [n for n, cls in members.items() if cls.__module__ == module.__name__]
    # In a copy of the code, `__file__` names the original, which is not the file that was read.
    where = getattr(module.__spec__, "origin", None) or module.__name__
    advice = did_you_mean(name, members) or f" Its experiments: {', '.join(own) or 'none'}."
    raise ConfigError(
        f"{where} has no experiment {name}.{advice}" if name else f"Name a class, as {where}:Class.{advice}"
    )
