"""Decides which of Rebec's added knobs still have to be written into a task after `task()` has returned."""

import copy

from rebec.core.classes import is_shipped
from rebec.core.config import Config, declarations
from rebec.core.errors import ConfigError
from rebec.experiments import optimization, values
from rebec.experiments.added_knobs import LAYOUT_KNOBS, TASK_KNOBS, TRAIN_FIELDS, write, write_schedule
from rebec.experiments.base import BaseExperiment
from rebec.experiments.knobs import forget_reads, knob_owner, raw_knob, reads
from rebec.resolving.overrides import Overrides
from rebec.runs import settings
from rebec.trainer import SingleTask


def apply_remaining(experiment: BaseExperiment, task: Config[SingleTask], overrides: Overrides) -> None:
    """After any `task()`. A flag or a later class wins over it. Any other knob fills only what it left unset."""
    due = [knob for knob in TASK_KNOBS if _is_due(experiment, knob, task) and not _is_its_own(experiment, knob)]
    write(experiment, task, [knob for knob in due if not _was_left_out(experiment, knob, task, overrides)])
    if _began_with_earlier_schedule(experiment, task, overrides):
        write_schedule(experiment, task.train.learner)


def _is_due(experiment: BaseExperiment, knob: str, task: Config[SingleTask]) -> bool:
    owner, lineage = knob_owner(experiment, knob), type(experiment).__mro__
    if owner is BaseExperiment:
        return False
    builder = next(cls for cls in lineage if "task" in vars(cls))
    if owner is None or lineage.index(owner) < lineage.index(builder):
        return True
    if knob in TRAIN_FIELDS:
        return TRAIN_FIELDS[knob] not in task.train.__arguments__
    if knob == "WARMUP_STEPS":  # A new optimizer comes with the default.
        schedule = getattr(task.train.learner.optimizer, "lr_schedule", None)
        return getattr(schedule, "warmup_steps", None) == BaseExperiment.WARMUP_STEPS
    # Every task has an optimizer and a layout. The knob replaces them, unless `apply` did before the user's edits.
    return knob in LAYOUT_KNOBS or knob not in reads(experiment).by_rebec


def _is_its_own(experiment: BaseExperiment, knob: str) -> bool:
    """Whether a Pax file has a knob of this name with a meaning of its own, as c4's LR_SCHEDULE has."""
    if knob not in reads(experiment).by_class:
        return False
    value, lineage = raw_knob(experiment, knob), type(experiment).__mro__
    if knob in optimization.NAMES:  # "cosine" may stand for the file's own schedule.
        builders = lineage[next(index for index, cls in enumerate(lineage) if "task" in vars(cls)) :]
        is_declared = any(vars(cls).get(knob) is not None for cls in builders if not is_shipped(cls))
        return is_declared or optimization.is_unknown_name(knob, value)
    try:
        values.convert(value, declarations(BaseExperiment)[knob][1], knob)
    except ConfigError:
        return True
    return False


def _was_left_out(experiment: BaseExperiment, knob: str, task: Config[SingleTask], overrides: Overrides) -> bool:
    """Whether the run began with what its `task()` made of the knob, and so must carry on with that."""
    if overrides.run is None or knob not in reads(experiment).by_class or knob in overrides.new_settings:
        return False
    before, after = settings.flatten(task), settings.flatten(write(experiment, task.clone(), [knob]))
    return all(overrides.has_stored(path, value) for path, value in before.items() if after.get(path) != value)


def _began_with_earlier_schedule(experiment: BaseExperiment, task: Config[SingleTask], overrides: Overrides) -> bool:
    """Whether the run has followed LR_SCHEDULE, and not the schedule in OPTIMIZER, and so must carry on with that."""
    run = overrides.run
    if run is None or not optimization.has_own_schedule(raw_knob(experiment, "OPTIMIZER")) or not run.has_settings:
        return False
    if raw_knob(experiment, "LR_SCHEDULE") is None or _is_its_own(experiment, "LR_SCHEDULE"):
        return False
    unread = copy.copy(experiment)  # Only a look, which must not count as a reading of the knobs.
    forget_reads(unread)
    write_schedule(unread, learner := task.train.learner.clone())
    table = settings.flatten(learner.optimizer.lr_schedule, "train.learner.optimizer.lr_schedule")
    stored = run.settings  # It lacks the fields that are newer than the run.
    return all(stored.get(path, value) == value for path, value in table.items())
