"""Refuses a knob that the user has set and that has no effect on the job.

Such a knob is called lost: nothing reads it, or the job is the same for another value of it. That is accepted where a
flag or a subclass has replaced it, where a run began with it, and in the cases that Pax's own files have.
"""

import functools
import inspect
import logging
import re
from collections.abc import Set
from typing import NamedTuple

from rebec.core.advice import option
from rebec.core.classes import is_shipped
from rebec.core.config import Config
from rebec.core.config_trees import are_same, config_fields, configs_in
from rebec.core.errors import ConfigError
from rebec.experiments import registry, values
from rebec.experiments.base import BaseExperiment
from rebec.experiments.decoders import DecoderExperiment
from rebec.experiments.inputs import PATH_KNOBS
from rebec.experiments.knobs import is_knob, is_set_by_user, knob_owner, raw_knob, reads
from rebec.experiments.language import TransformerLmSpmdAdafactor
from rebec.pax import params
from rebec.resolving import near_misses
from rebec.resolving.overrides import Overrides
from rebec.resolving.paths import first_step
from rebec.resolving.probes import Probe, parts
from rebec.resolving.user_code import lookup
from rebec.runs import settings
from rebec.trainer.job import Job

Fields = list[tuple[str, object]]  # The name and the value of each field, over all configs of a job.

# These knobs need not reach the job: `sweep` reads the first two, and `decode` the last.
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
# For each knob that is True or False, the fields of which one is set if the job has the part that it turns on.
_PARTS = {
    "USE_REPEATED_LAYER": ("x_times",),
    "SEPARATE_EMBEDDING": ("separate_embedding_tpl",),
    "USE_ROTARY_POSITION_EMB": ("use_rotary_position_emb", "rope_min_max_timescales"),
    "TRAINABLE_POSITION_EMB": ("max_seq_length",),
    "RELATIVE_BIAS": ("relative_bias_tpl",),
    "ENABLE_DCONV": ("dconv_qkv",),
}
# The field of each other knob that is not named after it.
_FIELDS = _SWITCHES | {
    "SOFTMAX_CAP_LOGITS": "soft_cap_logits",
    "CHECKPOINT_MAX_TO_KEEP": "save_max_to_keep",
    "CHECKPOINT_EVERY_N_STEPS": "save_interval_steps",
    "ADAM_BETA1": "beta1",
    "ADAM_BETA2": "beta2",
}

_log = logging.getLogger(__name__)


class _Problem(NamedTuple):
    message: str
    is_error: bool  # Otherwise the message is only a warning.


def check(probe: Probe) -> None:
    """Raises for the first knob that the user set and that has no effect, or only warns if that is harmless."""
    experiment, overrides = probe.experiment, probe.overrides
    # A flag for a field of a knob counts as a flag for that knob.
    flags = overrides.new_settings | set(map(first_step, overrides.new_settings & overrides.fields_of_knobs.keys()))
    configs = configs_in(parts(probe.job))
    fields = [field for config in configs for field in config_fields(config).items()]
    arguments = [argument for config in configs for argument in config.__arguments__.items()]
    set_fields = [(str(name), value) for name, value in arguments if value is not None]
    read = reads(experiment).by_anyone
    # A function in the config may read a knob of its experiment while the run goes on.
    functions = [value for _, value in fields if inspect.isroutine(value) and hasattr(value, "__code__")]
    read_later = {name for function in functions for name in function.__code__.co_names}

    for name, owner in _set_by_user(probe.original, experiment, overrides).items():
        if name in _FOR_COMMANDS | read_later:
            continue
        is_flag = name in flags
        is_held = _is_held(name, raw_knob(experiment, name), set_fields, fields)
        if name in read:
            problem = None if is_held else _read_without_effect(probe, name, owner, is_flag, fields)
        elif is_flag or name in _shipped_knobs(type(experiment)):
            problem = _never_read(probe, name, owner, is_flag, is_held, fields)
        else:
            problem = _unknown_name(type(experiment), name, owner, read)
        if problem is None:
            continue
        if problem.is_error and (is_flag or not _run_has_had(experiment, overrides, name, owner)):
            raise ConfigError(problem.message)
        _log.warning("%s", problem.message)


def _read_without_effect(probe: Probe, name: str, owner: type | None, is_flag: bool, fields: Fields) -> _Problem | None:
    """Returns the error or warning for a knob that is read but changes nothing in the job, or else None.

    `owner` is the class that set the knob, or None for a flag or the instance.
    """
    cls = type(probe.experiment)
    # Another value of a knob that the user has defined might do anything, so none is tried.
    if name in {*PATH_KNOBS, *_ALWAYS_MET} or name not in _known_knobs() | _shipped_knobs(cls):
        return None
    if not (is_flag or _may_be_lost(probe.experiment, name, owner)) or not probe.is_lost(name):
        return None
    message = f"{name} has no effect: with these settings, {cls.__name__} is the same for any value of it."
    # A knob of Pax's files is the user's own where their code reads it too, as in a branch for another optimizer.
    is_users = name not in _known_knobs() and near_misses.is_used_in_source(cls, name)
    is_error = is_flag or not (is_users or _is_harmless(probe, name, owner, fields))
    return _Problem(message + _way_out(name, probe.job), is_error)


