"""The record of a run's figures: `metrics.jsonl`, and the same for TensorBoard."""

import json
import re
from pathlib import Path
from typing import Any

from rebec.trainer.cluster import processes
from rebec.trainer.storage import write_whole


def as_json(document: Any) -> str:
    """JSON has no NaN or infinity, so those become null."""
    return json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None))


class MetricsLog:
    """Carries on after `step`. Later rows are dropped, because those steps are about to be trained again.

    Only the leader writes.
    """

    def __init__(self, folder: Path, step: int, tensorboard: bool) -> None:
        self._path = folder / "metrics.jsonl"
        lines = (
            self._path.read_bytes().splitlines(keepends=True) if processes.is_leader() and self._path.exists() else []
        )
        # A kill can leave the last line unfinished, and a power cut can leave zeros in it.
        while lines and (not re.fullmatch(rb"{[^\0]*}\n", lines[-1]) or json.loads(lines[-1])["step"] > step):
            lines.pop()
        if processes.is_leader():
            write_whole(self._path, b"".join(lines))
        self.last_row: dict[str, Any] = json.loads(lines[-1]) if lines else {}
        self._board = None
        if tensorboard and processes.is_leader():
            from rebec.trainer.board import Board  # Other commands are spared its import.

            self._board = Board(folder / "summaries" / "train", step)

    def write(self, row: dict[str, Any]) -> None:
        self.last_row = row
        if not processes.is_leader():
            return
        with open(self._path, "a", encoding="utf-8") as file:
            print(as_json(row), file=file)
        if self._board:
            self._board.write(row)

    def close(self) -> None:
        if self._board:
            self._board.close()
