"""Reads a run's metrics, and downsamples them to what a chart can show."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
import numpy as np
from jaxtyping import Float

from rebec.runs.directory import RunDirectory

Points = Float[np.ndarray, "N 2"]  # A step and a value in each row.

_ROWS_AT_ONCE = 50_000
_SPIKE = 1.1  # A loss between two logged steps is a spike if it exceeds this many times the loss at both.

_log = logging.getLogger(__name__)


class _Row(msgspec.Struct, gc=False):
    step: int
    loss: float | None = None
    max_loss: float | None = None
    eval_loss: float | None = None
    learning_rate: float | None = None
    grad_norm: float | None = None
    tokens_per_s: float | None = None


@dataclasses.dataclass(frozen=True)
class History:
    """The downsampled metrics of one run."""

    last_step: int
    tokens_per_s: float | None  # The median over the logged steps.
    series: dict[str, Points]  # One series for each metric, and the loss's "spikes" and "not_finite" steps.

    def at_end(self, metric: str) -> float | None:
        """Returns a metric's value at the last step, or None if it is missing or not finite there."""
        points = self.series[metric]
        return float(points[-1, 1]) if len(points) and points[-1, 0] == self.last_step else None


def read(run: RunDirectory, buckets: int) -> History:
    """Returns a run's metrics. The steps are divided into `buckets` ranges, each of which keeps two points."""
    columns = _columns(run.path / "metrics.jsonl")
    steps = columns.pop("step")
    highest = columns.pop("max_loss")  # The highest loss since the previous row.
    loss = columns["loss"]
    neighbours = np.fmax(loss, np.concatenate([loss[:1], loss[:-1]]))
    columns["spikes"] = np.where(highest > _SPIKE * np.abs(neighbours), highest, np.nan)
    columns["not_finite"] = np.where(np.isnan(loss), 0, np.nan)
    speeds = columns["tokens_per_s"][np.isfinite(columns["tokens_per_s"])]
    return History(
        last_step=int(steps.max(initial=0)),
        tokens_per_s=float(np.median(speeds)) if len(speeds) else None,
        series={name: thin(np.stack([steps, values], axis=1), buckets) for name, values in columns.items()},
    )


def _columns(file: Path) -> dict[str, Float[np.ndarray, " N"]]:
    """Returns each field of `_Row` as an array, with NaN where a row lacks the field."""
    chunks = [np.empty((0, len(_Row.__struct_fields__)))]
    if file.exists():
        with file.open("rb") as lines:
            rows = map(msgspec.structs.astuple, _decode(lines, str(file)))
            while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
                chunks.append(np.array(chunk, dtype=float))
    return dict(zip(_Row.__struct_fields__, np.concatenate(chunks).T, strict=True))


def _decode(lines: Iterable[bytes], file: str) -> Iterator[_Row]:
    decode = msgspec.json.Decoder(_Row, strict=False).decode
    damaged = 0
    for line in lines:
        try:
            yield decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError):
            if line.endswith(b"\n") and not line.isspace():  # A line without its newline may still be being written.
                damaged += 1
    if damaged:
        _log.warning("Left out %s lines of %s, which are not rows of metrics.", f"{damaged:,}", file)


def thin(points: Points, buckets: int) -> Points:
    """Returns the end points, and the lowest and highest point in each bucket of steps, so that no spike is lost."""
    points = points[np.isfinite(points[:, 1])]
    if len(points) <= 2 * buckets:
        return points
    steps, values = points.T
    starts = np.searchsorted(steps, np.linspace(steps[0], steps[-1], buckets, endpoint=False))
    extremes = []
    for start, end in itertools.pairwise(np.unique([*starts, len(points)])):
        extremes += [start + np.argmin(values[start:end]), start + np.argmax(values[start:end])]
    return points[np.unique([0, *extremes, len(points) - 1])]
