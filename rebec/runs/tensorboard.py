"""A run's figures as events for TensorBoard."""

import contextlib
import math
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def _as_if_absent(module: str) -> Iterator[None]:
    is_hidden = sys.modules.setdefault(module, None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules[module]


with _as_if_absent("torch"):  # tensorboardX would import it for a type annotation: seconds, and a second CUDA.
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event


class Board:
    """Writes at once. tensorboardX's own writer has a thread, whose death on a full disk would hang the run."""

    def __init__(self, folder: Path, step: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._writer = EventsWriter(str(folder / "events"), f".{step}")  # Two starts may fall within one second.
        self._add(step=step + 1, session_log={"status": "START"})  # TensorBoard then hides older events from here on.

    def write(self, row: Mapping[str, Any]) -> None:
        finite = {name: x for name, x in row.items() if x is not None and math.isfinite(x)}
        values = [{"tag": name, "simple_value": x} for name, x in finite.items() if name not in ("step", "time")]
        self._add(step=row["step"], summary={"value": values})

    def close(self) -> None:
        self._writer.close()

    def _add(self, **fields: Any) -> None:
        self._writer.write_event(Event(wall_time=time.time(), **fields))
        self._writer.flush()
