"""Writes a run's metrics as events for TensorBoard."""

import math
import socket
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary

from rebec.trainer.callbacks.base import Callback, Metrics, Run


class TensorBoard(Callback):
    """Appends each row to an event file at once.

    TensorBoard's own `EventFileWriter` imports TensorFlow if that is installed, and tensorboardX imports PyTorch.
    """

    def on_start(self, run: Run) -> None:
        folder = run.directory.local / "summaries" / "train"
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads the files in the order of their names. Two starts may fall within one second.
        self._path = folder / f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{run.step}"
        _append(self._path, Event(file_version="brain.Event:2"))
        # This makes TensorBoard hide what earlier starts wrote about the steps that are now trained again.
        _append(self._path, Event(step=run.step + 1, session_log=SessionLog(status=SessionLog.START)))

    def on_metrics(self, run: Run, row: Metrics) -> None:
        values = [
            Summary.Value(tag=name, simple_value=value)
            for name, value in row.items()
            if name not in ("step", "time") and value is not None and math.isfinite(value)
        ]
        _append(self._path, Event(step=row["step"], summary=Summary(value=values)))


def _append(path: Path, event: Event) -> None:
    from tensorboard.summary.writer.record_writer import RecordWriter  # Only training pays for this import.

    event.wall_time = time.time()
    with open(path, "ab") as file:
        RecordWriter(file).write(event.SerializeToString())
