"""From a job to a running loop. Every check comes before the first write, and before compiling."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Mapping
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from rebec.trainer import checkpoints, memory, warm_start
from rebec.trainer import mesh as meshes
from rebec.trainer.checkpoints import Progress
from rebec.trainer.data import cache
from rebec.trainer.data.base import BaseInput
from rebec.trainer.data.feed import Feed
from rebec.trainer.data.text import TextInput
from rebec.trainer.job import Job
from rebec.trainer.loop import Loop
from rebec.trainer.metrics import MetricsLog
from rebec.trainer.profiling import Profiler
from rebec.trainer.program import Program, TrainState
from rebec.trainer.run_directory import RunDirectory
from rebec.trainer.signals import StopRequest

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


def use_compilation_cache() -> None:
    """Keeps compiled programs in the user's cache folder, unless JAX has been given another."""
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(cache.default_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()  # JAX looks for a cache only once.


def train(
    job: Job, run: RunDirectory, start: Mapping[str, Any], sources: Mapping[str, bytes], options: Options
) -> Result:
    """Trains, or resumes. `start` and `sources` are what rebuilds the job; they are kept in the run directory."""
    use_compilation_cache()
    source, eval_inputs = job.open_input(job.train_input), {x.name: job.open_input(x) for x in job.eval_inputs}
    feed = Feed(source)
    program = job.program(feed.first)
    abstract, settings = program.abstract_state, job.settings() | _fingerprints(source, eval_inputs)
    memory.check(program, memory.bytes_per_device((abstract, [abstract.weights[path] for path in program.trained])))
    resumes = bool(checkpoints.saved(run.checkpoints)) or options.restore_step is not None
    if resumes and run.has_run:
        run.check_same_run(settings, options.allow_config_change)
    first_weights = None if resumes else warm_start.plan(job.task.train, program.weights)
    _introduce(job, program, source)
    lowered = program.train_step.lower(abstract, program.abstract_batch)

    with memory.explained(program), run.claimed(), contextlib.ExitStack() as stack:
        state, progress = None, Progress()
        if resumes:
            _, (state, progress) = checkpoints.read_newest(
                run.checkpoints, options.restore_step, lambda c: c.restore(abstract)
            )
            feed.seek(progress.step, progress.input_position)
        last_step = min(
            job.task.train.num_train_steps, float("inf") if options.stop_after is None else options.stop_after
        )
        has_work = progress.step < last_step and feed.batch is not None
        if has_work:
            _log.info(
                "%s %s. Compiling...",
                f"Resuming from step {progress.step:,} in" if resumes else "Starting in",
                run.path,
            )
            usage = lowered.compile().memory_analysis()
            memory.check(program, memory.bytes_per_device(abstract), usage and usage.temp_size_in_bytes)
        state = state or program.initial_state(first_weights and first_weights(abstract.weights))

        run.set_aside_after(progress.step)
        run.record_start({"step": progress.step, "time": time.time(), **start}, sources, settings)
        metrics = MetricsLog(run.path, progress.step, options.write_summaries and has_work)
        stack.callback(metrics.close)
        if not has_work:
            advice = "Its input has ended." if feed.batch is None else "Raise NUM_TRAIN_STEPS to train on."
            _log.info("The run in %s is already finished, at step %s. %s", run.path, f"{progress.step:,}", advice)
            return Result(progress.step, state, metrics.last_row)

        stop = stack.enter_context(StopRequest())
        saver = None
        if options.save_checkpoints:
            saver = checkpoints.Saver(run.checkpoints, job.task.train.save_max_to_keep, job.task.train.keep_period)
        profiler = Profiler(job.task.train, run.path / "summaries" / "train")
        loop = Loop(program, state, progress, feed, eval_inputs, metrics, saver, profiler, str(run.checkpoints))
        try:
            loop.run(int(last_step), stop)
        finally:
            profiler.close()
            if saver:
                saver.close()
        if feed.batch is None and loop.progress.step < last_step:
            _log.warning("The training input ended at step %d, before NUM_TRAIN_STEPS.", loop.progress.step)
        if saver and loop.progress.step > progress.step:
            _log.info("Saved step %s in %s", f"{loop.progress.step:,}", run.path)
        return Result(loop.progress.step, loop.state, metrics.last_row)


def _fingerprints(source: BaseInput, eval_inputs: Mapping[str, BaseInput]) -> dict[str, str]:
    inputs = {"train_input": source} | {f"eval_inputs[{index}]": x for index, x in enumerate(eval_inputs.values())}
    return {f"{path}.fingerprint": x.corpus.fingerprint for path, x in inputs.items() if isinstance(x, TextInput)}


def _introduce(job: Job, program: Program, source: BaseInput) -> None:
    parameters = sum(weight.size for weight in program.weights.values() if weight.trainable)
    device = jax.devices()[0]
    _log.info(
        "%s: %s parameters on %s (%s)", job.name, f"{parameters:,}", device.device_kind, meshes.describe(program.mesh)
    )
    if isinstance(source, TextInput):
        origin = "No TRAIN_DATA was given, so the text is Python's standard library" if source.paths is None else "Text"
        _log.info("%s: %s tokens, in batches of %d x %d", origin, f"{len(source.span):,}", *source.shape)
    if device.platform == "cpu" and parameters > _LAPTOP_PARAMETERS:
        _log.info("This is a large model for a CPU. On a laptop, try --exp=TinyLm, which learns in about a minute.")
