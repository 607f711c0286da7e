"""Records a profile of a few steps, for TensorBoard, XProf or Perfetto."""

import logging
import time
from pathlib import Path
from typing import Any

import jax

from rebec.trainer.task import Train

_log = logging.getLogger(__name__)


class Profiler:
    def __init__(self, train: Train, folder: Path) -> None:
        self._train, self._folder = train, folder
        self._started: float | None = None
        self._is_due = train.profiler_capture_step is not None

    def before_step(self, steps_done: int, state: Any) -> None:
        """`steps_done` counts from this start of the run."""
        first = self._train.profiler_capture_step
        if steps_done == first:
            jax.block_until_ready(state)
            jax.profiler.start_trace(self._folder)
            self._started, self._is_due = time.monotonic(), False
        elif self._started and first is not None:
            has_steps = steps_done >= first + self._train.profiler_num_steps
            if has_steps and time.monotonic() - self._started >= self._train.profiler_min_duration_sec:
                jax.block_until_ready(state)
                self.close()

    def close(self) -> None:
        if self._is_due:
            _log.warning("No profile was written: it starts after %d steps.", self._train.profiler_capture_step)
        if self._started:
            self._started = None
            jax.profiler.stop_trace()
            _log.info("Wrote a profile under %s", self._folder / "plugins" / "profile")
