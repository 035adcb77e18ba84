"""Sets of time, held as sorted and disjoint intervals."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
Intervals = Floats  # Of shape (n, 2): starts and ends.


def no_intervals() -> Intervals:
    return np.empty((0, 2))


def union(starts: Floats, ends: Floats) -> Intervals:
    """Merge intervals given in any order. Empty ones vanish."""
    kept = ends > starts
    if not kept.any():
        return no_intervals()
    order = np.argsort(starts[kept], kind="stable")
    starts, reach = starts[kept][order], np.maximum.accumulate(ends[kept][order])
    gaps = starts[1:] > reach[:-1]
    return np.column_stack((starts[np.append(True, gaps)], reach[np.append(gaps, True)]))


def join(*sets: Intervals) -> Intervals:
    together = np.concatenate(sets)
    return union(together[:, 0], together[:, 1])


def intersect(first: Intervals, second: Intervals) -> Intervals:
    low = np.searchsorted(second[:, 1], first[:, 0], side="right")
    counts = np.maximum(np.searchsorted(second[:, 0], first[:, 1]) - low, 0)
    left = np.repeat(np.arange(len(first)), counts)
    right = np.arange(len(left)) + np.repeat(low - (np.cumsum(counts) - counts), counts)
    return np.column_stack(
        (
            np.maximum(first[left, 0], second[right, 0]),
            np.minimum(first[left, 1], second[right, 1]),
        )
    )


def subtract(first: Intervals, second: Intervals) -> Intervals:
    return intersect(first, np.concatenate(([-np.inf], second.ravel(), [np.inf])).reshape(-1, 2))


def length(intervals: Intervals) -> float:
    return float((intervals[:, 1] - intervals[:, 0]).sum())


def covered(intervals: Intervals, starts: Floats, ends: Floats) -> Floats:
    """How much of each stretch lies inside `intervals`."""
    if not len(intervals):
        return np.zeros(len(starts))
    totals = np.append(0.0, np.cumsum(intervals[:, 1] - intervals[:, 0]))
    edges, before = intervals.ravel(), np.repeat(totals, 2)[1:-1]
    inside: Floats = np.interp(ends, edges, before) - np.interp(starts, edges, before)
    return np.maximum(inside, 0.0)


def coarsen(intervals: Intervals, most: int) -> Intervals:
    """Close the narrowest gaps until at most `most` intervals are left."""
    if len(intervals) <= most:
        return intervals
    gaps = intervals[1:, 0] - intervals[:-1, 1]
    kept = np.sort(np.argsort(-gaps, kind="stable")[: most - 1])
    return np.column_stack(
        (intervals[np.append(0, kept + 1), 0], intervals[np.append(kept, -1), 1])
    )
