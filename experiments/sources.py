"""Users' code: finding an experiment by name, and copying what defines it so that a run can do without the original."""

import contextlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from rebec.experiments import copies, open_models, registry
from rebec.experiments.base import BaseExperiment
from rebec.experiments.knobs import is_shipped
from rebec.layers.errors import ConfigError, did_you_mean
from rebec.trainer import hub, storage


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
            if _is_users(frame.f_globals.get("__name__", ""), frame.f_code.co_filename)
        ]
        if not frames:
            raise
        cause = str(error) if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}".rstrip(": ")
        raise ConfigError(f"{cause} ({frames[-1][0]}, line {frames[-1][1]})") from error


def find(spec: str, folder: Path | None = None) -> type[BaseExperiment]:
    """`spec` is a registered name, `module.Class`, `file.py:Class` or `hf:NAME`. Code is looked for in `folder`."""
    if spec.startswith(hub.PREFIX):
        return open_models.open_model(spec)
    folder = (folder or Path.cwd()).absolute()
    file, has_file, name = spec.rpartition(":")
    if has_file or spec.lower().endswith(".py"):
        return _member(_import_file(folder / Path(file or spec).expanduser()), name if has_file else "")
    module_name, _, name = spec.rpartition(".")
    if not module_name or not (module := _import_module(module_name, folder)):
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


def importable_as(cls: type) -> str | None:
    """What `find` takes to find this class in a copy of its sources; None for a class of a notebook or a function."""
    module = sys.modules.get(cls.__module__)
    if cls.__module__ == "__main__" or getattr(module, cls.__name__, None) is not cls:
        return None
    if is_shipped(cls) and cls in registry.get_all().values():  # By its public name.
        return f"rebec.experiments.{cls.__name__}"
    file = Path(_source_file(module) or "")
    is_single_file = "." not in cls.__module__ and file.name != "__init__.py" and _is_users(cls.__module__, str(file))
    return f"{file.name}:{cls.__name__}" if is_single_file else f"{cls.__module__}.{cls.__name__}"


def folder_of(cls: type) -> Path | None:
    """The folder from which the user's module or package was imported; None for an installed one."""
    return _root(cls, _source_file(sys.modules.get(cls.__module__)))


def original_folder_of(cls: type) -> Path | None:
    """The same, but for a class of a copy, the folder that was copied."""
    return _root(cls, getattr(sys.modules.get(cls.__module__), "__file__", None))


def _root(cls: type, file: str | None) -> Path | None:
    if not file or not _is_users(cls.__module__, file):
        return None
    return Path(file).absolute().parents[cls.__module__.count(".") + (Path(file).name == "__init__.py")]


def collect(cls: type) -> dict[str, bytes]:
    """The user's modules that have been imported from beside this class, by relative path."""
    root = folder_of(cls)
    files = {name: _source_file(module) for name, module in list(sys.modules.items())}
    paths = [Path(file).absolute() for name, file in files.items() if file and _is_users(name, file)]
    return {str(p.relative_to(root)): p.read_bytes() for p in paths if root and p.is_relative_to(root) and p.is_file()}


def _source_file(module: ModuleType | None) -> str | None:
    """The file whose code it ran. For a module of a copy, that is not its `__file__`."""
    members = vars(module) if module else {}
    return loader.path if isinstance(loader := members.get("__loader__"), copies.Loader) else members.get("__file__")


def _is_users(module_name: str, file: str) -> bool:
    if module_name.split(".")[0] in ("rebec", "__main__", "__mp_main__") or file.startswith("<"):
        return False
    return not storage.is_installed(file)


def _search_first(folder: Path) -> None:
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]


def _import_module(name: str, folder: Path) -> ModuleType | None:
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


def _import_file(file: Path) -> Any:
    if not file.is_file():
        advice = did_you_mean(file.name, [other.name for other in file.parent.glob("*.py")])
        raise ConfigError(f"There is no file {file}.{advice}")
    root = file.parent
    while (root / "__init__.py").exists():
        root = root.parent
    if root != file.parent and (module := _import_module(".".join(file.relative_to(root).with_suffix("").parts), root)):
        return module
    name = file.stem.replace(".", "_")
    if name in sys.stdlib_module_names or (name in sys.modules and _source_file(sys.modules[name]) != str(file)):
        name = f"{name}_experiment"
    spec = importlib.util.spec_from_loader(name, loader := copies.Loader(name, str(file)))
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _search_first(file.parent)
    with blaming_users_code():
        loader.exec_module(module)
    return module


def _member(module: ModuleType, name: str) -> type[BaseExperiment]:
    members = {n: x for n, x in vars(module).items() if inspect.isclass(x) and issubclass(x, BaseExperiment)}
    if name in members:
        return members[name]
    own = [n for n, cls in members.items() if cls.__module__ == module.__name__]
    where = getattr(module, "__file__", module.__name__)
    advice = did_you_mean(name, members) or f" Its experiments: {', '.join(own) or 'none'}."
    raise ConfigError(
        f"{where} has no experiment {name}.{advice}" if name else f"Name a class, as {where}:Class.{advice}"
    )
