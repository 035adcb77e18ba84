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
    levelled = work if slow is None else work.copy()
    for rows in equals:
        if slow is not None and len(rows) > 1 and slow[rows].any():
            usual = of_the_others(work[rows])
            np.minimum(usual, work[rows], out=usual)
            levelled[rows] = np.where(slow[rows], usual, work[rows])
    parts = [levelled[rows] for rows in equals]
    sizes = np.array([len(part) for part in parts])
    sums = np.array([part.sum(axis=0) for part in parts])
    slowest = np.maximum.reduce([part.max(axis=0) for part in parts])
    stragglers = np.zeros_like(slowest)
    if slow is not None:
        stragglers = np.maximum.reduce([work[rows].max(axis=0) for rows in equals]) - slowest
    heaviest = (sums.sum(axis=1) / sizes).argmax()
    level, mean = sums[heaviest] / sizes[heaviest], sums.sum(axis=0) / sizes.sum()
    return StepCosts(stragglers, slowest - level, level - mean, levelled)
