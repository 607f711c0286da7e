"""The record of a run's metrics: `metrics.jsonl`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rebec.core import processes
from rebec.core.storage import write_whole


def as_json(document: Any) -> str:
    """JSON has no NaN or infinity, so those become null."""
    return json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None))


def _up_to(step: int, content: bytes) -> tuple[list[bytes], dict[str, Any]]:
    """The lines to keep, and the last row among them. Only later rows go, and what a kill or a power cut has left."""
    lines, others = content.splitlines(keepends=True), list[bytes]()
    while lines:
        try:
            if (row := json.loads(line := lines.pop()))["step"] <= step:
                return [*lines, line, *reversed(others)], row
        except (ValueError, KeyError, TypeError):
            others += [line] * (line.endswith(b"\n") and b"\0\0" not in line)
    return others[::-1], {}


class MetricsLog:
    """Carries on after `step`. Later rows are dropped, because those steps are about to be trained again.

    Only the leader writes.
    """

    def __init__(self, folder: Path, step: int) -> None:
        self._path = folder / "metrics.jsonl"
        self.last_row: dict[str, Any] = {}
        if processes.is_leader():
            lines, self.last_row = _up_to(step, self._path.read_bytes() if self._path.exists() else b"")
            write_whole(self._path, b"".join(line.rstrip(b"\r\n") + b"\n" for line in lines))

    def write(self, row: Mapping[str, Any]) -> None:
        self.last_row = dict(row)
        if not processes.is_leader():
            return
        with open(self._path, "a", encoding="utf-8") as file:
            print(as_json(self.last_row), file=file)
