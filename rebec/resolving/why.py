"""Answers "who set this?": each value that a field or a knob has had, and where it came from."""

import collections
import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import fiddle as fdl
from fiddle import history

import rebec
from rebec.core.config import Config
from rebec.core.config_trees import are_same, config_fields, configs_in
from rebec.core.errors import ConfigError, did_you_mean
from rebec.core.mesh import Devices
from rebec.experiments import meanings
from rebec.experiments.base import BaseExperiment
from rebec.experiments.inputs import PATH_KNOBS
from rebec.experiments.knobs import is_knob, is_set_by_user, knob_names, knob_owner, own_knobs, raw_knob, reads
from rebec.experiments.parameterized import SavedExperiment
from rebec.layers.usage import CLASS
from rebec.resolving import paths
from rebec.resolving.overrides import Overrides
from rebec.resolving.probes import Probe
from rebec.resolving.resolve import probe_of, resolve
from rebec.resolving.target import Request, open_experiment
from rebec.runs import settings
from rebec.trainer.edits import FLAG, TAG_FLAG, is_of_a_flag
from rebec.trainer.job import Job

# These modules only carry out an assignment that a parent layer has asked for.
_GO_BETWEENS = ("fiddle.", "flax.", "rebec.core.config", "rebec.layers.base", "contextlib", __name__)

_PATH_OF_KNOB = {"MODEL": "model", "CALLBACKS": "train.callbacks", "TRAIN_DATA": "train_input"}

Key = tuple[history.Location, int]  # An assignment, by its place and by how many came before it from that place.


class Step(NamedTuple):
    """One value that a field has had."""

    value: Any
    source: str  # The default, a knob, a flag, a file and a line, or a parent layer.


def explain(request: Request, path: str) -> list[Step]:
    """Returns the values that the field or knob at `path` has had, oldest first."""
    with open_experiment(request) as (experiment, overrides, _):
        job = resolve(experiment, overrides, request.cache_dir).job
        probe = probe_of(experiment, overrides, request.cache_dir, refit=False, devices=Devices.at_hand())
        return _steps(path, job, probe, request.overrides)


def _steps(path: str, job: Job, probe: Probe, flags: Overrides) -> list[Step]:
    experiment = probe.experiment
    if path in knob_names(experiment):
        if isinstance(experiment, SavedExperiment) and not is_set_by_user(experiment, path):
            raise ConfigError(f"A saved config has fields in place of {path}. Give a path that `rebec show` lists.")
        return _steps_of_knob(path, probe, flags)
    knob = paths.first_step(path)
    if knob in _PATH_OF_KNOB:
        path = path.replace(knob, _PATH_OF_KNOB[knob], 1)
    path = re.sub(r"^eval_inputs\.", "eval_inputs[0].", path)
    field = _field(job, path)
    if field is None:
        advice = did_you_mean(path, [*job.settings(), *knob_names(experiment)]) or " `rebec show` lists them."
        raise ConfigError(f"{job.name} has no field or knob {path}.{advice}")
    config, name = field
    steps = _default(config, name)
    saved = _field(job, path, saved_in=experiment)
    if saved and name in saved[0].__arguments__:
        steps.append(Step(_shown(saved[0].__arguments__[name], name), "the saved config"))
    for key, entry in _assignments(field).items():
        source = _place(entry.location, flags, probe.overrides)
        if knobs := [] if is_of_a_flag(entry.location) else _knobs_behind(path, key, entry, probe):
            named = [f"{knob} ({_steps_of_knob(knob, probe, flags)[-1].source})" for knob in knobs]
            source = f"{', '.join(named)}, at {source}"
        step = Step(_shown(entry.new_value, name), source)
        if not steps or step != steps[-1]:
            steps.append(step)
    final = _shown(config_fields(config).get(name), name)
    if not steps or steps[-1].value != final:  # Fiddle sees no edit within a list or a dict.
        steps.append(Step(final, "an edit in place, which has no history"))
    return steps + (_filled_in(job, path) if path.startswith("model.") else [])


