"""Reduce any number of events to the time that they cover, and to the longest of them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

KEPT_SPANS = 300  # For each role.
LONGEST_NAME = 120

Nanoseconds = NDArray[np.int64]


def union(start: Nanoseconds, end: Nanoseconds) -> Nanoseconds:
    """Sorted, disjoint intervals of shape (n, 2) that cover the same time."""
    if not len(start):
        return np.empty((0, 2), np.int64)
    start, end = np.sort(start, kind="stable"), np.sort(end, kind="stable")
    gaps = start[1:] > end[:-1]
    return np.column_stack((start[np.append(True, gaps)], end[np.append(gaps, True)]))


def subtract(intervals: Nanoseconds, holes: Nanoseconds) -> Nanoseconds:
    """What is left of sorted, disjoint intervals outside others of the same kind."""
    if not len(holes) or not len(intervals):
        return intervals
    limits = np.iinfo(np.int64)
    outside = np.concatenate(([limits.min], intervals.ravel(), [limits.max])).reshape(-1, 2)
    return union(*np.concatenate((outside, holes)).T).ravel()[1:-1].reshape(-1, 2)


class Stretches:
    """The time covered by events that arrive in blocks."""

    def __init__(self) -> None:
        self._blocks = [np.empty((0, 2), np.int64)]

    def add(self, start: Nanoseconds, end: Nanoseconds) -> None:
        lasting = end > start
        self._blocks.append(union(start[lasting], end[lasting]))

    def merged(self) -> Nanoseconds:
        if len(self._blocks) > 1:
            self._blocks = [np.concatenate(self._blocks)]  # Frees the blocks before the sort.
            self._blocks = [union(*self._blocks[0].T)]
        return self._blocks[0]


class Longest:
    """The longest of the events that arrive in blocks, whatever their order."""

    def __init__(self) -> None:
        self._kept: list[tuple[int, int, str]] = []  # Minus the length, the start, the name
        self._least = 1

    def add(
        self,
        start: Nanoseconds,
        end: Nanoseconds,
        indices: NDArray[np.intp],
        name_at: Callable[[int], str],
    ) -> None:
        length = end - start
        if len(length) > KEPT_SPANS:
            self._least = max(self._least, int(np.partition(length, -KEPT_SPANS)[-KEPT_SPANS]))
        long = (length >= self._least).nonzero()[0]
        names = [name_at(index)[:LONGEST_NAME] for index in indices[long].tolist()]
        self._kept += zip((-length[long]).tolist(), start[long].tolist(), names, strict=True)
        if len(self._kept) > 2 * KEPT_SPANS:
            self._trim()

    def events(self) -> list[tuple[str, int, int]]:
        """Each one's name, start and end."""
        self._trim()
        return [(name, start, start - minus_length) for minus_length, start, name in self._kept]

    def _trim(self) -> None:
        self._kept = sorted(self._kept)[:KEPT_SPANS]
        if len(self._kept) == KEPT_SPANS:
            self._least = -self._kept[-1][0]
