"""Refuses a knob that does not reach the job.

A knob is lost if nothing reads it, or if the job is the same for another value of it. That is accepted where a flag or
a later class has replaced it, where a run began with it, and in the cases that Pax's own files have.
"""

import functools
import inspect
import logging
import re
from typing import Any

from rebec.core.advice import option
from rebec.core.classes import is_shipped
from rebec.core.config import are_same, config_fields, configs_in
from rebec.core.errors import ConfigError
from rebec.experiments import registry, values
from rebec.experiments.base import BaseExperiment
from rebec.experiments.inputs import PATH_KNOBS
from rebec.experiments.knobs import is_knob, is_set_by_user, knob_owner, raw_knob, reads
from rebec.resolving import near_misses
from rebec.resolving.overrides import Overrides
from rebec.resolving.probes import Probe, parts
from rebec.resolving.user_code import lookup
from rebec.runs import settings
from rebec.trainer.job import Job

Fields = list[tuple[str, Any]]

# `sweep` reads the first two, and `decode` the last.
_FOR_COMMANDS = {"SWEEP", "SWEEP_TRIALS", "TOKENIZER"}
# No other value is tried for these. SEED may also seed a global generator, and a schedule may have nothing to fit.
_ALWAYS_MET = {"SEED", "FIT_SCHEDULE"}
# Pax's own files set these where they have no effect. They are layout, so the result is the same.
_LAYOUT_LOST_BY_PAX = {"CHECKPOINT_POLICY", "TRAINING_OPTIMIZED_SHARDING", "DCN_MESH_SHAPE"}
# For each switch, the field that shows whether the job has the part that it is for.
_SWITCHES = {
    "ATTEN_LOGIT_CAP": "atten_logit_cap",
    "TRAINABLE_POSITION_EMB": "max_seq_length",
    "TRAINABLE_PE_MAX_SEQ_LEN": "max_seq_length",
    "WARMUP_STEPS": "warmup_steps",
}

_log = logging.getLogger(__name__)


def check(probe: Probe) -> None:
    """Raises for the first knob that is lost by mistake, and warns of the others that are lost."""
    experiment, overrides, job = probe.experiment, probe.overrides, probe.job
    cls, flags = type(experiment), overrides.new_settings
    configs = configs_in(parts(job))
    fields = [field for config in configs for field in config_fields(config).items()]
    set_fields = [(str(name), x) for config in configs for name, x in config.__arguments__.items() if x is not None]
    read = reads(experiment).by_anyone
    # A function in the config may read a knob of its experiment while the run goes on.
    later = {name for _, x in fields if inspect.isroutine(x) and hasattr(x, "__code__") for name in x.__code__.co_names}

    for name, owner in _set_by_user(probe.given, experiment, overrides).items():
        if name in _FOR_COMMANDS | later:
            continue
        value = raw_knob(experiment, name)
        is_held = _is_held(name, value, set_fields, fields)
        if name in read:
            # Another value of a knob of the user's own might do anything, so none is tried.
            if is_held or name in {*PATH_KNOBS, *_ALWAYS_MET} or name not in _known_knobs() | _shipped_knobs(cls):
                continue
            if not (name in flags or _may_be_lost(experiment, name, owner)) or not probe.is_lost(name):
                continue
            problem = f"{name} has no effect: with these settings, {cls.__name__} is the same for any value of it."
            problem += _way_out(name, job)
            is_refused = name in flags or not _is_harmless(probe, name, owner, fields)
        elif name in flags or name in _shipped_knobs(cls):
            problem = f"{name} has no effect: with these settings, {cls.__name__} does not read it."
            problem += " Leave it out."
            # A class may compute another knob from it, or have a knob of its own by that name.
            is_met = is_held or value is None or near_misses.is_used_in_source(cls, name)
            is_refused = name in flags or not (is_met or _is_harmless(probe, name, owner, fields))
        elif near_misses.is_used_in_source(cls, name):
            continue
        else:
            meant = near_misses.meant_by(name, [knob for knob in read | _shipped_knobs(cls) if is_knob(knob)])
            if not meant and not is_knob(name):
                continue
            problem = f"{(owner or cls).__name__} sets {name}, but nothing reads it."
            problem += f" Did you mean {meant}? If not, rename or remove it." if meant else ""
            is_refused = meant is not None
        if is_refused and (name in flags or not _run_has_had(experiment, overrides, name, owner)):
            raise ConfigError(problem)
        _log.warning("%s", problem)


