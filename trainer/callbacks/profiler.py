"""Records a profile of a few steps, for TensorBoard, XProf or Perfetto."""

import logging
import time

import jax

from rebec.trainer.callbacks.base import Callback, Run

_log = logging.getLogger(__name__)


class Profiler(Callback):
    """Traces at least `train.profiler_num_steps` steps, for at least `train.profiler_min_duration_sec` seconds."""

    capture_step: int  # The trace begins after this many steps of each start.

    def on_start(self, run: Run) -> None:
        self._folder = run.directory.local / "summaries" / "train"
        self._first_step = run.step + self.capture_step
        self._is_pending = not run.is_last_step
        self._start_time: float | None = None

    def before_step(self, run: Run) -> None:
        if run.step == self._first_step:
            jax.block_until_ready(run.weights)
            jax.profiler.start_trace(self._folder)
            self._is_pending = False
            self._start_time = time.monotonic()
        elif self._has_traced_enough(run):
            jax.block_until_ready(run.weights)
            self._write()

    def on_save(self, run: Run) -> None:
        if run.is_last_step and self._start_time is not None:  # Keep the last save out of the trace.
            self._write()

    def on_end(self, run: Run, error: BaseException | None) -> None:
        if self._is_pending:
            _log.warning("No profile was written: it starts after %d steps.", self.capture_step)
        if self._start_time is not None:
            self._write()

    def _has_traced_enough(self, run: Run) -> bool:
        if self._start_time is None:
            return False
        train = run.program.task.train
        has_steps = run.step >= self._first_step + train.profiler_num_steps
        return has_steps and time.monotonic() - self._start_time >= train.profiler_min_duration_sec

    def _write(self) -> None:
        self._start_time = None
        jax.profiler.stop_trace()
        _log.info("Wrote a profile under %s", self._folder / "plugins" / "profile")
