"""The training loop."""

import collections
import contextlib
import dataclasses
import enum
import logging
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jaxtyping import Array

from rebec.core import hardware, processes
from rebec.core.hints import Arrays
from rebec.core.signals import StopRequest
from rebec.core.terminal import ProgressDisplay
from rebec.data.feed import Feed
from rebec.data.reader import Reader
from rebec.runs.directory import RunDirectory
from rebec.runs.metrics import MetricsLog
from rebec.runs.retention import Pruner
from rebec.trainer import evaluation
from rebec.trainer.endings import DivergedError, InputEndedError, SkippedSteps
from rebec.trainer.profiling import Profiler
from rebec.trainer.program import Program
from rebec.weights.checkpoints import Progress, Saver
from rebec.weights.state import TrainState

_log = logging.getLogger(__name__)


@jax.jit
def _are_finite(arrays: Arrays) -> Array:
    return jnp.stack([jnp.isfinite(array).all() for array in arrays.values()]).all()


class RunningMode(enum.Flag):
    """What a task's `early_stopping_fn` is told has just run."""

    TRAIN = enum.auto()
    EVAL = enum.auto()

    @property
    def has_train(self) -> bool:
        return RunningMode.TRAIN in self

    @property
    def has_eval(self) -> bool:
        return RunningMode.EVAL in self


@dataclasses.dataclass
class Window:
    """The steps since the last row of metrics."""

    started: float = dataclasses.field(default_factory=time.perf_counter)
    steps: int = 0
    tokens: int = 0
    max_loss: float = -math.inf
    skipped_steps: int = 0


