"""Tells a leak from the ups and downs of a healthy process, over seconds or over days."""

import math
from collections import deque
from itertools import pairwise
from statistics import median
from typing import NamedTuple

_SPANS = 12
_THIRD = _SPANS // 3
_SPAN_SECONDS = tuple(3.0**power for power in range(10))  # From a second to five hours.
_LEAST_GROWTH_BYTES = 128e6
_FLAT_SPANS_ALLOWED = 1
_MOST_UNEVEN = 2.0
_FORESIGHT = 200  # No growth is taken to go on for more than this many times as long as it has.


class Growth(NamedTuple):
    bytes_a_second: float
    seconds: float  # for which it has gone on


class _Scale:
    """The least use in each span. What a step allocates and frees again leaves that as it is."""

    def __init__(self, seconds: float) -> None:
        self.floors: deque[tuple[float, int]] = deque(maxlen=2 * _SPANS + 1)
        self._seconds = seconds
        self._began, self._step, self._floor = -math.inf, -1, (0.0, 0)

    def add(self, now: float, step: int, used: int) -> bool:
        """True if a span has ended. Each holds a step, so that filling a buffer is no leak."""
        is_over = now - self._began >= 0.9 * self._seconds and step > self._step
        if is_over:
            if self._step >= 0:
                self.floors.append(self._floor)
            self._began, self._step = now, step
        if is_over or used < self._floor[1]:
            self._floor = now, used
        return is_over


class GrowthDetector:
    def __init__(self) -> None:
        self._scales = [_Scale(seconds) for seconds in _SPAN_SECONDS]

    def add(self, now: float, step: int, used: int, free: int) -> Growth | None:
        """Steady growth that will use up what is `free`, as far as can be foreseen."""
        ended = [scale.floors for scale in self._scales if scale.add(now, step, used)]
        steady = filter(None, (_steady_growth(list(each)) for each in ended if len(each) > _SPANS))
        near = (each for each in steady if free < _FORESIGHT * each.seconds * each.bytes_a_second)
        return next(near, None)


def _steady_growth(history: list[tuple[float, int]]) -> Growth | None:
    earlier, floors = history[:-_SPANS], history[-_SPANS - 1 :]
    (began, first), (ended, last) = floors[0], floors[-1]
    flat = sum(rate <= 0 for rate in _rates(floors))
    if last - first < _LEAST_GROWTH_BYTES or flat > _FLAT_SPANS_ALLOWED:
        return None
    growth = Growth((last - first) / (ended - began), ended - began)
    # A cache that fills, or an allocator that warms up, grows ever more slowly.
    thirds = _rates(floors[::_THIRD])
    is_uneven = max(thirds) > _MOST_UNEVEN * min(thirds) or thirds[-1] < 0.75 * thirds[0]
    was_faster = len(earlier) > _THIRD and median(_rates(earlier)) > 1.1 * growth.bytes_a_second
    return None if is_uneven or was_faster else growth


def _rates(floors: list[tuple[float, int]]) -> list[float]:
    return [(after - before) / (end - start) for (start, before), (end, after) in pairwise(floors)]
