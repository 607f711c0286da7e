"""Rewrites Fiddle's flags, the older and the newer, as Rebec's own. Nothing here imports JAX."""

import re
from collections.abc import Sequence
from typing import NamedTuple

# The prefixes by which --exp names a saved config, as in Fiddle's newer flag.
FILE = "config_file:"
TEXT = "config_str:"

_SETTING = re.compile(r"--?fdl(?P<tag>_tag)?\.(?P<assignment>.*)", re.DOTALL)
_FLAG = re.compile(r"--?(?P<name>fdl(_config_file|_set|_tags_set)?)(=(?P<value>.*))?", re.DOTALL)
_EXPERIMENT = re.compile(r"--?(exp|fdl_config)(=|$)")
_IN_THE_TASK = re.compile(r"(?!train_input|eval_inputs|tag:)[a-z]|OPTIMIZER\.|LR_SCHEDULE\.")
_DIRECTIVES = {"fdl": "", "fdl_config_file": FILE, "fdl_set": "set:", "fdl_tags_set": "set:tag:"}
# In Pax, a path starts at the whole experiment.
_PAX_PATHS = {r"task\.": "", r"training_dataset\b": "train_input", r"eval_datasets\b": "eval_inputs"}


class Rewritten(NamedTuple):
    """A command line without Fiddle's flags."""

    settings: dict[str, str]  # The value of each --fdl.NAME=VALUE by name, since absl cannot know those beforehand.
    arguments: list[str]


def rewrite(arguments: Sequence[str]) -> Rewritten:
    """Splits a command line into its --fdl settings and the other arguments, or raises ValueError.

    Fiddle applies --fdl=set: and --fdl=fiddler: in order. To keep that order, a path that is set before a fiddler is
    rewritten as --fiddler=set:PATH=VALUE.
    """
    settings: dict[str, str] = {}
    others: list[str] = []
    waiting: dict[str, str] = {}  # The paths that --fdl=set: has set since the last fiddler.
    has_config = False
    remaining = iter(arguments)
    for argument in remaining:
        if setting := _SETTING.fullmatch(argument):
            settings.update([_assignment(("tag:" if setting["tag"] else "") + setting["assignment"], argument)])
            continue
        flag = _FLAG.fullmatch(argument)
        if not flag:
            others.append(argument)
            continue
        directive = _DIRECTIVES[flag["name"]] + (next(remaining, "") if flag["value"] is None else flag["value"])
        kind, _, expression = directive.partition(":")
        if not expression or kind not in ("config", "config_file", "config_str", "set", "fiddler"):
            needed = "config:, config_file:, config_str:, set: or fiddler: and then " if flag["name"] == "fdl" else ""
            raise ValueError(f"--{flag['name']} needs {needed}a value")
        if kind == "set":
            name, value = _assignment(expression, argument)
            settings[name] = value
            if flag["name"] == "fdl" and _IN_THE_TASK.match(name):
                waiting[name] = value
        elif kind == "fiddler":
            others += [f"--fiddler=set:{name}={settings.pop(name)}" for name in waiting]
            others.append(f"--fiddler={expression}")
            waiting.clear()
        else:
            others.append(f"--exp={expression if kind == 'config' else directive}")
            has_config = True
    if has_config and sum(bool(_EXPERIMENT.match(argument)) for argument in others) > 1:
        raise ValueError("The experiment is named twice. Keep one of --exp, --fdl=config: and --fdl_config_file")
    return Rewritten(settings, others)


def _assignment(text: str, argument: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not has_value:
        raise ValueError(f"{argument} needs a value, as in {argument}=VALUE")
    return own_path(name), value


def own_path(path: str) -> str:
    """Returns Rebec's spelling of a path that may be Pax's."""
    for pattern, start in _PAX_PATHS.items():
        path = re.sub(f"^{pattern}", start, path)
    return path
