"""Reduce any number of events to the time that they cover, and to the longest of them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ..intervals import Floats, union
from ..summary import Intervals, no_intervals

KEPT_SPANS = 300  # For each role.
LONGEST_NAME = 120


class Stretches:
    """The time covered by events that arrive in blocks."""

    def __init__(self) -> None:
        self._blocks = [no_intervals()]

    def add(self, start: Floats, end: Floats) -> None:
        self._blocks.append(union(start, end))

    def merged(self) -> Intervals:
        if len(self._blocks) > 1:
            self._blocks = [np.concatenate(self._blocks)]  # Frees the blocks before the sort.
            self._blocks = [union(*self._blocks[0].T)]
        return self._blocks[0]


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

    def events(self) -> list[tuple[str, float, float]]:
        """Each one's name, start and end."""
        self._trim()
        return [(name, start, start - minus_length) for minus_length, start, name in self._kept]

    def _trim(self) -> None:
        self._kept = sorted(self._kept)[:KEPT_SPANS]
        if len(self._kept) == KEPT_SPANS:
            self._least = -self._kept[-1][0]
