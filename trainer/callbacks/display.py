"""Shows how far a run is: as a bar on a terminal, and as plain lines anywhere else."""

import datetime
import logging
import math
import time

from rich.progress import BarColumn, Progress, TextColumn

from rebec.core import processes, terminal
from rebec.trainer.callbacks.base import Callback, Metrics, Run

_log = logging.getLogger(__name__)


class ProgressDisplay(Callback):
    """Shows the step, the loss, the speed and the time that is left."""

    def on_start(self, run: Run) -> None:
        train = run.program.task.train
        self._first_step = run.step + 1
        self._total_steps = train.num_train_steps
        self._line_interval = train.log_train_output_interval_steps or train.summary_interval_steps
        self._last_line_time = time.monotonic()
        self._bar = Progress(
            TextColumn("step {task.completed:,}/{task.total:,}"),
            BarColumn(24),
            TextColumn("{task.description}"),
            console=terminal.console,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("", completed=run.step, total=self._total_steps)
        if terminal.console.is_terminal and processes.is_leader() and not run.is_last_step:
            self._bar.start()

    def on_step(self, run: Run, metrics: Metrics) -> None:
        step = metrics["step"]
        seconds_left = min((self._total_steps - step) / metrics["steps_per_s"], 1e12)  # A timedelta has a limit.
        time_left = datetime.timedelta(seconds=math.ceil(seconds_left))
        text = f"loss {metrics['loss']:.4f}  {metrics['tokens_per_s']:,.0f} tokens/s  {time_left} left"
        self._bar.update(self._task, completed=step, description=text)

        is_due = step % self._line_interval == 0 or step == self._first_step or run.is_last_step
        if is_due or time.monotonic() - self._last_line_time > terminal.LONGEST_SILENCE_S:
            _log.info("step %s/%s  %s", f"{step:,}", f"{self._total_steps:,}", text, extra={"is_in_bar": True})
            self._last_line_time = time.monotonic()

    def on_save(self, run: Run) -> None:
        if run.is_last_step:  # The run's last messages then appear below the bar.
            self._stop_bar()

    def on_end(self, run: Run, error: BaseException | None) -> None:
        self._stop_bar()

    def _stop_bar(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
