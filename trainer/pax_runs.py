"""Decides from which of its checkpoints a Pax run carries on, and where in the data."""

import logging
from collections.abc import Sequence

from rebec.core import processes
from rebec.core.advice import option
from rebec.data.base import BaseInput
from rebec.runs import trial_save
from rebec.runs.directory import RunDirectory
from rebec.weights.checkpoints import Progress
from rebec.weights.pax_checkpoints import PaxCheckpoint

_log = logging.getLogger(__name__)


def checkpoint_to_resume(run: RunDirectory, own_steps: Sequence[int], step: int | None) -> PaxCheckpoint | None:
    """Returns the Pax checkpoint to resume from, or None if there is none or one of Rebec's is to be used.

    `own_steps` are the steps of Rebec's checkpoints. `step` is the step that was asked for, or None for the latest.
    """
    by_step = {checkpoint.step: checkpoint for checkpoint in run.pax_checkpoints}
    seen = processes.gather(list(by_step))
    for process, steps in seen.items():
        if steps != seen[0]:
            raise trial_save.not_shared(run.path, process)
    if not by_step or step in own_steps:
        return None
    if step is not None:
        return by_step.get(step)
    newest = max(by_step)
    # A start that went back to one of Pax's steps may have been killed before its first save.
    went_back_to = run.last_rollback["restore_step"] if run.last_rollback else newest
    step = max(own_steps, default=went_back_to if went_back_to in by_step else newest)
    if newest > step:
        flag = f"{option('--restore_checkpoint_step')}={newest}"
        _log.info("Pax's checkpoints after step %s are not used. To take its newest, pass %s.", f"{step:,}", flag)
    return None if own_steps else by_step[step]


def progress_at(step: int, source: BaseInput) -> Progress:
    """Returns the progress of a run that resumes from Pax's `step`, with the input's position if it is known."""
    state = source.state_after_batches(step)
    return Progress(step) if state is None else Progress(step, input_positions=[repr(state)])
