"""From a job to a running loop. Every check comes before the first write, and before compiling."""

import concurrent.futures
import contextlib
import dataclasses
import logging
import time
from collections.abc import Mapping
from typing import Any

import jax

from rebec.trainer import checkpoints, memory, runtime, warm_start
from rebec.trainer import mesh as meshes
from rebec.trainer.checkpoints import Progress
from rebec.trainer.data.base import BaseInput
from rebec.trainer.data.feed import Feed
from rebec.trainer.data.text import TextInput
from rebec.trainer.job import Job
from rebec.trainer.loop import Loop
from rebec.trainer.metrics import MetricsLog
from rebec.trainer.program import Program, TrainState
from rebec.trainer.run_directory import RunDirectory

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


def train(job: Job, run: RunDirectory, start: Mapping[str, Any], kept: Mapping[str, bytes], options: Options) -> Result:
    """Trains, or resumes. `start` and `kept` are what rebuilds the job; they are kept in the run directory."""
    runtime.use_compilation_cache()
    source, eval_inputs = job.open_input(job.train_input), {x.name: job.open_input(x) for x in job.eval_inputs}
    feed = Feed(source)
    program = job.program(feed.first)
    settings = job.settings() | _fingerprints(source, eval_inputs)
    restore_step, start = options.restore_step, {**start, "restore_step": options.restore_step}
    if run.has_run and all(run.starts[-1][key] == start[key] for key in ("restore_step", "overrides")):
        restore_step = None  # The same command again, as after a preemption, must not roll back again.
    resumes = bool(checkpoints.saved(run.checkpoints)) or restore_step is not None
    if resumes and run.has_run:
        run.check_same_run(settings, options.allow_config_change)
    given = {} if resumes else warm_start.first_weights(program)
    _introduce(job, program, source)
    memory.check(program)
    lowered = program.train_step.lower(program.abstract_state, program.abstract_batch)
    last_step = min(limit for limit in (job.task.train.num_train_steps, options.stop_after) if limit is not None)

    with memory.explained(program), run.claimed():
        if resumes:
            state, progress = _restore(program, run, restore_step)
            feed.seek(progress.step, progress.input_position)
            if progress.step < last_step and feed.batch is not None:
                _log.info("Resuming from step %s in %s. Compiling...", f"{progress.step:,}", run.path)
                memory.check(program, lowered.compile())
        else:
            _log.info("Starting in %s. Compiling...", run.path)
            with concurrent.futures.ThreadPoolExecutor(1) as pool:  # Drawing the weights compiles too.
                compiled = pool.submit(lowered.compile)
                state, progress = program.initial_state(given), Progress()
            memory.check(program, compiled.result())

        run.set_aside_after(progress.step)
        run.record_start({"step": progress.step, "time": time.time(), **start}, kept, settings)
        with contextlib.closing(MetricsLog(run.path, progress.step, options.write_summaries)) as metrics:
            loop = Loop(program, state, progress, feed, eval_inputs, run, metrics, options.save_checkpoints)
            loop.run(last_step)
    return Result(loop.progress.step, loop.state, metrics.last_row)


def _restore(program: Program, run: RunDirectory, step: int | None) -> tuple[TrainState, Progress]:
    return checkpoints.read_newest(run.checkpoints, step, lambda found: found.restore(program.abstract_state))[1]


def _fingerprints(source: BaseInput, eval_inputs: Mapping[str, BaseInput]) -> dict[str, str]:
    inputs = {"train_input": source} | {f"eval_inputs[{index}]": x for index, x in enumerate(eval_inputs.values())}
    return {f"{path}.fingerprint": x.corpus.fingerprint for path, x in inputs.items() if isinstance(x, TextInput)}


def _introduce(job: Job, program: Program, source: BaseInput) -> None:
    parameters, device = program.inventory.parameters, jax.devices()[0]
    _log.info(
        "%s: %s parameters on %s (%s)", job.name, f"{parameters:,}", device.device_kind, meshes.describe(program.mesh)
    )
    if isinstance(source, TextInput):
        origin = "No TRAIN_DATA was given, so the text is Python's standard library" if source.paths is None else "Text"
        _log.info("%s: %s tokens, in batches of %d x %d", origin, f"{len(source.span):,}", *source.shape)
    for kernel in program.inventory.attention_kernels:
        _log.info("%s", kernel)
    if device.platform == "cpu" and parameters > _LAPTOP_PARAMETERS:
        _log.info("This is a large model for a CPU. On a laptop, try --exp=TinyLm, which learns in about a minute.")