def paths_of_flags(probe: Probe) -> dict[str, list[str]]:
    """For each new flag that sets a knob of the model's class, the paths that change with it."""
    names = sorted(probe.overrides.new_settings & _known_knobs() - _shipped_knobs(BaseExperiment))
    return {name: paths for name in names if (paths := probe.paths_of(name))}


def record(experiment: BaseExperiment, overrides: Overrides) -> dict[str, str | None]:
    """What the user has set, so that a later start of the run can tell what is new."""
    return {name: _recorded(experiment, name) for name in _set_by_user(experiment, experiment, overrides)}


def _recorded(experiment: BaseExperiment, name: str) -> str | None:
    """A path or a knob of the user's own may hold a secret, so only its name is kept."""
    is_plain = name in _shipped_knobs(type(experiment)) - {*PATH_KNOBS, *_FOR_COMMANDS}
    return values.to_text(raw_knob(experiment, name)) if is_plain else None


def _run_has_had(experiment: BaseExperiment, overrides: Overrides, name: str, owner: type | None) -> bool:
    """Whether the run was last started with this knob, and so carries on with it."""
    if overrides.run is None:
        return False
    if name in overrides.settings:
        return name not in overrides.new_settings
    if (knobs := overrides.run.starts[-1].get("knobs")) is not None:
        return knobs.get(name, ...) == _recorded(experiment, name)
    # Without that record, only the run's copy of the class's file can show that the knob is new.
    module = lookup.module_of(owner) if owner else None
    copies = list((overrides.run.kept / "source").rglob(module.file.name)) if module else []
    is_inherited = name in _shipped_knobs(BaseExperiment)  # Its owner may have it from a mix-in in another file.
    return is_inherited or not copies or any(re.search(rf"\b{name}\b".encode(), x.read_bytes()) for x in copies)


def _is_harmless(probe: Probe, name: str, owner: type | None, fields: Fields) -> bool:
    """Whether the job is what the user asked for, although this knob of a class is lost."""
    if name in _LAYOUT_LOST_BY_PAX or _switches_off_what_is_absent(probe.experiment, name, fields):
        return True
    return name not in probe.overrides.settings and probe.is_replaced_later(name, owner)


def _switches_off_what_is_absent(experiment: BaseExperiment, name: str, fields: Fields) -> bool:
    def is_off(value: Any) -> bool:
        return value is None or (isinstance(value, int | float) and value <= 0)

    switch = "TRAINABLE_POSITION_EMB" if name == "TRAINABLE_PE_MAX_SEQ_LEN" else name
    if name not in _SWITCHES or not is_set_by_user(experiment, switch) or not is_off(raw_knob(experiment, switch)):
        return False
    return all(is_off(value) for field, value in fields if field == _SWITCHES[name])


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


def _is_held(knob: str, value: Any, set_fields: Fields, fields: Fields) -> bool:
    """Whether the fields that are named after a knob hold its value. Their defaults count only if none is set."""
    for candidates in (set_fields, fields):
        if named := [x for field, x in candidates if _is_named(field, knob)]:
            return all(are_same(x, value) for x in named)
    return False


def _is_named(field: str, knob: str) -> bool:
    """As `seq_len` is after MAX_SEQ_LEN, and `dim_per_head` after DIMS_PER_HEAD."""
    if knob in _SWITCHES:
        return field == _SWITCHES[knob]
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


def _way_out(name: str, job: Job) -> str:
    paths = [path for path in settings.flatten(job.task_config) if path.endswith(f".{name.lower()}")]
    return f" Leave it out, or set {option(f'--fdl.{paths[0]}')} instead." if len(paths) == 1 else " Leave it out."
