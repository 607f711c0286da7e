"""From a job to a running loop. Every check comes before the first write, and before compiling."""

import concurrent.futures
import dataclasses
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

from rebec.core import accelerators, processes, runtime
from rebec.core import mesh as meshes
from rebec.core.errors import ConfigError
from rebec.core.signals import StopRequest
from rebec.data.base import BaseInput, outline
from rebec.data.feed import Feed
from rebec.runs import retention, trial_save
from rebec.runs.directory import RunDirectory
from rebec.runs.metrics import MetricsLog
from rebec.trainer import held_out, out_of_memory
from rebec.trainer.callbacks import group
from rebec.trainer.job import Job
from rebec.trainer.kernels import selection
from rebec.trainer.loop import Loop
from rebec.trainer.program import Program
from rebec.trainer.task import Train
from rebec.weights import checkpoints
from rebec.weights.checkpoints import Progress
from rebec.weights.state import TrainState

_LAPTOP_PARAMETERS = 50_000_000

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Options:
    """What one start of a run is told, beside the job."""

    stop_after: int | None = None
    restore_step: int | None = None
    allow_config_change: bool = False
    save_checkpoints: bool = True
    write_summaries: bool = True


@dataclasses.dataclass(frozen=True)
class Result:
    step: int
    state: TrainState
    metrics: dict[str, Any]  # The last row of metrics.jsonl.


def train(
    job: Job,
    run: RunDirectory,
    start: Mapping[str, Any],
    kept: Mapping[str, bytes],
    options: Options,
    review_code: Callable[[Program], tuple[Mapping[str, Any], Mapping[str, bytes]]],
) -> Result:
    """Trains, or resumes. `start` and `kept` are what rebuilds the job; they are kept in the run directory.

    `review_code` refuses edited code, and returns more of both for the user's code.
    """
    accelerators.check()
    runtime.use_compilation_cache()
    source, eval_inputs, held_out_record = held_out.for_training(job, run)
    kept = {**kept, **held_out_record}
    feed, eval_readers = Feed(job.reader(source)), {name: job.reader(x) for name, x in eval_inputs.items()}
    settings = job.settings() | fingerprints(source, eval_inputs)
    processes.wait_for_all()  # One may still be tokenising, and a collective would give up on it.
    start = {**start, "restore_step": options.restore_step}
    restore_step = _step_to_roll_back_to(run, start, settings)
    steps = _saved_steps(run)
    resumes = bool(steps) or restore_step is not None
    if steps or (resumes and run.has_run):
        run.check_same_run(settings, options.allow_config_change)
        if own := retention.own_settings(run, settings, start):
            job, settings = _with_train_settings(job, own), settings | own
    if epochs_end := _end_of_epochs(job, source, run if resumes else None, restore_step):
        job = job.ending_by(epochs_end)
    program = job.program(feed.first)
    callbacks = group.for_task(program.task, list(eval_inputs), options.write_summaries)
    code_record, code_files = review_code(program)
    start, kept = {**start, **code_record}, {**kept, **code_files}
    _introduce(job, program, source, epochs_end)
    out_of_memory.check(program)
    start |= {"chosen": _choose_kernels(job, program, run.chosen if resumes else {})}
    with out_of_memory.explained(program):
        given = {} if resumes else job.first_weights(program.model)
    if given:
        _log.info("Weights only: the step count and the optimizer start afresh.")
    lowered = program.train_step.lower(program.abstract_state, program.abstract_batch)
    last_step = min(limit for limit in (job.task.train.num_train_steps, options.stop_after) if limit is not None)

    with out_of_memory.explained(program), run.claimed():
        processes.wait_for_all()
        if _saved_steps(run) != steps:
            raise ConfigError(f"Another process has just trained in {run.path}. Give the same command again.")
        if options.save_checkpoints and (restore_step is not None or max(steps, default=0) < last_step):
            trial_save.run(run.checkpoints)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:  # In a thread, so that signals are heard meanwhile.
            if resumes:
                state, progress = _restore(program, run, restore_step)
                feed.seek(progress.step, progress.input_positions)
                if has_work := progress.step < last_step and feed.batch is not None:
                    _log.info("Resuming from step %s in %s. Compiling...", f"{progress.step:,}", run.path)
                    out_of_memory.check(program, pool.submit(lowered.compile).result())
            else:
                _log.info("Starting in %s. Compiling...", run.path)
                compiled, has_work = pool.submit(lowered.compile), True
                state, progress = program.initial_state(given), Progress()
                out_of_memory.check(program, compiled.result())

        processes.wait_for_all()
        if processes.is_leader():
            run.check_claim()
            run.set_aside_after(progress.step)
        if processes.is_leader() and (has_work or restore_step is not None):  # The record says how it was trained.
            run.record_start({"step": progress.step, "time": time.time(), **start}, kept, settings)
        with StopRequest() as stop:
            metrics = MetricsLog(run.local, progress.step)
            # A run that was given no length lasts as long as its input.
            ends_with_input = bool(epochs_end) or job.task.train.num_train_steps == Train.num_train_steps
            saves = options.save_checkpoints
            loop = Loop(
                program, state, progress, feed, eval_readers, run, metrics, callbacks, stop, saves, ends_with_input
            )
            processes.wait_for_all()
            loop.run(last_step)
            run.publish()
    return Result(loop.progress.step, loop.state, metrics.last_row)


