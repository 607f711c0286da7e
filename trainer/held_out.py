"""Lets a job's training input keep evaluation data apart, and keeps its record of that in the run."""

from collections.abc import Mapping
from typing import NamedTuple

from rebec.data.base import BaseInput, History, outline
from rebec.runs.directory import RunDirectory
from rebec.trainer.job import Job
from rebec.weights import checkpoints

FILE = "data/held_out.json"  # Under the run's `experiment` folder.


class Inputs(NamedTuple):
    training: BaseInput
    evaluation: dict[str, BaseInput]  # Without those that have nothing to score.
    kept: dict[str, bytes]  # The files for the run to keep.


def for_training(job: Job, run: RunDirectory | None = None) -> Inputs:
    """Opens the inputs of a start of the run, and tokenises their data."""
    training, evaluation = job.open_input(job.train_input), {x.name: job.open_input(x) for x in job.eval_inputs}
    record, dropped_sets = training.hold_out_for_training(evaluation, _history(run))
    evaluation = {name: source for name, source in evaluation.items() if name not in dropped_sets}
    return Inputs(training, evaluation, {FILE: record} if record else {})


def for_scoring(job: Job, run: RunDirectory | None, evaluation: Mapping[str, BaseInput]) -> list[str]:
    """Makes the inputs serve what the run held out, and refuses what it trained on.

    It returns the names of the sets that the run has trained on by the user's own choice.
    """
    if outline(job.train_input).holds_out_by is None:  # Then there is no need to build the training input.
        return []
    return job.open_input(job.train_input).hold_out_for_scoring(evaluation, _history(run))


def _history(run: RunDirectory | None) -> History | None:
    """Returns None before the first checkpoint, since no weights have seen any data."""
    if run is None or not checkpoints.saved(run.checkpoints):
        return None
    try:
        record = (run.kept / FILE).read_bytes()
    except FileNotFoundError:
        record = None
    settings = run.settings if run.has_settings else {}
    return History(record, settings.get("train_input.part"), settings.get("train_input.fingerprint"))
