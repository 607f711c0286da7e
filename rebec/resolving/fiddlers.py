"""Config transforms, which Fiddle calls fiddlers: functions that edit the config of a task.

The command line and a run's record both name one by text: `module.function` or `file.py:function`, optionally with
literal arguments, as in `lab.widen(factor=2)`.
"""

import inspect
import re
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from rebec.core import redaction
from rebec.core.config import Config, are_same, configs_in
from rebec.core.errors import ConfigError, did_you_mean
from rebec.resolving.user_code import lookup, modules, snapshot
from rebec.trainer import SingleTask

_TEXT = re.compile(r"(?:(?P<file>.+?\.py):|(?P<module>[\w.]+)\.)(?P<call>\w+(?:\(.*\))?)")


class _Fiddler(NamedTuple):
    module: ModuleType
    call: str  # The function's name, with any arguments.


def apply(task: Config[SingleTask], text: str, must_edit: bool) -> Config[SingleTask]:
    """Calls the fiddler and returns the edited task. A fiddler edits the task in place, or returns a new one."""
    from fiddle.absl_flags.utils import CallExpression  # Only a run with a fiddler waits for this import.

    module, call_text = _find(text)
    if redaction.hide(call_text) != call_text:  # The run records the text, and a job's command line shows it.
        raise ConfigError("The arguments of a --fiddler hold a credential. Have it read that from os.environ.")
    try:
        call = CallExpression.parse(call_text)
    except SyntaxError:
        raise ConfigError(f"The arguments in --fiddler={text} must be literals, as in (size=2, name='a').") from None
    functions = {name: member for name, member in vars(module).items() if callable(member)}
    if call.func_name not in functions:
        advice = did_you_mean(call.func_name, functions)
        raise ConfigError(f"--fiddler={text}: {module.__name__} has no function {call.func_name}.{advice}")
    function, args, kwargs = functions[call.func_name], call.args or (), call.kwargs or {}
    try:
        inspect.signature(function).bind(task, *args, **kwargs)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"--fiddler={text} cannot be called with the task and these arguments: {error}.") from None

    before = task.clone()
    assignments = _count_assignments(task)
    with lookup.blaming_users_code():
        returned = function(task, *args, **kwargs)
    edited = task if returned is None else returned
    if not isinstance(edited, Config) or not issubclass(edited.cls, SingleTask):
        raise ConfigError(f"--fiddler={text} must return None or a config of SingleTask, not {returned!r:.60}.")
    if must_edit and _count_assignments(edited) == assignments and are_same(before, edited):
        raise ConfigError(f"--fiddler={text} has no effect: it edits nothing in this task. Leave it out.")
    return edited


def users_modules(texts: Iterable[str]) -> list[str]:
    """Returns the names of the fiddlers' modules that are not installed, and so must be copied to a run or a job."""
    names = [_find(text).module.__name__ for text in texts]
    return [name for name in names if modules.loaded(name)]


def portable(text: str) -> str:
    """Returns the text that names the same fiddler in a copy of the user's code."""
    module, call = _find(text)
    source = modules.loaded(module.__name__)
    if source and "/" not in source.path:
        return f"{source.path}:{call}"
    return f"{module.__name__}.{call}"


def as_flags(texts: Iterable[str]) -> list[str]:
    """Returns the flags that name these fiddlers to a job that carries a copy of their code."""
    return [f"--fiddler={portable(text)}" for text in texts]


def in_copy(text: str, folder: Path) -> str:
    """Points a portable text at the copy in `folder`. A module's name stays, since an import finds the copy."""
    parts = _TEXT.fullmatch(text)
    return f"{folder.absolute()}/{text}" if parts and parts["file"] else text


def _find(text: str) -> _Fiddler:
    parts = _TEXT.fullmatch(text)
    if not parts or text.endswith(".py"):
        raise ConfigError(f"--fiddler={text} names no function. Write module.function or file.py:function.")
    folder = snapshot.folder() or Path.cwd()
    if parts["file"]:
        # The file may be the experiment's own, whose classes the fiddler must see.
        return _Fiddler(lookup.import_file(folder / Path(parts["file"]).expanduser(), reuse=True), parts["call"])
    module = lookup.import_module(parts["module"], folder)
    if not module:
        raise ConfigError(f"--fiddler={text}: no module {parts['module']} is in {folder} or installed.")
    return _Fiddler(module, parts["call"])


def _count_assignments(task: Config[SingleTask]) -> int:
    """Counts the entries of Fiddle's history, which include assignments of the value that a field already had."""
    return sum(len(entries) for config in configs_in(task) for entries in config.__argument_history__.values())