def _never_read(probe: Probe, name: str, owner: type | None, is_flag: bool, is_held: bool, fields: Fields) -> _Problem:
    """Returns the error or warning for a flag, or one of Rebec's knobs, that nothing reads.

    `owner` is the class that set it, if any. `is_held` says that the config has the knob's value anyway.
    """
    cls = type(probe.experiment)
    message = f"{name} has no effect: with these settings, {cls.__name__} does not read it. Leave it out."
    # A class may compute another knob from this one, or have a knob of its own by the same name.
    is_met = is_held or raw_knob(probe.experiment, name) is None or near_misses.is_used_in_source(cls, name)
    is_met = is_met or _repeats_idle_knob(probe.experiment, name)
    return _Problem(message, is_flag or not (is_met or _is_harmless(probe, name, owner, fields)))


def _repeats_idle_knob(experiment: BaseExperiment, name: str) -> bool:
    """Returns whether the knob is one that only Pax's own classes have, and has the value that they give it."""
    values_in_pax = [vars(cls).get(name) for cls in type(experiment).__mro__ if params.module_of(cls)]
    return name not in _known_knobs() and any(are_same(value, raw_knob(experiment, name)) for value in values_in_pax)


def _unknown_name(cls: type[BaseExperiment], name: str, owner: type | None, read: Set[str]) -> _Problem | None:
    """Returns an error if an unread attribute is a misspelt knob or a family's, and a warning for any other knob.

    It returns None if the user's source uses `name`, or if that is no knob's name. `owner` is the class that set it,
    and `read` holds the attributes that were read.
    """
    if near_misses.is_used_in_source(cls, name):
        return None
    message = f"{(owner or cls).__name__} sets {name}, but nothing reads it."
    # A task of the user's own, or a file of Pax's, may have a knob of its own by the same name.
    is_rebecs = is_shipped(cls.task) and not any(map(params.module_of, cls.__mro__))
    if is_rebecs and name in _shipped_knobs(DecoderExperiment) - _shipped_knobs(TransformerLmSpmdAdafactor):
        return _Problem(f"{message} Derive from a family's class, such as Llama or Bert, or remove it.", is_error=True)
    if meant := near_misses.meant_by(name, filter(is_knob, read | _shipped_knobs(cls))):
        return _Problem(f"{message} Did you mean {meant}? If not, rename or remove it.", is_error=True)
    return _Problem(message, is_error=False) if is_knob(name) else None


def paths_of_flags(probe: Probe) -> dict[str, list[str]]:
    """Maps each knob of a built-in model that a flag newly sets to the config paths that change with it."""
    names = sorted(probe.overrides.new_settings & _known_knobs() - _shipped_knobs(BaseExperiment))
    return {name: paths for name in names if (paths := probe.paths_of(name))}


def record(experiment: BaseExperiment, overrides: Overrides) -> dict[str, str | None]:
    """Returns the knobs that the user has set, as text, so that a later start of the run can tell what is new."""
    return {name: _recorded(experiment, name) for name in _set_by_user(experiment, experiment, overrides)}


def _recorded(experiment: BaseExperiment, name: str) -> str | None:
    """Returns the knob's value as text. It is None for a path or a user-defined knob, which may hold a secret."""
    is_plain = name in _shipped_knobs(type(experiment)) - {*PATH_KNOBS, *_FOR_COMMANDS}
    return values.to_text(raw_knob(experiment, name)) if is_plain else None


def _run_has_had(experiment: BaseExperiment, overrides: Overrides, name: str, owner: type | None) -> bool:
    """Returns whether the run was last started with this knob, and so may resume with it."""
    if overrides.run is None:
        return False
    if name in overrides.settings:
        return name not in overrides.new_settings
    knobs = overrides.run.starts[-1].get("knobs")
    if knobs is not None:
        return knobs.get(name, ...) == _recorded(experiment, name)
    # Without that record, only the run's copy of the class's file can show that the knob is new.
    module = lookup.module_of(owner) if owner else None
    copies = list((overrides.run.kept / "source").rglob(module.file.name)) if module else []
    is_inherited = name in _shipped_knobs(BaseExperiment)  # Its owner may have it from a mix-in in another file.
    pattern = rf"\b{name}\b".encode()
    return is_inherited or not copies or any(re.search(pattern, file.read_bytes()) for file in copies)


