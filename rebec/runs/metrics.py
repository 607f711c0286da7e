"""The record of a run's metrics: `metrics.jsonl`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rebec.core import processes
from rebec.core.storage import write_whole


def as_json(document: object) -> str:
    """Returns the document as one line of JSON. JSON has no NaN or infinity, so they become null."""
    return json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None))


def _up_to(step: int, content: bytes) -> tuple[list[bytes], dict[str, Any]]:
    """Returns the lines of the file to keep when resuming from `step`, and the last row among them.

    Only later rows are dropped, along with the broken lines that a kill or a power cut leaves. Any other line stays.
    """
    lines = content.splitlines(keepends=True)
    not_rows: list[bytes] = []
    while lines:
        line = lines.pop()
        try:
            row = json.loads(line)
            if row["step"] <= step:
                return [*lines, line, *reversed(not_rows)], row
        except (ValueError, KeyError, TypeError):
            if line.endswith(b"\n") and b"\0\0" not in line:
                not_rows.append(line)
    return not_rows[::-1], {}


class MetricsLog:
    """Appends rows to the `metrics.jsonl` in `folder`. Only the leader process writes.

    Opening the log drops the rows after `step`, because those steps are about to be trained again.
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
