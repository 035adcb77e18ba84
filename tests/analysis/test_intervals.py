import random

import numpy as np
import pytest

from stepwatch.analysis.intervals import coarsen, covered, intersect, join, length, subtract, union


def cells(intervals):
    return {cell for start, end in intervals for cell in range(int(start), int(end))}


@pytest.mark.parametrize("seed", range(20))
def test_interval_arithmetic_agrees_with_sets(seed):
    chance = random.Random(seed)

    def draw():
        starts = np.array([chance.randrange(60) for _ in range(chance.randrange(8))], float)
        ends = starts + [chance.randrange(12) for _ in starts]
        assert cells(union(starts, ends)) == cells(zip(starts, ends, strict=True))
        return union(starts, ends)

    first, second = draw(), draw()
    for result, right in (
        (join(first, second), cells(first) | cells(second)),
        (intersect(first, second), cells(first) & cells(second)),
        (subtract(first, second), cells(first) - cells(second)),
    ):
        assert (cells(result), length(result)) == (right, len(right))
        assert (np.diff(result.ravel()) > 0).all()
    assert covered(first, *second.T).sum() == len(cells(first) & cells(second))
    assert cells(coarsen(first, 2)) >= cells(first)
    assert len(coarsen(first, 2)) == min(len(first), 2)
