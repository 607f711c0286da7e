"""Config transforms, which Fiddle calls fiddlers: functions that edit the config of a task.

The command line and a run's record both name one by text: `module.function` or `file.py:function`, optionally with
literal arguments, as in `lab.widen(factor=2)`.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from rebec.core.config import Config, adopted
from rebec.core.config_trees import are_same, configs_in
from rebec.core.errors import ConfigError, did_you_mean
from rebec.resolving.paths import SET
from rebec.resolving.user_code import factories, loading, modules, project, snapshot

_TEXT = re.compile(r"(?:(?P<file>.+?\.py):|(?P<module>[\w.]+)\.)(?P<call>\w+(?:\(.*\))?)")


class _Fiddler(NamedTuple):
    module: ModuleType
    call: str  # The function's name, with any arguments.


def apply(config: Config[Any], text: str, must_edit: bool) -> Config[Any]:
    """Calls the function that `text` names on `config`, and returns the edited config.

    The function may edit the config in place, or return a new one. With `must_edit`, editing nothing is an error.
    """
    module, call = _find(text)
    name = call.partition("(")[0]
    functions = {name: member for name, member in vars(module).items() if callable(member)}
    if name not in functions:
        raise ConfigError(f"--fiddler={text}: {module.__name__} has no function {name}.{did_you_mean(name, functions)}")

    before = adopted(config)
    assignments = _count_assignments(config)
    with loading.blaming_users_code():
        returned = factories.call(functions[name], call, config)
    edited = adopted(config if returned is None else returned)
    if not isinstance(edited, Config) or not issubclass(edited.cls, before.cls):
        kind = before.cls.__name__
        raise ConfigError(f"--fiddler={text} must return None or a config of {kind}, not {returned!r:.60}.")
    if must_edit and _count_assignments(edited) == assignments and are_same(before, edited):
        raise ConfigError(f"--fiddler={text} has no effect: it edits nothing in this task. Leave it out.")
    return edited


def users_modules(texts: Iterable[str]) -> list[str]:
    """Returns the names of the fiddlers' modules that are not installed, and so must be copied to a run or a job."""
    names = [_find(text).module.__name__ for text in texts if not text.startswith(SET)]
    return [name for name in names if modules.loaded(name)]


def portable(text: str) -> str:
    """Returns the text that names the same fiddler in a copy of the user's code."""
    if text.startswith(SET):
        return text
    module, call = _find(text)
    return loading.spec_of(module.__name__, call)


def as_flags(texts: Iterable[str]) -> list[str]:
    """Returns the flags that name these fiddlers to a job that carries a copy of their code."""
    return [f"--fiddler={portable(text)}" for text in texts]


def in_copy(text: str, folder: Path) -> str:
    """Makes a fiddler's name such as "file.py:function" point into `folder`, a copy of the user's code.

    A name such as "module.function" stays as it is, since an import finds the copy.
    """
    parts = _TEXT.fullmatch(text)
    return f"{folder.absolute()}/{text}" if parts and parts["file"] and not text.startswith(SET) else text


def _find(text: str) -> _Fiddler:
    parts = _TEXT.fullmatch(text)
    if not parts or text.endswith(".py"):
        raise ConfigError(f"--fiddler={text} names no function. Write module.function or file.py:function.")
    folder = snapshot.folder() or Path.cwd()
    if parts["file"]:
        # The file may be the experiment's own, whose classes the fiddler must see.
        return _Fiddler(loading.import_file(folder / Path(parts["file"]).expanduser(), reuse=True), parts["call"])
    module = loading.import_module(parts["module"], *project.search_folders(snapshot.folder()))
    if not module:
        raise ConfigError(f"--fiddler={text}: no module {parts['module']} is in {folder} or installed.")
    return _Fiddler(module, parts["call"])


def _count_assignments(root: Config[Any]) -> int:
    """Counts the entries of Fiddle's history, which include assignments of the value that a field already had."""
    return sum(len(entries) for config in configs_in(root) for entries in config.__argument_history__.values())