@dataclasses.dataclass
class Loop:
    program: Program
    state: TrainState
    progress: Progress
    feed: Feed
    eval_inputs: Mapping[str, Reader]
    run_directory: RunDirectory
    metrics: MetricsLog
    saves_checkpoints: bool
    ends_with_input: bool  # Whether the run was asked to last as long as its input does.

    def __post_init__(self) -> None:
        self._train = self.program.task.train
        # Each step that is under way, with the input's position before it.
        self._in_flight: collections.deque[tuple[int, str, Arrays]] = collections.deque()
        self._skipped = SkippedSteps(self.progress.skipped_steps)
        self._saved_step = self.progress.step
        self._has_stopped_early = False
        self._first_step = self.progress.step + 1
        self._position = self.feed.position()
        self._saver = Saver(self.run_directory.checkpoints)
        self._pruner = Pruner(self.run_directory.checkpoints, self._train.save_max_to_keep, self._train.keep_period)
        self._profiler = Profiler(self._train, self.run_directory.local / "summaries" / "train")
        self._display = ProgressDisplay(self.progress.step, self._train.num_train_steps)

    def run(self, last_step: int, stop: StopRequest) -> None:
        """Trains until `last_step`, a signal or the end of the input, and saves. Raises if the run has failed."""
        if self.progress.step >= last_step or self.feed.batch is None:
            self._check_ending(last_step)
            state, advice = "already finished, at", "Raise NUM_TRAIN_STEPS"
            if self.feed.batch is None:
                advice = "Its input has ended. If NUM_EPOCHS is set, raise it"
            elif self.progress.step < self._train.num_train_steps:
                state, advice = "already at", "Raise stop_after"
            _log.info("The run is %s step %s. %s to train on.", state, f"{self.progress.step:,}", advice)
            return
        for reader in self.eval_inputs.values():
            reader.skip_passes(self.progress.step // interval if (interval := self._train.eval_interval_steps) else 0)
        with contextlib.closing(self._saver), contextlib.closing(self._profiler), self._display:
            self._train_until(last_step, stop)
        if self.saves_checkpoints:
            _log.info("Saved step %s in %s", f"{self.progress.step:,}", self.run_directory.path)
        self._check_ending(last_step)

    def _check_ending(self, last_step: int) -> None:
        step, has_input_ended = self.progress.step, self.feed.batch is None
        is_finished = step >= self._train.num_train_steps or has_input_ended or self._has_stopped_early
        self._skipped.check(step, is_finished)
        if has_input_ended and step < last_step and not self._has_stopped_early:
            if not self.ends_with_input:
                raise InputEndedError(
                    f"The training input ended at step {step:,} of {self._train.num_train_steps:,}. Make it repeat, "
                    f"or set NUM_TRAIN_STEPS={step}."
                )
            _log.info("The training input ended at step %d, and so does the run.", step)

    def _train_until(self, last_step: int, stop: StopRequest) -> None:
        self._window, is_last = Window(), False
        while not is_last:
            self._start_step()
            # This step stays in flight, so that the device has work while the host reads the figures of the last.
            while len(self._in_flight) > 1:
                self._finish_step(is_last=False)

            is_finished = self.progress.step == self._train.num_train_steps or self.feed.batch is None
            with self._saving_on_failure():  # Here the others hear of a fault in one process's input.
                is_stopped = stop.poll() is not None or self._skipped.are_too_many
            is_last = is_finished or self.progress.step == last_step or is_stopped
            evaluates = self._is_due(self._train.eval_interval_steps, is_finished) and not is_stopped
            logs = self._is_due(self._train.summary_interval_steps, is_last or self.progress.step == self._first_step)
            saves = self._is_due(self._train.save_interval_steps, is_last)
            if logs or evaluates or saves:
                row = self._row(self._finish_step(is_last)) | (self._evaluate() if evaluates else {})
                self.run_directory.check_claim()
                with self._saving_on_failure(can_tell_others=False):
                    self.metrics.write(row)
                with self._saving_on_failure():
                    self._has_stopped_early = evaluates and self._stops_early(row, is_finished)
                is_last = is_last or self._has_stopped_early or self._skipped.are_too_many
                self._saver.raise_if_failed()
                if saves or is_last:  # After a skipped step, an older checkpoint may be the way back.
                    self._save(prunes=self.progress.step not in self._skipped.steps)
                self._window = Window()

    def _is_due(self, interval: int | None, anyway: bool) -> bool:
        return bool(interval) and (anyway or self.progress.step % (interval or 1) == 0)

    def _start_step(self) -> None:
        assert self.feed.batch is not None
        step = self.progress.step + 1
        with self._saving_on_failure(can_tell_others=False):
            self._profiler.before_step(step - self._first_step, self.state)
            self.state, figures = self.program.train_step(self.state, self.feed.batch)
        self._in_flight.append((step, self._position, jax.copy_to_host_async(figures)))
        self.progress, self._position = self.progress._replace(step=step), self.feed.position()
        with self._saving_on_failure():
            self.feed.advance()

    @contextlib.contextmanager
    def _saving_on_failure(self, can_tell_others: bool = True) -> Iterator[None]:
        """A fault in the block must not cost the steps before it.

        Processes can only save together. `can_tell_others` says that the others will next wait for this one in
        `processes.gather`, at this same step, and not on a device.
        """
        try:
            yield
        except (Exception, SystemExit) as error:
            if can_tell_others or jax.process_count() == 1:
                try:
                    self._save_after(error)
                except Exception as second:  # The first error is the cause, and stays the one that is raised.
                    _log.error("Step %d could not be saved: %s", self.progress.step, second)
            raise

    def _save_after(self, error: BaseException) -> None:
        if not isinstance(error, processes.PeerError):
            processes.tell_of_failure()
        while self._in_flight:
            self._finish_step(is_last=True)
        self._save_unsaved_steps()

    def _halt(self, step: int, position: str) -> NoReturn:
        """The state is still that of the step before, since a step that halts the run stops all updates."""
        self._in_flight.clear()
        self.progress, self._position = self.progress._replace(step=step - 1), position
        self._save_unsaved_steps()
        raise evaluation.unknown_label(f"The batch of step {step:,}")

    def _save_unsaved_steps(self) -> None:
        if self.saves_checkpoints and self.progress.step > self._saved_step:
            self._save(prunes=False)
            self._saver.wait()
            _log.info("Saved step %s in %s", f"{self.progress.step:,}", self.run_directory.path)

    def _finish_step(self, is_last: bool) -> dict[str, float]:
        step, position, on_device = self._in_flight.popleft()
        if on_device.pop("halted"):
            self._halt(step, position)
        tokens = int(on_device.pop("batch_tokens"))
        self.progress = self.progress._replace(tokens=self.progress.tokens + tokens)
        figures = {name: float(value) for name, value in on_device.items()}
        window = self._window
        window.steps, window.tokens = window.steps + 1, window.tokens + tokens
        window.max_loss = max(window.max_loss, math.inf if math.isnan(figures["loss"]) else figures["loss"])
        if is_skipped := bool(figures.pop("skipped")):
            window.skipped_steps += 1
            _log.warning("Skipped step %d, whose gradient norm is %g.", step, figures["grad_norm"])
        self._skipped.note(step, is_skipped, figures["grad_norm"])
        seconds = time.perf_counter() - window.started
        interval = self._train.log_train_output_interval_steps or self._train.summary_interval_steps
        as_line = step % interval == 0 or step == self._first_step or is_last
        self._display.update(step, figures["loss"], window.tokens / seconds, seconds / window.steps, as_line)
        return figures

    def _row(self, figures: dict[str, float]) -> dict[str, Any]:
        tokens_per_s = self._window.tokens / (time.perf_counter() - self._window.started)
        known = hardware.of_kind(jax.devices()[0].device_kind)
        peak = known and known.flops
        return {
            "step": self.progress.step,
            **{name: figures.pop(name) for name in ("loss", "learning_rate", "grad_norm")},
            "tokens_per_s": tokens_per_s,
            "mfu": peak and tokens_per_s * self.program.inventory.flops_per_token / (peak * self.program.mesh.size),
            "time": time.time(),
            "tokens": self.progress.tokens,
            "max_loss": self._window.max_loss,
            "skipped_steps": self._window.skipped_steps,
        } | {name: value for name, value in figures.items() if name not in ("step", "time", "tokens")}

    def _evaluate(self) -> dict[str, float]:
        program, weights = self.program, self.state.weights
        with self._saving_on_failure(can_tell_others=False):
            passes = {name: reader.one_pass() for name, reader in self.eval_inputs.items()}
            scores = {name: evaluation.score(program, weights, batches) for name, batches in passes.items()}
            row = {"eval_loss": evaluation.pooled_loss(scores.values())} if scores else {}
        if scores:
            _log.info("step %s  eval_loss %.4f", f"{self.progress.step:,}", row["eval_loss"])
        if not self._train.eval_skip_train and self.feed.batch is not None:
            scores["train"] = evaluation.score(program, weights, [self.feed.batch])
        return row | evaluation.as_row(scores)

    def _stops_early(self, row: Mapping[str, Any], is_finished: bool) -> bool:
        should_stop = self.program.task.early_stopping_fn
        if should_stop is None:
            return False
        as_in_pax = {
            f"eval_test_{name}/metrics/{key.removeprefix(f'eval/{name}/')}": value
            for name in self.eval_inputs
            for key, value in row.items()
            if key.startswith(f"eval/{name}/")
        }
        mode, step = RunningMode.TRAIN | RunningMode.EVAL, self.progress.step
        verdict = should_stop({**row, **as_in_pax}, mode, step, is_finished, str(self.run_directory.checkpoints))
        stops = any(processes.gather(bool(verdict)).values())
        if stops:
            _log.info("The task's early_stopping_fn ends the run at step %d.", step)
        return stops

    def _save(self, prunes: bool) -> None:
        if not _are_finite({path: self.state.weights[path] for path in self.program.trained}):
            raise DivergedError(
                f"The weights are not finite at step {self.progress.step}, so they are not saved. Lower LEARNING_RATE, "
                "or look at the data."
            )
        if self.saves_checkpoints:
            self._saver.wait()
            self.run_directory.check_claim()
            self.run_directory.publish()
            positions = list(processes.gather(self._position).values())
            progress = self.progress._replace(input_positions=positions, skipped_steps=self._skipped.steps)
            self._saver.save(self.state, progress, then=self._pruner.prune if prunes else None)
            self._saved_step = progress.step
