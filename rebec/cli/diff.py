"""`rebec diff`: what differs between two experiments or runs."""

import os
import re
import sys
from typing import Any, NamedTuple

from rebec.cli.invocation import Invocation, Output
from rebec.core.config import walk
from rebec.core.errors import ConfigError
from rebec.resolving import differences
from rebec.resolving.differences import as_text
from rebec.resolving.target import open_target
from rebec.resolving.user_code import lookup
from rebec.runs.directory import RunDirectory
from rebec.runs.settings import Change


class _Side(NamedTuple):
    table: dict[str, Any]
    shared: dict[str, str]  # For a config that stands in several places: from each later path to the first.


def run(invocation: Invocation) -> Output:
    flags = invocation.flags
    if not flags.against:
        raise ConfigError("diff needs --against, with an experiment or a run directory.")
    if flags.exp and flags.job_log_dir:
        raise ConfigError("diff takes --exp or --job_log_dir, and not both. Name the other side with --against.")
    is_plain_run = flags.job_log_dir and not (invocation.settings or flags.mesh)
    new = _stored(flags.job_log_dir) if is_plain_run else _built(invocation)
    if _names_a_run(flags.against):
        old = _stored(flags.against)
    else:
        old = _built(invocation.changed({}, exp=flags.against, job_log_dir=None, mesh=[]))

    changes = _without_repeats(differences.between(old.table, new.table), old.shared | new.shared)
    lines = [f"{path}: {as_text(was)} -> {as_text(now)}" for path, was, now in changes]
    return Output([change._asdict() for change in changes], "\n".join(lines) or "Nothing differs.")


def _without_repeats(changes: list[Change], shared: dict[str, str]) -> list[Change]:
    """A change of a shared config is listed where that first stands."""

    def is_repeat(change: Change) -> bool:
        owner, _, field = change.path.rpartition(".")
        return owner in shared and change._replace(path=f"{shared[owner]}.{field}") in changes

    return [change for change in changes if not is_repeat(change)]


def _names_a_run(text: str) -> bool:
    is_path = "/" in text and not re.search(r"^hf:|\.py(:\w*)?$", text, re.IGNORECASE)
    return is_path or os.path.isdir(os.path.join(text, "experiment"))


def _stored(folder: str) -> _Side:
    if not (run := RunDirectory(folder)).has_run:
        raise ConfigError(f"{folder} holds no run. Name a run directory, or an experiment.")
    return _Side(run.settings, {})


def _built(invocation: Invocation) -> _Side:
    with open_target(invocation.request) as ((experiment, job), _, _):
        for module in lookup.modules_of(type(experiment)):  # The other side may have modules of the same names.
            sys.modules.pop(module.name, None)
        first: dict[int, str] = {}
        places = {path: first.setdefault(id(config), path) for path, config in walk(job.task_config)}
        return _Side(job.settings(), {path: at for path, at in places.items() if path != at})
