"""Finds an experiment's class by name, and the user's modules that a copy of the class needs."""

import inspect
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from rebec.core import hub
from rebec.core.classes import is_shipped
from rebec.core.errors import ConfigError, did_you_mean
from rebec.experiments import registry
from rebec.experiments.base import BaseExperiment
from rebec.experiments.open_models.experiment import open_model
from rebec.pax import checkout, params
from rebec.resolving.user_code import factories, lab, loading, modules, project, serialized
from rebec.resolving.user_code.factories import Origin
from rebec.resolving.user_code.loading import blaming_users_code

_CALL = re.compile(r"(?P<name>(.+?\.py:)?[\w.]+)(?P<arguments>\(.*\))", re.DOTALL)
_IN_A_COPY = "To run a class that Rebec lacks, name it in a copy of Pax's file, as file.py:Class."


def find(spec: str, copy: Path | None = None) -> type[BaseExperiment]:
    """Returns the class that `spec` names: a registered name, `module.Class`, `file.py:Class` or `hf:NAME`.

    A function that gives an experiment may stand for the class, and either may be followed by literal arguments.
    `copy` is the folder of a copy of the user's code. Without one, the working directory and its project are searched.
    """
    if spec.startswith(hub.PREFIX):
        return open_model(spec)
    if spec.startswith(serialized.PREFIX):
        return _saved(spec, copy)
    call = _CALL.fullmatch(spec)
    spec, arguments = (call["name"], call["arguments"]) if call else (spec, "")
    home, found = _find_member(spec, copy)
    if isinstance(found, type) and issubclass(found, BaseExperiment) and not arguments:
        return found
    with blaming_users_code():
        made = factories.call(found, home.name + arguments)
        origin = Origin(loading.spec_of(home.module, home.name + arguments), [home.module])
        return factories.as_class(made, home.name, origin)


class _Home(NamedTuple):
    module: str
    name: str


def _find_member(spec: str, copy: Path | None) -> tuple[_Home, Any]:
    folder = (copy or Path.cwd()).absolute()
    file, has_file, name = spec.rpartition(":")
    module: ModuleType | None
    if has_file or spec.lower().endswith(".py"):
        module = loading.import_file(folder / Path(file or spec).expanduser(), reuse=bool(lab.named_modules()))
        return _Home(module.__name__, name), _member(module, name if has_file else "")
    module_name, _, name = spec.rpartition(".")
    folders = project.search_folders(copy)
    in_pax = f"paxml.{module_name}"  # As in Pax, a name may leave out that package.
    if checkout.find(in_pax, folders):
        module_name = in_pax
    module = loading.import_module(module_name, *folders) if module_name else None
    if module:
        return _Home(module.__name__, name), _member(module, name)
    if not copy:
        lab.import_project()
    if cls := params.get(spec):
        if (shipped_in := params.module_of(cls)) and checkout.find(shipped_in, folders):
            return _find_member(f"{shipped_in}.{cls.__name__}", copy)
        return _Home(cls.__module__, cls.__name__), cls
    if in_pax in params.MODULES:
        raise ConfigError(f"Rebec's {in_pax} has no experiment {name}.{_advice_for(name)} {_IN_A_COPY}")
    missing = f", and no module {module_name} is in {folder} or installed" if module_name else ""
    raise ConfigError(
        f"No experiment is named {spec}{missing}.{_advice_for(name)} "
        "`rebec list` shows the names; give your own as file.py:Class, an open model as hf:NAME, or a run in "
        "--job_log_dir."
    )


def _advice_for(name: str) -> str:
    return did_you_mean(name, [cls.__name__ for cls in (registry.get_all() | params.experiments()).values()])


def _saved(word: str, copy: Path | None) -> type[BaseExperiment]:
    text = serialized.from_word(word)
    names = list(dict.fromkeys(module for module, _ in serialized.names_in(text)))
    for name in names:
        if name not in sys.modules:
            loading.import_module(name, *project.search_folders(copy))
    config = serialized.portable(serialized.from_json(text))  # A run records the word, so it must hold no credential.
    with blaming_users_code():
        return factories.as_class(config, "SavedConfig", Origin(word, names))


def find_shipped(spec: str) -> type[BaseExperiment] | None:
    """Returns the class if `spec` names one of Rebec's own, or None. It runs no code of the user's."""
    module, _, name = spec.rpartition(".")
    if module in params.MODULES:
        return params.experiments().get(spec)
    is_rebecs = f"{module}.".startswith("rebec.experiments.") and module in sys.modules
    return _experiments_in(sys.modules[module]).get(name) if is_rebecs else None


def importable_as(cls: type) -> str | None:
    """Returns the spec by which `find` finds `cls` in a copy of its code, or None if no module has a name for it."""
    if is_shipped(cls) and cls in registry.get_all().values():  # Rebec's own classes go by their public names.
        return f"rebec.experiments.{cls.__name__}"
    if origin := factories.origin_of(cls):
        return origin.spec
    if module_in_pax := params.module_of(cls):
        return f"{module_in_pax}.{cls.__name__}"
    home = _home(cls)
    return home and loading.spec_of(home.module, home.name)


def name_in_a_job(cls: type) -> str | None:
    """Returns the name that finds `cls` in a launched job's copy of the user's code.

    It is None for one of Rebec's own classes, and for a class that cannot be imported.
    """
    return None if is_shipped(cls) else importable_as(cls)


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
    if origin := factories.origin_of(cls):
        return next(filter(None, map(modules.loaded, origin.modules)), None)
    home = _home(cls)
    return modules.loaded(home.module) if home else None


def modules_of(cls: type, others: Iterable[str] = ()) -> list[modules.Module]:
    """Returns the user's modules that `cls`, its bases and the modules in `others` may need, with the class's first."""
    origin = factories.origin_of(cls)
    names = [*others, *(origin.modules if origin else ()), *(base.__module__ for base in cls.__mro__)]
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


def _experiments_in(module: ModuleType) -> dict[str, type[BaseExperiment]]:
    """Returns a module's experiments by name, including any that it registers without a variable, as in a loop."""
    registered = {cls.__name__: cls for cls in registry.get_all().values() if cls.__module__ == module.__name__}
    members = registered | vars(module)
    return {name: cls for name, cls in members.items() if inspect.isclass(cls) and issubclass(cls, BaseExperiment)}


def _member(module: ModuleType, name: str) -> Any:
    """Returns the module's experiment or function of this name."""
    members = _experiments_in(module)
    if name in members:
        return members[name]
    if callable(function := vars(module).get(name)) and not inspect.isclass(function):
        return function
    homes = {member: params.module_of(cls) or cls.__module__ for member, cls in members.items()}
    defined_here = [member for member, home in homes.items() if home == module.__name__]
    # In a copy of the code, `__file__` names the original, which is not the file that was read.
    where = getattr(module.__spec__, "origin", None) or module.__name__
    advice = did_you_mean(name, members) or f" Its experiments: {', '.join(defined_here) or 'none'}."
    if not name:
        raise ConfigError(f"Name a class, as {where}:Class.{advice}")
    raise ConfigError(f"{where} has no experiment {name}.{advice}")
