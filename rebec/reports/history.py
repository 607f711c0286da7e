"""A run's metrics, cut down to what a chart can show."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
from jaxtyping import Float

from rebec.runs.directory import RunDirectory

Points = Float[np.ndarray, "N 2"]  # A step and a value in each row.

_ROWS_AT_ONCE = 50_000
_SPIKE = 1.1  # A loss between two rows is drawn if it is this many times the loss of both.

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
    last_step: int
    tokens_per_s: float | None  # The median.
    series: dict[str, Points]  # By the name of a field; and "spikes" and "not_finite", of the loss.


def read(run: RunDirectory, buckets: int) -> History:
    """Each series keeps at most two points for each of `buckets` stretches of steps."""
    chunks, file = [np.empty((0, len(_Row.__struct_fields__)))], run.path / "metrics.jsonl"
    if file.exists():
        with file.open("rb") as lines:
            rows = _decode(lines, str(file))
            while chunk := list(map(msgspec.structs.astuple, itertools.islice(rows, _ROWS_AT_ONCE))):
                chunks.append(np.array(chunk, dtype=float))  # None becomes NaN.
    columns = dict(zip(_Row.__struct_fields__, np.concatenate(chunks).T, strict=True))
    steps, loss, highest = columns.pop("step"), columns["loss"], columns.pop("max_loss")
    neighbours = np.fmax(loss, np.concatenate([loss[:1], loss[:-1]]))
    columns["spikes"] = np.where(highest > _SPIKE * np.abs(neighbours), highest, np.nan)
    columns["not_finite"] = np.where(np.isnan(loss), 0, np.nan)
    speeds = columns["tokens_per_s"][np.isfinite(columns["tokens_per_s"])]
    return History(
        last_step=int(steps.max(initial=0)),
        tokens_per_s=float(np.median(speeds)) if len(speeds) else None,
        series={name: thin(np.stack([steps, values], axis=1), buckets) for name, values in columns.items()},
    )


def _decode(lines: Iterable[bytes], file: str) -> Iterator[_Row]:
    decode, damaged = msgspec.json.Decoder(_Row, strict=False).decode, 0
    for line in lines:
        try:
            yield decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError):
            damaged += line.endswith(b"\n") and not line.isspace()  # The last line may still be being written.
    if damaged:
        _log.warning("Left out %s lines of %s, which are no rows of metrics.", f"{damaged:,}", file)


def thin(points: Points, buckets: int) -> Points:
    """Keeps the ends, and the lowest and highest point of each stretch of steps, so that no spike is lost."""
    points = points[np.isfinite(points[:, 1])]
    if len(points) <= 2 * buckets:
        return points
    steps, values = points.T
    starts = np.searchsorted(steps, np.linspace(steps[0], steps[-1], buckets, endpoint=False))
    stretches = itertools.pairwise(np.unique([*starts, len(points)]))
    extremes = [start + pick(values[start:end]) for start, end in stretches for pick in (np.argmin, np.argmax)]
    return points[np.unique([0, *extremes, len(points) - 1])]
