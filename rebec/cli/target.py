"""From a command's flags to what it works on: an experiment, a run directory, weights."""

import contextlib
import copy
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from rebec import api
from rebec.cli.invocation import Invocation
from rebec.core import storage
from rebec.core.errors import ConfigError
from rebec.core.hints import Arrays
from rebec.experiments.base import BaseExperiment
from rebec.experiments.knobs import raw_knob
from rebec.resolving import pretrained, stored_experiment
from rebec.resolving.overrides import Overrides, set_knobs
from rebec.resolving.resolve import Resolved, attention_needs, resolve
from rebec.resolving.user_code import lookup, snapshot
from rebec.resolving.user_code.code_changes import Code
from rebec.runs import provenance
from rebec.runs.directory import RunDirectory, holds_a_run
from rebec.runs.provenance import Provenance
from rebec.trainer.job import Job
from rebec.trainer.kernels.selection import Cases
from rebec.trainer.kernels.verdicts import Machine
from rebec.trainer.program import Program
from rebec.weights import checkpoints, warm_start

_log = logging.getLogger(__name__)


class Output(NamedTuple):
    """What a command gives back."""

    document: Any  # For --json.
    text: str  # For a person.
    status: int = 0


class Target(NamedTuple):
    resolved: Resolved
    overrides: Overrides
    folder: str  # Of the run, which need not exist.


class Weights(NamedTuple):
    arrays: Arrays
    step: int
    source: str


def find_experiment(spec: str) -> BaseExperiment:
    with lookup.blaming_users_code():
        return lookup.find(spec, snapshot.folder())()


@contextlib.contextmanager
def open_target(invocation: Invocation, reads_weights: bool = False) -> Iterator[Target]:
    with open_experiment(invocation, reads_weights) as (experiment, overrides, folder):
        resolved = resolve(experiment, overrides, invocation.flags.cache_dir, refit=reads_weights)
        if invocation.command == "eval":
            pretrained.check_same_commits(resolved.job)
        if reads_weights and (found := find_provenance(invocation, folder, resolved.job)):
            scored = list(resolved.job.eval_inputs) if invocation.command == "eval" else []
            pretrained.check(*resolved, found, invocation.flags.allow_config_change, scored, trains=False)
            Code(resolved.job).check(found, invocation.flags.allow_config_change)
        yield Target(resolved, overrides, folder)


@contextlib.contextmanager
def open_experiment(
    invocation: Invocation, reads_weights: bool = False
) -> Iterator[tuple[BaseExperiment, Overrides, str]]:
    """The experiment that --exp names, or else that of the run in --job_log_dir; its overrides; and its folder."""
    flags = invocation.flags
    if not flags.exp and not flags.job_log_dir:
        raise ConfigError("Name an experiment, such as --exp=TinyLm, or an existing run with --job_log_dir.")
    with contextlib.ExitStack() as stack:
        if flags.exp:
            experiment = find_experiment(flags.exp)
        else:
            experiment = stack.enter_context(
                stored_experiment.rebuilt(RunDirectory(flags.job_log_dir), flags.trust_remote_code)
            )
        name = type(experiment).__name__
        folder = flags.job_log_dir or api.default_folder(name)
        overrides = Overrides(invocation.settings, next(iter(flags.mesh), None))
        # To train, --exp and its flags say everything. To read weights, the model must be the one that the run has.
        if (
            (reads_weights or not flags.exp)
            and (run := RunDirectory(folder)).has_run
            and run.starts[-1]["name"] == name
        ):
            stored = stored_experiment.stored_overrides(run, with_paths=not flags.exp)
            merged = overrides.over(dataclasses.replace(stored, mesh=None) if reads_weights else stored)
            # A run that only happens to lie in the default folder has no say over other weights.
            if flags.job_log_dir or not pretrained.is_foreign(_init_from(experiment, merged), run):
                overrides = merged
        # A command that only looks at an experiment gives today's, unless it is pointed at a run.
        elif (flags.job_log_dir or invocation.command in ("train", "launch")) and holds_a_run(storage.as_path(folder)):
            overrides = stored_experiment.with_pinned_defaults(overrides, RunDirectory(folder))
        yield experiment, overrides, folder


def _init_from(experiment: BaseExperiment, overrides: Overrides) -> Any:
    set_knobs(experiment := copy.copy(experiment), overrides)
    return raw_knob(experiment, "INIT_FROM")


def survey_kernels(invocation: Invocation) -> tuple[Cases, Machine]:
    """What the kernels of the command's experiment must be tried for."""
    with open_experiment(invocation, reads_weights=invocation.command == "eval") as (experiment, overrides, folder):
        if invocation.command != "eval":
            overrides = stored_experiment.with_kept_tokenizer(experiment, overrides, RunDirectory(folder))
        return attention_needs(experiment, overrides, invocation.flags.cache_dir)


def find_provenance(invocation: Invocation, folder: str, job: Job) -> Provenance | None:
    """What is known of the weights that `read_weights` would read; None if there are none."""
    run = RunDirectory(folder)
    if reads_init_from(invocation, run, job):
        return pretrained.of_first_weights(job)
    return provenance.of_checkpoint(run, invocation.flags.restore_checkpoint_step) if run.has_run else None


def reads_init_from(invocation: Invocation, run: RunDirectory, job: Job) -> bool:
    """It does unless a run was named, or the default folder holds one that began from the same weights."""
    flags, source = invocation.flags, job.task_config.train.init_from
    if flags.job_log_dir or flags.restore_checkpoint_step is not None:
        if pretrained.has_weights(run):
            pretrained.refuse_foreign(job, run)
        return False
    if not source or not pretrained.has_weights(run) or pretrained.is_foreign(source, run):
        return bool(source)
    if "INIT_FROM" in invocation.settings:
        raise ConfigError(
            f"The run in {run.path} began from INIT_FROM={source}, so this may mean either's weights. For the run's, "
            f"pass --job_log_dir={run.path}. For those of INIT_FROM, give the command in another working directory."
        )
    return False


def read_weights(invocation: Invocation, folder: str, job: Job, program: Program) -> Weights:
    """From the run or from INIT_FROM. `open_target` has checked that they mean the same to this job."""
    run, step = RunDirectory(folder), invocation.flags.restore_checkpoint_step
    if reads_init_from(invocation, run, job):
        return Weights(program.initial_weights(warm_start.first_weights(program)), 0, str(job.task.train.init_from))
    abstract = program.abstract_state.weights
    checkpoint, arrays = checkpoints.read_newest(run.checkpoints, step, lambda found: found.read("weights", abstract))
    if not invocation.flags.job_log_dir:
        _log.info("Taking the weights of step %s from %s", f"{checkpoint.step:,}", folder)
    return Weights(arrays, checkpoint.step, str(checkpoint.folder))
