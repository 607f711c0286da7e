"""Refuses a knob that does not reach the job.

A knob is lost if nothing reads it, or if the job is the same for another value of it. Pax's files hold knobs that have
no effect, so a class may too, unless the name is a near miss or nothing that came later can have replaced it.
"""

import contextlib
import copy
import dataclasses
import enum
import functools
import inspect
import io
import logging
import numbers
import typing
from collections.abc import Callable, Iterator
from typing import Any

from rebec.core.advice import option
from rebec.core.config import are_same, config_fields, walk
from rebec.core.errors import ConfigError
from rebec.experiments import registry
from rebec.experiments.base import BaseExperiment
from rebec.experiments.inputs import PATH_KNOBS
from rebec.experiments.knobs import is_knob, is_shipped, knob_declarations, knob_owner, raw_knob, reads
from rebec.resolving import near_misses
from rebec.resolving.overrides import Overrides
from rebec.runs import settings
from rebec.trainer.job import Job

Build = Callable[[BaseExperiment, Overrides], Job]

# `sweep` reads the first two, and `decode` the last.
_FOR_COMMANDS = {"SWEEP", "SWEEP_TRIALS", "TOKENIZER"}
# No other value is tried for these. SEED may also seed a global generator, and a schedule may have nothing to fit.
_ALWAYS_MET = {"SEED", "FIT_SCHEDULE"}
# Pax's own classes set these, and then replace the part of the task that they went into.
_LOST_BY_PAX = {
    *("DECAY_END", "CLIP_GRADIENT_NORM_TO_VALUE", "USE_REPEATED_LAYER", "CHECKPOINT_POLICY", "DROPOUT_PROB"),
    *("ATTEN_LOGIT_CAP", "PACKED_INPUT", "USE_BIAS", "SEPARATE_EMBEDDING", "DCN_MESH_SHAPE"),
    *("TRAINABLE_POSITION_EMB", "TRAINABLE_PE_MAX_SEQ_LEN", "TRAINING_OPTIMIZED_SHARDING"),
}

_log = logging.getLogger(__name__)


def check(given: BaseExperiment, overrides: Overrides, experiment: BaseExperiment, job: Job, build: Build) -> None:
    """`experiment` and `job` are what `build` made of `given` and `overrides`."""
    cls, flags = type(experiment), overrides.new_settings
    fields = [field for _, config in walk(_parts(job)) for field in config_fields(config).items()]
    read = reads(experiment).by_anyone
    # A function in the config may read a knob of its experiment while the run goes on.
    later = {name for _, x in fields if inspect.isroutine(x) and hasattr(x, "__code__") for name in x.__code__.co_names}

    for name, owner in _set_by_user(given, experiment, overrides).items():
        if name in _FOR_COMMANDS | later:
            continue
        value = raw_knob(experiment, name)
        if name in read:
            is_held = name in PATH_KNOBS or any(_is_named(field, name) and are_same(x, value) for field, x in fields)
            # Another value of a knob of the user's own might do anything, so none is tried.
            if is_held or name in _ALWAYS_MET or name not in _known_knobs() | _shipped_knobs(cls):
                continue
            if not (name in flags or _may_be_lost(experiment, name, owner)):
                continue
            if not _is_lost(given, overrides, experiment, name, job, build):
                continue
            problem = f"{name} has no effect: with these settings, {cls.__name__} is the same for any value of it."
            problem += _way_out(name, job)
            is_refused = name in flags or name not in (*_LOST_BY_PAX, "WARMUP_STEPS")  # Not every schedule has one.
        elif name in flags or name in _shipped_knobs(cls):
            problem = f"{name} has no effect: with these settings, {cls.__name__} does not read it."
            problem += " Leave it out."
            is_refused = name in flags
        elif near_misses.is_used_in_source(cls, name):
            continue
        else:
            meant = near_misses.meant_by(name, [knob for knob in read | _shipped_knobs(cls) if is_knob(knob)])
            if not meant and not is_knob(name):
                continue
            problem = f"{(owner or cls).__name__} sets {name}, but nothing reads it."
            problem += f" Did you mean {meant}? If not, rename or remove it." if meant else ""
            is_refused = meant is not None
        if is_refused and (name in flags or overrides.run is None):  # A run carries on as it began.
            raise ConfigError(problem)
        _log.warning("%s", problem)


def paths_of_flags(
    given: BaseExperiment, overrides: Overrides, experiment: BaseExperiment, job: Job, build: Build
) -> dict[str, list[str]]:
    """For each new flag that sets a knob of the model's class, the paths that change with it."""
    found, table = {}, job.settings()
    for name in sorted(overrides.new_settings & _known_knobs() - _shipped_knobs(BaseExperiment)):
        others = dataclasses.replace(overrides, settings={k: x for k, x in overrides.settings.items() if k != name})
        for value in _other_values(experiment, name):
            with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):  # As in `_is_lost`.
                other = build(_with(given, name, value), others).settings()
                if paths := [path for path in table if other.get(path, table[path]) != table[path]]:
                    found[name] = paths
                    break
    return found