def _steps_of_knob(name: str, probe: Probe, flags: Overrides) -> list[Step]:
    experiment = probe.experiment
    steps = []
    for cls in reversed(type(experiment).__mro__):
        knobs = own_knobs(experiment, cls)
        if name in knobs:
            declared = meanings.declared_in(cls).get(name)
            place = f", {_short(declared.file)}:{declared.line}" if declared else ""
            value = raw_knob(experiment, name) if cls is knob_owner(experiment, name) else knobs[name]
            steps.append(
                Step("(computed)" if isinstance(value, property) else _shown(value, name), cls.__name__ + place)
            )
    if knob_owner(experiment, name) is None:
        source = "the run" if name in probe.overrides.settings else "the experiment's instance"
        steps.append(
            Step(_shown(raw_knob(experiment, name), name), f"--fdl.{name}" if name in flags.settings else source)
        )
    return steps


def _field(job: Job, path: str, saved_in: object = None) -> tuple[fdl.Buildable[Any], str] | None:
    """Returns the config that holds the field at `path`, and the field's name, or None if there is no such field.

    With `saved_in`, it looks in the saved config that this experiment was loaded from.
    """
    task, inputs = job.task_config, {"train_input": job.train_input, "eval_inputs": job.eval_inputs}
    if isinstance(saved_in, SavedExperiment):
        task = saved_in._config.task
        inputs = {"train_input": saved_in._config.training_dataset, "eval_inputs": saved_in._config.eval_datasets}
    elif saved_in:
        return None
    root = inputs if paths.first_step(path) in paths.INPUTS else task
    *parents, last = paths.steps_of(paths.in_task(job.task_config, path))
    try:
        config = functools.reduce(paths.child_of, parents, root)
    except LookupError:
        return None
    return (config, str(last)) if isinstance(config, fdl.Buildable) and str(last) in config_fields(config) else None


def _default(config: fdl.Buildable[Any], name: str) -> list[Step]:
    cls = fdl.get_callable(config)
    defaults = config_fields(Config(cls))
    source = f"the default of {getattr(cls, '__name__', cls)}"
    return [Step(_shown(defaults[name], name), source)] if name in defaults else []


def _assignments(field: tuple[fdl.Buildable[Any], str] | None) -> dict[Key, history.HistoryEntry]:
    """Returns the assignments to a (config, name) field from Fiddle's history, oldest first.

    If the field holds a config, changes of that config's class count too.
    """
    if field is None:
        return {}
    config, name = field
    entries = list(config.__argument_history__.get(int(name) if name.isdigit() else name, ()))
    value = config_fields(config)[name]
    if isinstance(value, fdl.Buildable):
        classes = value.__argument_history__.get(CLASS, [])
        is_default = not entries  # A default config was made without history.
        entries += classes if is_default else classes[1:]
    counts: collections.Counter[history.Location] = collections.Counter()
    assignments = {}
    for entry in sorted(entries, key=lambda entry: entry.sequence_id):
        if entry.kind is history.ChangeKind.NEW_VALUE:
            assignments[entry.location, counts[entry.location]] = entry
            counts[entry.location] += 1
    return assignments


def _knobs_behind(path: str, key: Key, entry: history.HistoryEntry, probe: Probe) -> list[str]:
    """Returns the knobs that cause the assignment `entry` to the field at `path`.

    A knob counts if another value of it changes or removes the assignment. `key` finds that in the other job.
    """
    experiment: BaseExperiment = probe.experiment
    own = _assignments(_field_or_none(probe.baseline, path)).get(key)
    if own is None:  # It was made after the knobs, as for the device.
        return []
    behind = []
    for knob in sorted(filter(is_knob, reads(experiment).by_anyone & set(knob_names(experiment)))):
        others = [] if knob in PATH_KNOBS else [_field_or_none(other, path) for other in probe.jobs_for(knob)]
        assigned = [_assignments(other).get(key) for other in others if other]
        if assigned:
            is_behind = any(
                not other or _shown(other.new_value, path) != _shown(own.new_value, path) for other in assigned
            )
        else:  # No other value can be tried.
            value = raw_knob(experiment, knob)
            is_specific = isinstance(value, str | os.PathLike | list | tuple | dict | fdl.Buildable) and bool(value)
            is_behind = is_specific and _shown(value, path) == _shown(entry.new_value, path)
        if is_behind:
            behind.append(knob)
    return behind


