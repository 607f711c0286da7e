"""Compares the settings of two experiments or runs."""

import dataclasses
import os
import re
import sys
from typing import NamedTuple

from rebec.core.config_trees import configs_with_paths
from rebec.resolving import differences
from rebec.resolving.overrides import Overrides
from rebec.resolving.target import Request, open_target
from rebec.resolving.user_code import lookup
from rebec.runs.directory import RunDirectory
from rebec.runs.settings import Change


class _Side(NamedTuple):
    """One of the two experiments or runs that are compared."""

    table: dict[str, object]
    shared: dict[str, str]  # For a config that is used in several places, maps each later path to the first.


def compare(request: Request, against: str) -> list[Change]:
    """Returns the changes that lead from `against`, which names an experiment or a run, to what is requested."""
    if request.job_log_dir and not request.experiment and request.overrides == Overrides():
        new = _stored(request.job_log_dir)
    else:
        new = _built(request)
    if _names_a_run(against):
        old = _stored(against)
    else:
        old = _built(dataclasses.replace(request, experiment=against, job_log_dir=None, overrides=Overrides()))
    return _without_repeats(differences.between(old.table, new.table), old.shared | new.shared)


def _without_repeats(changes: list[Change], shared: dict[str, str]) -> list[Change]:
    """Drops the repeats of a change to a config that is used in several places.

    `shared` maps each later path of such a config to its first path, where the change is kept.
    """

    def is_repeat(change: Change) -> bool:
        owner, _, field = change.path.rpartition(".")
        return owner in shared and change._replace(path=f"{shared[owner]}.{field}") in changes

    return [change for change in changes if not is_repeat(change)]


def _names_a_run(text: str) -> bool:
    is_path = "/" in text and not re.search(r"^hf:|\.py(:\w*)?$", text, re.IGNORECASE)
    return is_path or os.path.isdir(os.path.join(text, "experiment"))


def _stored(folder: str) -> _Side:
    run = RunDirectory(folder)
    run.require_run("Name a run directory, or an experiment.")
    return _Side(run.settings, {})


def _built(request: Request) -> _Side:
    with open_target(request, "inspect") as ((experiment, job), _, _):
        for module in lookup.modules_of(type(experiment)):  # The other side may have modules of the same names.
            sys.modules.pop(module.name, None)
        first_paths: dict[int, str] = {}
        shared = {}
        for path, config in configs_with_paths(job.task_config):
            first_path = first_paths.setdefault(id(config), path)
            if path != first_path:
                shared[path] = first_path
        return _Side(job.settings(), shared)
