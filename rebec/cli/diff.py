"""`rebec diff`: what differs between two experiments or runs.

Both sides are compared as the tables of settings that runs store. So a run is what it was when it was trained,
whatever has become of its code or of Rebec's defaults.
"""

import copy
import dataclasses
import json
import os
import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from fiddle import diffing

from rebec.cli.invocation import Invocation
from rebec.cli.target import Output, open_target
from rebec.experiments import inputs, sources, values
from rebec.layers import BaseLayer, Config, ConfigError
from rebec.layers.config import Settings, config_fields, walk
from rebec.trainer import settings
from rebec.trainer.run_directory import RunDirectory
from rebec.trainer.settings import Change

# What Rebec copies into a config from elsewhere: the model's mesh, and facts about the machine.
_COPIED = re.compile(r"^model\..+\.(ici_mesh_shape|dcn_mesh_shape|mesh_axis_names)$|\.(cache_dir|num_infeed_hosts)$")
_KNOB_OF_A_FILE = {"paths": "TRAIN_DATA", "tokenizer": "TOKENIZER"}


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
        other = copy.deepcopy(flags)
        other.exp, other.job_log_dir, other.mesh = flags.against, None, []
        old = _built(dataclasses.replace(invocation, flags=other, settings={}))

    changes = _each_once(_changes(old.table, new.table), old, new)
    lines = [f"{path}: {_as_text(was)} -> {_as_text(now)}" for path, was, now in changes]
    return Output([change._asdict() for change in changes], "\n".join(lines) or "Nothing differs.")


def without_copies(table: Mapping[str, Any]) -> dict[str, Any]:
    return {path: value for path, value in table.items() if not _COPIED.search(path)}


def _names_a_run(text: str) -> bool:
    is_path = "/" in text and not re.search(r"^hf:|\.py(:\w*)?$", text, re.IGNORECASE)
    return is_path or os.path.isdir(os.path.join(text, "experiment"))


def _stored(folder: str) -> _Side:
    if not (run := RunDirectory(folder)).has_run:
        raise ConfigError(f"{folder} holds no run. Name a run directory, or an experiment.")
    return _Side(without_copies(run.settings), {})


def _built(invocation: Invocation) -> _Side:
    with open_target(invocation) as ((experiment, job), _, _):
        for file in sources.collect(type(experiment)):  # The other side may have modules of the same names.
            sys.modules.pop(re.sub(r"(/__init__)?\.py$", "", file).replace("/", "."), None)
        first: dict[int, str] = {}
        places = {path: first.setdefault(id(config), path) for path, config in walk(job.task_config)}
        return _Side(without_copies(job.settings()), {path: at for path, at in places.items() if path != at})


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Change]:
    every = {path: Change(path, old.get(path), new.get(path)) for path in {**new, **old}}
    diff = diffing.build_diff(*({path: _meaning(table, path) for path in every} for table in (old, new)))
    paths = {operation.target[0].key for operation in diff.changes}
    return {path: change for path, change in every.items() if path in paths and change.old != change.new}


def _meaning(table: Mapping[str, Any], path: str) -> str:
    """As text, so that a list changes as a whole. A file is the same by its relative and its absolute path."""
    owner, _, field = path.rpartition(".")
    if table.get(owner) == "TextInput" and table.get(path) and field in _KNOB_OF_A_FILE:
        return _as_text(inputs.absolute(_KNOB_OF_A_FILE[field], table[path]))
    return _as_text(table.get(path))


def _each_once(changes: Mapping[str, Change], old: _Side, new: _Side) -> list[Change]:
    within_a_change = tuple(path + separator for path in changes for separator in ".[")

    def is_repeat(change: Change) -> bool:
        """Whether it is a change of a shared config, which is listed where that first stands."""
        owner, _, field = change.path.rpartition(".")
        firsts = [f"{side.shared[owner]}.{field}" for side in (old, new) if owner in side.shared]
        return any(changes[first][1:] == change[1:] for first in firsts if first in changes)

    def is_implied(path: str) -> bool:
        """Whether it only comes with another class, or with a newer one, or cannot be known of an experiment."""
        tables = [side.table for side in (old, new) if path in side.table]
        if len(tables) == 1 and (path.startswith(within_a_change) or path.endswith(".fingerprint")):
            return True
        return all(_is_default(table, path) for table in tables)

    return [change for change in changes.values() if not is_repeat(change) and not is_implied(change.path)]


def _is_default(table: Mapping[str, Any], path: str) -> bool:
    owner, _, field = path.rpartition(".")
    known = (*values.descendants(BaseLayer), *values.descendants(Settings))
    defaults = next((config_fields(Config(cls)) for cls in reversed(known) if cls.__name__ == table.get(owner)), {})
    return field in defaults and settings.flatten(defaults[field], path)[path] == table[path]


def _as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)