def _is_harmless(probe: Probe, name: str, owner: type | None, fields: Fields) -> bool:
    """Returns whether the job is what the user asked for, although a knob of class `owner` has no effect."""
    if name in _LAYOUT_LOST_BY_PAX or _switches_off_what_is_absent(probe.experiment, name, fields):
        return True
    if name == "ADAM_CLIP_THRESHOLD" and not is_shipped(type(probe.experiment).task):
        return True  # Files in the style of Pax's nvidia.py build on c4's classes, and then make an Adam of their own.
    return name not in probe.overrides.settings and probe.is_replaced_later(name, owner)


def _switches_off_what_is_absent(experiment: BaseExperiment, name: str, fields: Fields) -> bool:
    def is_off(value: object) -> bool:
        return value is None or (isinstance(value, int | float) and value <= 0)

    switch = "TRAINABLE_POSITION_EMB" if name == "TRAINABLE_PE_MAX_SEQ_LEN" else name
    if name not in _SWITCHES or not is_set_by_user(experiment, switch) or not is_off(raw_knob(experiment, switch)):
        return False
    return all(is_off(value) for field, value in fields if field == _SWITCHES[name])


def _set_by_user(original: BaseExperiment, experiment: BaseExperiment, overrides: Overrides) -> dict[str, type | None]:
    """Maps each knob or other plain attribute that the user has set to its class, or to None for the instance."""
    flags = [*filter(is_knob, overrides.settings), *map(first_step, overrides.fields_of_knobs)]
    owners: dict[str, type | None] = dict.fromkeys([*flags, *vars(original)])
    for cls in type(experiment).__mro__:
        if _is_base(cls):
            continue
        for name, value in vars(cls).items():
            if is_knob(name):
                if knob_owner(experiment, name) is cls:
                    owners[name] = cls
            elif not (callable(value) or hasattr(value, "__get__")):
                owners.setdefault(name, cls)
    return {name: owner for name, owner in owners.items() if not name.startswith("_")}


def _is_base(cls: type) -> bool:
    """Returns whether this is one of Rebec's classes, or a user's copy of one."""
    if cls is object or is_shipped(cls):
        return True
    shipped = {other.__name__ for other in registry.get_all().values() if is_shipped(other)}
    return cls.__name__ in shipped and "task" in vars(cls)


def _shipped_knobs(cls: type) -> set[str]:
    return {name for base in cls.__mro__ if is_shipped(base) for name in vars(base) if is_knob(name)}


@functools.cache
def _known_knobs() -> set[str]:
    """Returns the knobs of all of Rebec's experiments. A file that builds its own task uses the same names."""
    return {name for cls in registry.get_all().values() if is_shipped(cls) for name in _shipped_knobs(cls)}


def _is_held(knob: str, value: object, set_fields: Fields, fields: Fields) -> bool:
    """Returns whether the job has what a knob asks for: its part, or its value in the fields named after it.

    `set_fields` are the fields that were set explicitly. `fields` include defaults, and count only if none of those
    matches the name.
    """
    if knob in _PARTS:
        return value is any(field_value for field, field_value in fields if field in _PARTS[knob])
    for candidates in (set_fields, fields):
        if field_values := [field_value for field, field_value in candidates if _is_named(field, knob)]:
            return all(_holds(field_value, value) for field_value in field_values)
    return False


def _holds(field_value: object, value: object) -> bool:
    """Returns whether a field holds a knob's value. A knob may name a config's class, as c4's LR_SCHEDULE does."""
    if isinstance(field_value, Config) and isinstance(value, str) and "_" in value:
        return getattr(field_value.cls, "__name__", "").lower() == value.replace("_", "")
    return are_same(field_value, value)


def _is_named(field: str, knob: str) -> bool:
    """Returns whether a field is named after a knob: `seq_len` for MAX_SEQ_LEN, `dim_per_head` for DIMS_PER_HEAD."""
    if knob in _FIELDS:
        return field == _FIELDS[knob]
    return field == knob.lower() or ("_" in field and knob.lower().replace("s_", "_").endswith(field))


def _may_be_lost(experiment: BaseExperiment, name: str, owner: type | None) -> bool:
    """Returns whether it could be a mistake that this built-in knob has no effect.

    It is deliberate if a subclass of `owner`, the class that set it, defines methods.
    """
    lineage = type(experiment).__mro__
    with_code = [cls for cls in lineage if not is_shipped(cls) and any(map(inspect.isfunction, vars(cls).values()))]
    if name not in _shipped_knobs(type(experiment)):
        return False
    if not with_code:
        replaces_optimizer = any(raw_knob(experiment, knob) is not None for knob in ("OPTIMIZER", "LR_SCHEDULE"))
        return replaces_optimizer or any(map(params.module_of, lineage))  # Pax's classes overwrite their parents' too.
    return owner is None or lineage.index(owner) <= lineage.index(with_code[0])


def _way_out(name: str, job: Job) -> str:
    paths = [path for path in settings.flatten(job.task_config) if path.endswith(f".{name.lower()}")]
    return f" Leave it out, or set {option(f'--fdl.{paths[0]}')} instead." if len(paths) == 1 else " Leave it out."
