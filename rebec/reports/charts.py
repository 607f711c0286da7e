"""The geometry of a chart: its axes, their ticks, and where points fall on them."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from rebec.reports.history import Points

_MAX_TICKS = 7
_LOG_RATIO = 8  # An axis may be logarithmic if its highest value is more than this many times its lowest.
_HEADROOM = 4  # The loss axis ends at this many times the first loss, so that a diverged run flattens no other.
_KNOB_MARGIN = 0.06  # The share of a knob's range that is added at each end of its axis.
_CHARACTERS_ON_AXIS = 150  # About this many characters of labels fit along a knob's axis.


def short(number: float) -> str:
    """Formats a number as an axis label, such as 2.5M, 0.003 or 1e-06."""
    for size, suffix in ((1e12, None), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(number) >= size:
            return f"{number / size:.4g}{suffix}" if suffix else f"{number:.3g}"
    return f"{number:.4g}"


@dataclasses.dataclass(frozen=True)
class Axis:
    """The range of values that an axis covers, on a linear or a logarithmic scale."""

    low: float
    high: float
    is_log: bool = False

    def fraction(self, values: np.ndarray | float) -> np.ndarray:
        """Returns how far along the axis each value lies, from 0 to 1. Values outside the range are clipped."""
        scale = np.log if self.is_log else np.asarray
        low, high = scale(self.low), scale(self.high)
        return (scale(np.clip(values, self.low, self.high)) - low) / (high - low)

    def ticks(self, finest: float = 0) -> list[float]:
        """Returns as many round values as fit on the axis. On a linear axis, they are at least `finest` apart."""
        choices = self._log_ticks() if self.is_log else self._linear_ticks(finest)
        inside = ([tick for tick in choice if self.low <= tick <= self.high] for choice in choices)
        return next(ticks for ticks in inside if len(ticks) <= _MAX_TICKS)

    def _log_ticks(self) -> Iterator[list[float]]:
        """Yields ever sparser sets of ticks."""
        decades = range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
        for multiples in ((1, 2, 3, 5), (1, 3), (1,)):
            yield [multiple * 10.0**decade for decade in decades for multiple in multiples]
        yield [10.0**decade for decade in decades[:: len(decades) // _MAX_TICKS + 1]]

    def _linear_ticks(self, finest: float) -> Iterator[list[float]]:
        """Yields ever sparser sets of ticks."""
        unit = max(finest, 10.0 ** math.floor(math.log10((self.high - self.low) / _MAX_TICKS)))
        for multiple in (1, 2, 5, 10, 20):
            gap = unit * multiple
            yield [gap * index for index in range(int(self.low // gap), int(self.high // gap) + 2)]


def cap_over(series: Sequence[Points]) -> float:
    """Returns an upper limit for an axis, well above the values at which these series start."""
    firsts = [points[0, 1] for points in series if len(points) and points[0, 1] > 0]
    return _HEADROOM * float(np.median(firsts)) if firsts else math.inf


def value_axis(series: Sequence[Points], from_zero: bool = False, cap: float = math.inf) -> Axis:
    """Returns an axis that covers the series' values up to `cap`. It is logarithmic if they span a wide range."""
    columns = [points[:, 1] for points in series if len(points)] or [np.zeros(1)]
    low = min(map(np.min, columns))
    high = min(cap, max(map(np.max, columns)))
    if not from_zero and 0 < _LOG_RATIO * low < high:
        return Axis(low / 1.1, high * 1.1, is_log=True)
    margin = 0.05 * max(high - low, abs(high) / 10) or 1  # The axis must be wide enough for its labels to differ.
    return Axis(min(low, 0) if from_zero else low - margin, high + margin)


def rate_axis(series: Sequence[Points]) -> Axis:
    """Returns an axis for learning rates. They warm up from zero, so only their peaks decide if it is logarithmic."""
    peaks = value_axis([points[[points[:, 1].argmax()]] for points in series if len(points)])
    return dataclasses.replace(peaks, low=peaks.low / 10) if peaks.is_log else value_axis(series, from_zero=True)


def label(value: float | str) -> str:
    """Formats a knob's value, such as 1024, 0.003 or gelu."""
    return value if isinstance(value, str) else f"{value:.8g}"


@dataclasses.dataclass(frozen=True)
class KnobAxis:
    """The values of a knob along an axis. Without a scale, they are spaced evenly."""

    values: Sequence[float | str]
    scale: Axis | None = None

    @property
    def is_log(self) -> bool:
        return self.scale is not None and self.scale.is_log

    def fraction(self, value: float | str) -> float:
        if self.scale:
            return float(self.scale.fraction(float(value)))
        return (self.values.index(value) + 0.5) / len(self.values)

    def ticks(self) -> list[tuple[float, str]]:
        """Returns the place and the label of each tick. The ticks are the values themselves, if those have room."""
        places = list(map(self.fraction, self.values))
        room = int(_CHARACTERS_ON_AXIS * min(np.diff(places), default=1))
        labels = list(map(label, self.values))
        if self.scale and max(map(len, labels)) >= room:
            return [(self.fraction(tick), short(tick)) for tick in self.scale.ticks()]
        # Long values, such as paths, differ at their ends.
        labels = [text if len(text) < room else "…" + text[len(text) - room + 2 :] for text in labels]
        return list(zip(places, labels, strict=True))


def knob_axis(values: Sequence[float | str]) -> KnobAxis:
    """Returns an axis for distinct, sorted values. It is logarithmic if that spaces them more evenly."""
    if len(values) < 2 or any(isinstance(value, str) for value in values):
        return KnobAxis(values)
    numbers = np.array(values, dtype=float)
    low, high = numbers[0], numbers[-1]

    def widest_gap(places: np.ndarray) -> float:
        return float(np.diff(places).max() / np.ptp(places))

    if low > 0 and high > 2 * low and widest_gap(np.log(numbers)) < widest_gap(numbers):
        factor = (high / low) ** _KNOB_MARGIN
        return KnobAxis(values, Axis(low / factor, high * factor, is_log=True))
    margin = _KNOB_MARGIN * (high - low)
    return KnobAxis(values, Axis(low - margin, high + margin))


@dataclasses.dataclass(frozen=True)
class Chart:
    """A pair of axes and their size in pixels. It maps steps and values to SVG coordinates."""

    steps: Axis
    values: Axis
    width: int = 290
    height: int = 160

    def x(self, steps: np.ndarray | float) -> np.ndarray:
        return np.round(self.width * self.steps.fraction(steps), 1)

    def y(self, values: np.ndarray | float) -> np.ndarray:
        return np.round(self.height * (1 - self.values.fraction(values)), 1)

    def line(self, points: Points) -> str:
        """Returns an SVG path through the points. It ends in a stroke of zero length, so that a single point shows."""
        return f"M{' '.join(self._pairs(points))}h0" if len(points) else ""

    def dots(self, points: Points) -> str:
        """Returns an SVG path with a dot at each point."""
        return "".join(f"M{pair}h0" for pair in self._pairs(points))

    def _pairs(self, points: Points) -> list[str]:
        return [f"{x:g},{y:g}" for x, y in zip(self.x(points[:, 0]), self.y(points[:, 1]), strict=True)]