def fingerprints(source: BaseInput, eval_inputs: Mapping[str, BaseInput]) -> dict[str, str]:
    """Returns the fingerprint of each input's data, by its path in the run's settings."""
    inputs = {"train_input": source} | {f"eval_inputs[{index}]": x for index, x in enumerate(eval_inputs.values())}
    return {f"{path}.fingerprint": each.fingerprint_of_data() for path, each in inputs.items()}


def _saved_steps(run: RunDirectory) -> list[int]:
    """Processes that saw different checkpoints would go different ways, and wait for each other."""
    seen = processes.gather([checkpoint.step for checkpoint in checkpoints.saved(run.checkpoints)])
    for process, steps in seen.items():
        if steps != seen[0]:
            raise trial_save.not_shared(run.checkpoints, process)
    return seen[0]


def _with_train_settings(job: Job, values: Mapping[str, Any]) -> Job:
    task = job.task_config.clone()
    task.train.set(**{path.removeprefix("train."): value for path, value in values.items()})
    return dataclasses.replace(job, task_config=task)


def _step_to_roll_back_to(run: RunDirectory, start: Mapping[str, Any], settings: Mapping[str, Any]) -> int | None:
    """The same command again, as after a preemption, must not roll back again."""
    step = start["restore_step"]
    if step is None or not run.has_run or run.changes(settings):
        return step
    if not (last := run.last_rollback) or any(last[key] != start[key] for key in ("restore_step", "overrides")):
        return step
    _log.info("An earlier start already went back to step %s with these settings, so this one carries on.", f"{step:,}")
    return None


def _end_of_epochs(job: Job, source: BaseInput, resumed: RunDirectory | None, step: int | None) -> int | None:
    """Only the tokenised data says which step that is. Earlier starts may have had batches of another size."""
    if not outline(job.train_input).num_epochs:
        return None
    if resumed is None:
        return source.last_step_of_epochs()
    _, progress = checkpoints.read_to_resume(resumed.checkpoints, step, checkpoints.Checkpoint.progress)
    return source.last_step_of_epochs(progress.step, progress.input_positions)


def _restore(program: Program, run: RunDirectory, step: int | None) -> tuple[TrainState, Progress]:
    return checkpoints.read_to_resume(run.checkpoints, step, lambda found: found.restore(program.abstract_state))[1]


def _choose_kernels(job: Job, program: Program, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the record of all that was chosen for the device. `earlier` is that of the start before."""
    device = jax.local_devices()[0].device_kind
    earlier_kernels = earlier["attention"] if earlier.get("device") == device else {}
    kernels = selection.choose(program.model, job.task.train.deterministic, earlier_kernels)
    return {"device": device, "knobs": dict(job.chosen), "attention": kernels}


def _introduce(job: Job, program: Program, source: BaseInput, epochs_end: int | None) -> None:
    parameters, device = program.inventory.parameters, jax.devices()[0]
    where = device.device_kind + f" in {jax.process_count()} processes" * (jax.process_count() > 1)
    _log.info("%s: %s parameters on %s (%s)", job.name, f"{parameters:,}", where, meshes.describe(program.mesh))
    if summary := source.summary_of_data():
        epochs = outline(job.train_input).num_epochs
        ending = f". NUM_EPOCHS={epochs:g} ends at step {epochs_end:,}" if epochs_end else ""
        _log.info("%s%s", summary, ending)
    if job.chosen:
        _log.info("Chosen to suit the device: %s", ", ".join(f"{knob}={x}" for knob, x in job.chosen.items()))
    if device.platform == "cpu" and parameters > _LAPTOP_PARAMETERS and not job.task.train.init_from:
        _log.info("This is a large model for a CPU. On a laptop, try --exp=TinyLm, which learns in about a minute.")
