"""Splits what ranks wait for each other among its three causes, step by step."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .slow_ranks import Rows, Table, of_the_others


class StepCosts(NamedTuple):
    """Seconds in each step. Together they are what the slowest rank works beyond the mean."""

    stragglers: Table
    turns: Table
    stages: Table
    levelled: Table
    """The work with each straggler as fast as its equals."""


def split_waiting(
    work: Table, equals: list[Rows], slow: NDArray[np.bool_] | None = None
) -> StepCosts:
    """`work` is seconds by rank and step, and `slow` marks the stragglers' among them."""
    sizes, sums, peaks, levelled_peaks = np.array([len(rows) for rows in equals]), [], [], []
    mended = []
    for rows in equals:
        part = work[rows]
        peaks.append(part.max(axis=0))
        if slow is not None and len(rows) > 1 and len(at := np.flatnonzero(slow[rows].any(axis=1))):
            usual = np.minimum(of_the_others(part, at), part[at])
            part[at] = np.where(slow[rows[at]], usual, part[at])
            mended.append((rows[at], part[at]))
        sums.append(part.sum(axis=0))
        levelled_peaks.append(part.max(axis=0))
        del part
    levelled = work.copy() if mended else work
    for rows, values in mended:
        levelled[rows] = values
    slowest = np.max(levelled_peaks, axis=0)
    heaviest = (np.sum(sums, axis=1) / sizes).argmax()
    level, mean = sums[heaviest] / sizes[heaviest], np.sum(sums, axis=0) / sizes.sum()
    return StepCosts(np.max(peaks, axis=0) - slowest, slowest - level, level - mean, levelled)
