"""Grouping the rows of parallel arrays."""

import numpy as np
from numpy.typing import NDArray

from .intervals import Floats, Ints


def labels(*columns: NDArray[np.generic]) -> Ints:
    """Number the distinct rows from 0, in sorted order with the first column leading."""
    order = np.lexsort(columns[::-1])
    changes = np.zeros(len(order), dtype=np.bool_)
    for column in columns:
        ordered = column[order]
        changes[1:] |= ordered[1:] != ordered[:-1]
    numbers = np.empty(len(order), dtype=np.int64)
    numbers[order] = np.cumsum(changes)
    return numbers


def split_by(rows: Ints, *columns: NDArray[np.generic]) -> list[Ints]:
    """Split `rows` where the whole `columns` differ. Each part keeps its order."""
    if not len(rows):
        return []
    numbers = labels(*(column[rows] for column in columns))
    return np.split(rows[np.argsort(numbers, kind="stable")], np.cumsum(np.bincount(numbers))[:-1])


def least_by(numbers: Ints, values: Floats) -> Ints:
    """For each distinct number (none is negative), ascending, the row with the least value."""
    order = np.lexsort((values, numbers))
    return order[np.flatnonzero(np.diff(numbers[order], prepend=-1))]


def spread(rows: Ints, most: int) -> Ints:
    """An even sample, with the first and the last."""
    return rows if len(rows) <= most else rows[np.linspace(0, len(rows) - 1, most).astype(int)]


def sum_by(numbers: Ints, values: NDArray[np.float64 | np.int64], count: int = 0) -> Floats:
    return np.bincount(numbers, values, count).astype(np.float64)


def median(values: Floats | list[float]) -> float:
    """np.median without its import of numpy.ma, which costs more than a small analysis."""
    ordered = np.sort(values)
    return float(ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2