def _field_or_none(job: Job | None, path: str) -> tuple[fdl.Buildable[Any], str] | None:
    with contextlib.suppress(ConfigError):  # Another optimizer may lack the field.
        return _field(job, path) if job else None
    return None


def _filled_in(job: Job, path: str) -> list[Step]:
    """Builds the model, and returns the values that parent layers give the field on the way."""
    job = job.on_mesh(job.mesh_shape)  # This makes a copy of the task.
    field = _field(job, path)
    assert field is not None
    config, name = field
    # Every copy of the config keeps the field's history, and with it this mark.
    config.__argument_history__.add_new_value(name, None)
    mark = config.__argument_history__[name][-1]
    steps: list[Step] = []
    built = []

    def is_marked(config: Config[Any]) -> bool:
        return any(entry is mark for entry in config.__argument_history__.get(name, ()))

    def on_assignment(config: Config[Any], assigned: str, value: object) -> None:
        if assigned == name and is_marked(config) and not configs_in(value):
            step = Step(_shown(value, name), _parent())
            if step not in steps and not are_same(value, config_fields(config).get(name)):
                steps.append(step)

    def on_build(config: Config[Any], *args: object, **fields: object) -> None:
        built.append(is_marked(config))

    with _watching("__setattr__", on_assignment), _watching("__build__", on_build):
        job.task.bind(job.abstract_mesh, job.sample_batch())
    is_a_layers = not path.rpartition(".")[0].endswith("_split_dims_mapping")
    if is_a_layers and not any(built):
        steps.append(Step(_shown(config_fields(config)[name], name), "no layer is built from this config"))
    return steps


@contextlib.contextmanager
def _watching(method: str, hook: Callable[..., None]) -> Iterator[None]:
    """Within the block, `hook` is called before this method of any config."""
    original = getattr(Config, method)

    def watched(config: Config[Any], /, *args: object, **fields: object) -> object:
        hook(config, *args)
        return original(config, *args, **fields)

    setattr(Config, method, watched)
    try:
        yield
    finally:
        setattr(Config, method, original)


def _parent() -> str:
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_GO_BETWEENS):
        frame = frame.f_back
    layer = type(frame.f_locals["self"]).__name__ if "self" in frame.f_locals else frame.f_code.co_name
    return f"filled in by {layer}, at {_short(frame.f_code.co_filename)}:{frame.f_lineno}"


def _place(location: history.Location, flags: Overrides, merged: Overrides) -> str:
    if is_of_a_flag(location):
        name = location.filename.replace(TAG_FLAG, paths.TAG, 1).removeprefix(FLAG)
        is_given = name in flags.settings or any(text.startswith(f"{paths.SET}{name}=") for text in flags.fiddlers)
        return location.filename if is_given else f"{location.filename}, from the run"
    if location.function_name == Job.on_mesh.__name__ and merged.mesh:
        return "--mesh" if flags.mesh else "--mesh, from the run"
    return f"{_short(location.filename)}:{location.line_number}"


def _short(file: str) -> str:
    """Returns a file's path from Rebec's package or from the working directory, if it is within either."""
    folders = [os.path.dirname(rebec.__path__[0]), os.getcwd()]
    within = [os.path.relpath(file, folder) for folder in folders if file.startswith(os.path.join(folder, ""))]
    return min(within, key=len, default=file)


def _shown(value: object, name: str) -> Any:
    return "(deleted)" if value is history.DELETED else settings.flatten(value, name)[name]
