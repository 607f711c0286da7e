"""The mixer, which says whose turn each row is. It keeps no state, and computes in whole numbers."""

import itertools
import math
from collections.abc import Mapping
from fractions import Fraction


class Mixer:
    """Deals rows to numbered sources in exactly the ratios of their weights, and as evenly as whole rows allow.

    The rows are divided between two halves of the sources, and so on within each half. Finding a row's source thus
    takes one step for each halving, whatever the row's index. Each halving puts a count off by less than one row.

        Mixer({0: 3, 1: 1}).turn(7)  # (1, 1): the row is the second that source 1 gives.
    """

    def __init__(self, weights: Mapping[int, float]) -> None:
        self._sources = sorted(source for source, weight in weights.items() if weight)
        ratios = [Fraction(str(weights[source])) for source in self._sources]  # From its text, 0.1 is just a tenth.
        scale = math.lcm(*(ratio.denominator for ratio in ratios))
        self._sums = [0, *itertools.accumulate(int(ratio * scale) for ratio in ratios)]

    def turn(self, row: int) -> tuple[int, int]:
        """Returns the source of the row with this index, and how many of the earlier rows that source has given."""
        low, high = 0, len(self._sources)
        while high - low > 1:
            middle = (low + high) // 2
            earlier = self._in_upper_half(row, low, high)
            if self._in_upper_half(row + 1, low, high) > earlier:
                low, row = middle, earlier
            else:
                high, row = middle, row - earlier
        return self._sources[low], row

    def counts(self, rows: int) -> dict[int, int]:
        """Returns how many of the first `rows` rows each source gives."""
        return dict(zip(self._sources, self._counts(rows, 0, len(self._sources)), strict=True))

    def _counts(self, rows: int, low: int, high: int) -> list[int]:
        if high - low == 1:
            return [rows]
        middle = (low + high) // 2
        upper = self._in_upper_half(rows, low, high)
        return self._counts(rows - upper, low, middle) + self._counts(upper, middle, high)

    def _in_upper_half(self, rows: int, low: int, high: int) -> int:
        """Returns how many of the first `rows` rows of the sources from `low` up to `high` come from the later half."""
        middle = (low + high) // 2
        return rows * (self._sums[high] - self._sums[middle]) // (self._sums[high] - self._sums[low])
