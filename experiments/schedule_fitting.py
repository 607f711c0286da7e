"""Decides which parts of a schedule follow the length of the run: those that the user did not choose."""

from typing import Any

from rebec.core import fiddle_formats
from rebec.core.config import Config
from rebec.data.base import outline
from rebec.experiments.base import BaseExperiment
from rebec.experiments.knobs import is_set_by_user
from rebec.trainer import SingleTask, schedules

_KNOB_OF_FIELD = {"warmup_steps": "WARMUP_STEPS", "decay_end": "DECAY_END"}
_FITTABLE = (schedules.RampAndDecay, schedules.LinearRampupConstant)


class Default(int):
    """A step count that the user did not write into the schedule, so that it may be fitted to the run's length.

    Any later edit of the field replaces it with a plain int.
    """


fiddle_formats.register_value(Default, lambda step: (int(step),))


def mark_defaults(schedule: Config[Any]) -> None:
    """Wraps a schedule's `warmup_steps` and `decay_end` in `Default`, so that they may follow the run's length."""
    for field in _KNOB_OF_FIELD:
        step = getattr(schedule, field, None)
        if step is not None:
            setattr(schedule, field, Default(step))


def reopen(schedule: Config[Any]) -> None:
    """Marks the steps that were fitted to a run's length as `Default` again, so that they follow a new length."""
    fitted = getattr(schedule, "fitted", ())
    for field in _KNOB_OF_FIELD.keys() & set(fitted):
        setattr(schedule, field, Default(getattr(schedule, field)))
    if fitted:
        del schedule.fitted


def open_fields(experiment: object, task: Config[SingleTask]) -> list[str]:
    """Returns the schedule's fields that the user has not set, and that may so be fitted to the run's length.

    Call it right after the last edit of the task.
    """
    schedule: Any = getattr(task.train.learner.optimizer, "lr_schedule", None)
    cls = getattr(schedule, "cls", None)
    if not isinstance(cls, type) or not issubclass(cls, _FITTABLE):
        return []
    fields = [
        field
        for field, knob in _KNOB_OF_FIELD.items()
        if isinstance(getattr(schedule, field, None), Default) and not is_set_by_user(experiment, knob)
    ]
    decays_after_warm_up = getattr(schedule, "decay_start", None) == schedule.warmup_steps + 1
    if "warmup_steps" in fields and decays_after_warm_up:
        fields.append("decay_start")
    return fields


def fit(experiment: BaseExperiment, task: Config[SingleTask], fields: list[str], train_input: Config[Any]) -> None:
    """Fits these fields of the task's learning-rate schedule to the run's length, if FIT_SCHEDULE says so.

    If `train_input` counts epochs, the length is not known yet, and the trainer fits them again once it is.
    """
    fits = experiment._added("FIT_SCHEDULE")
    if fits is None:
        fits = bool(outline(train_input).num_epochs)
    if not fits or not fields:
        return
    schedule = task.train.learner.optimizer.lr_schedule.set(fitted=fields)
    steps = task.train.num_train_steps
    has_own_length = steps == experiment._default_length() and not is_set_by_user(experiment, "NUM_TRAIN_STEPS")
    if has_own_length and "decay_end" in fields:  # A preset may end its decay early, as GPT-3 did.
        steps = min(steps, schedule.decay_end)
    schedules.fit_config(schedule, steps)
