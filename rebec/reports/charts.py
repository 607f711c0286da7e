"""The geometry of a chart: its axes, their ticks, and where points fall on them."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from rebec.reports.history import Points

_MOST_TICKS = 7
_LOG_FROM = 8  # The ratio of the highest value to the lowest from which an axis may be logarithmic.
_HEADROOM = 4  # How far above its first value the loss is followed, so that one diverged run flattens no other.


def short(number: float) -> str:
    """As on an axis: 2.5M, 0.003, 1e-06."""
    for size, suffix in ((1e12, None), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(number) >= size:
            return f"{number / size:.4g}{suffix}" if suffix else f"{number:.3g}"
    return f"{number:.4g}"


@dataclasses.dataclass(frozen=True)
class Axis:
    low: float
    high: float
    is_log: bool = False

    def share(self, values: np.ndarray | float) -> np.ndarray:
        """How far along the axis these values lie, from 0 to 1. Those beyond an end lie on it."""
        scale = np.log if self.is_log else np.asarray
        low, high = scale(self.low), scale(self.high)
        return (scale(np.clip(values, self.low, self.high)) - low) / (high - low)

    def ticks(self, finest: float = 0) -> list[float]:
        """Round values, as many as there is room for."""
        if self.is_log:
            decades = range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            choices = [[m * 10.0**d for d in decades for m in within] for within in ((1, 2, 3, 5), (1, 3), (1,))]
            choices.append(choices[-1][:: len(decades) // _MOST_TICKS + 1])
        else:
            unit = max(finest, 10.0 ** math.floor(math.log10((self.high - self.low) / _MOST_TICKS)))
            gaps = [unit * m for m in (1, 2, 5, 10, 20)]
            choices = [[gap * n for n in range(int(self.low // gap), int(self.high // gap) + 2)] for gap in gaps]
        inside = ([tick for tick in choice if self.low <= tick <= self.high] for choice in choices)
        return next(ticks for ticks in inside if len(ticks) <= _MOST_TICKS)


def cap_over(series: Sequence[Points]) -> float:
    """A value far above those at which these series start."""
    firsts = [points[0, 1] for points in series if len(points) and points[0, 1] > 0]
    return _HEADROOM * float(np.median(firsts)) if firsts else math.inf


def value_axis(series: Sequence[Points], from_zero: bool = False, cap: float = math.inf) -> Axis:
    columns = [points[:, 1] for points in series if len(points)] or [np.zeros(1)]
    low, high = min(map(np.min, columns)), min(cap, max(map(np.max, columns)))
    if not from_zero and 0 < _LOG_FROM * low < high:
        return Axis(low / 1.1, high * 1.1, is_log=True)
    margin = 0.05 * max(high - low, abs(high) / 10) or 1  # Wide enough for the labels to differ.
    return Axis(min(low, 0) if from_zero else low - margin, high + margin)


def rate_axis(series: Sequence[Points]) -> Axis:
    """Learning rates rise from nothing, so only their peaks can say whether the axis should be logarithmic."""
    peaks = value_axis([points[[points[:, 1].argmax()]] for points in series if len(points)])
    return dataclasses.replace(peaks, low=peaks.low / 10) if peaks.is_log else value_axis(series, from_zero=True)


@dataclasses.dataclass(frozen=True)
class Chart:
    steps: Axis
    values: Axis
    width: int = 290
    height: int = 160

    def x(self, steps: np.ndarray | float) -> np.ndarray:
        return np.round(self.width * self.steps.share(steps), 1)

    def y(self, values: np.ndarray | float) -> np.ndarray:
        return np.round(self.height * (1 - self.values.share(values)), 1)

    def line(self, points: Points) -> str:
        """An SVG path through the points. It ends on a stroke of no length, so that a single point shows."""
        return f"M{' '.join(self._pairs(points))}h0" if len(points) else ""

    def dots(self, points: Points) -> str:
        return "".join(f"M{pair}h0" for pair in self._pairs(points))

    def _pairs(self, points: Points) -> list[str]:
        return [f"{x:g},{y:g}" for x, y in zip(self.x(points[:, 0]), self.y(points[:, 1]), strict=True)]
