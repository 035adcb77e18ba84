"""Reduce any number of events to the time that they cover, and to the longest of them."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ...intervals import Floats, Intervals, no_intervals, union

KEPT_SPANS = 300  # So many of the longest events of each role are kept by name.
LONGEST_NAME = 120
_LONGEST_PACK = 8


class Stretches:
    """The time covered by events that arrive in blocks. Past `most` intervals, they are packed."""

    def __init__(self, most: float = math.inf) -> None:
        self.was_packed = False
        self._blocks = [no_intervals()]
        self._most, self._count = most, 0

    def add(self, start: Floats, end: Floats) -> None:
        self._blocks.append(union(start, end))
        self._count += len(self._blocks[-1])
        if self._count > self._most:
            self._blocks, self.was_packed = [_packed(self.merged())], True
            self._count = len(self._blocks[0])

    def merged(self) -> Intervals:
        if len(self._blocks) > 1:
            self._blocks = [np.concatenate(self._blocks)]  # Frees the blocks before the sort.
            self._blocks = [union(*self._blocks[0].T)]
        return self._blocks[0]


def _packed(intervals: Intervals) -> Intervals:
    """About half as many, of the same total length: close neighbours are moved up to each other."""
    if len(intervals) < 2:
        return intervals
    gaps = intervals[1:, 0] - intervals[:-1, 1]
    leads = np.append(True, gaps > np.partition(gaps, len(gaps) // 2)[len(gaps) // 2])
    leads[::_LONGEST_PACK] = True
    starts = intervals[leads, 0]
    lengths = np.add.reduceat(intervals[:, 1] - intervals[:, 0], leads.nonzero()[0])
    return np.column_stack((starts, starts + lengths))


class Longest:
    """The longest of the events that arrive in blocks, whatever their order."""

    def __init__(self) -> None:
        self._kept: list[tuple[float, float, str]] = []  # Minus the length, the start, the name
        self._least = 1.0

    def add(
        self,
        start: Floats,
        end: Floats,
        indices: NDArray[np.intp],
        name_at: Callable[[int], str],
    ) -> None:
        length = end - start
        if len(length) > KEPT_SPANS:
            self._least = max(self._least, float(np.partition(length, -KEPT_SPANS)[-KEPT_SPANS]))
        long = (length >= self._least).nonzero()[0]
        names = [name_at(index)[:LONGEST_NAME] for index in indices[long].tolist()]
        self._kept += zip((-length[long]).tolist(), start[long].tolist(), names, strict=True)
        if len(self._kept) > 2 * KEPT_SPANS:
            self._trim()

    def events(self) -> tuple[list[str], Floats, Floats]:
        """Their names, starts and ends."""
        self._trim()
        minus_lengths, starts = np.array([each[:2] for each in self._kept]).reshape(-1, 2).T
        return [each[2] for each in self._kept], starts, starts - minus_lengths

    def _trim(self) -> None:
        self._kept = sorted(self._kept)[:KEPT_SPANS]
        if len(self._kept) == KEPT_SPANS:
            self._least = -self._kept[-1][0]