def _set_by_user(given: BaseExperiment, experiment: BaseExperiment, overrides: Overrides) -> dict[str, type | None]:
    """The knobs and other plain attributes that the user has set, each with its class, or None for the instance."""
    found: dict[str, type | None] = dict.fromkeys([*filter(is_knob, overrides.settings), *vars(given)])
    for cls in type(experiment).__mro__:
        for name, value in () if _is_base(cls) else vars(cls).items():
            if is_knob(name):
                found |= {name: cls} if knob_owner(experiment, name) is cls else {}
            elif not (callable(value) or hasattr(value, "__get__")):
                found.setdefault(name, cls)
    return {name: owner for name, owner in found.items() if not name.startswith("_")}


def _is_base(cls: type) -> bool:
    """Whether this is one of Rebec's classes, or a user's copy of one."""
    if cls is object or is_shipped(cls):
        return True
    shipped = {other.__name__ for other in registry.get_all().values() if is_shipped(other)}
    return cls.__name__ in shipped and "task" in vars(cls)


def _shipped_knobs(cls: type) -> set[str]:
    return {name for each in cls.__mro__ if is_shipped(each) for name in vars(each) if is_knob(name)}


@functools.cache
def _known_knobs() -> set[str]:
    """Those of all of Rebec's classes, which a file that is built from pieces has under the same names."""
    return {name for cls in registry.get_all().values() if is_shipped(cls) for name in _shipped_knobs(cls)}


def _is_named(field: str, knob: str) -> bool:
    """As `seq_len` is after MAX_SEQ_LEN, and `dim_per_head` after DIMS_PER_HEAD."""
    return field == knob.lower() or ("_" in field and knob.lower().replace("s_", "_").endswith(field))


def _may_be_lost(experiment: BaseExperiment, name: str, owner: type | None) -> bool:
    """Whether this knob of Rebec's may be lost by mistake: a later class's method replaces things on purpose."""
    lineage = type(experiment).__mro__
    with_code = [cls for cls in lineage if not is_shipped(cls) and any(map(inspect.isfunction, vars(cls).values()))]
    if name not in _shipped_knobs(type(experiment)):
        return False
    if not with_code:
        return any(raw_knob(experiment, knob) is not None for knob in ("OPTIMIZER", "LR_SCHEDULE"))
    return owner is None or lineage.index(owner) <= lineage.index(with_code[0])


def _is_lost(
    given: BaseExperiment, overrides: Overrides, experiment: BaseExperiment, name: str, job: Job, build: Build
) -> bool:
    """Whether the job is the same for other values. Path edits are left out, since they are meant to win."""
    knobs = {knob: text for knob, text in overrides.settings.items() if is_knob(knob)}
    others = dataclasses.replace(overrides, settings={knob: text for knob, text in knobs.items() if knob != name})
    if not (values := list(_other_values(experiment, name))):
        return False
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # What `task()` prints would be about another experiment.
            if len(knobs) < len(overrides.settings):
                job = build(given, dataclasses.replace(overrides, settings=knobs))
            return all(are_same(_parts(job), _parts(build(_with(given, name, x), others))) for x in values)
    except Exception:  # Another value is refused, so the knob does matter.
        return False


def _with(experiment: BaseExperiment, name: str, value: Any) -> BaseExperiment:
    other = copy.copy(experiment)
    vars(other)[name] = value
    return other


def _other_values(experiment: BaseExperiment, name: str) -> Iterator[Any]:
    """A neighbour of the knob's value, and the values that its classes give it."""
    value = raw_knob(experiment, name)
    hint = knob_declarations(experiment).get(name, (None, Any))[1]
    if isinstance(value, bool):
        yield not value
    elif isinstance(value, numbers.Real):
        yield 2 * float(value) or 0.5 if isinstance(value, float) else 2 * int(float(value)) or 1
    elif isinstance(value, enum.Enum):
        yield from [member for member in type(value) if member is not value][:1]
    elif typing.get_origin(hint) is typing.Literal:
        yield from [choice for choice in typing.get_args(hint) if choice != value][:1]
    elif isinstance(value, str):
        yield f"{value}_"
    elif isinstance(value, list | tuple) and value:
        yield type(value)(value[1:])
    for cls in type(experiment).__mro__:
        if name in vars(cls) and not isinstance(other := vars(cls)[name], property) and not are_same(other, value):
            yield other


def _parts(job: Job) -> list[Any]:
    return [job.task_config, job.train_input, list(job.eval_inputs), list(job.mesh_shape)]


def _way_out(name: str, job: Job) -> str:
    paths = [path for path in settings.flatten(job.task_config) if path.endswith(f".{name.lower()}")]
    return f" Leave it out, or set {option(f'--fdl.{paths[0]}')} instead." if len(paths) == 1 else " Leave it out."
