"""Profilers start at different moments. Replay the window as if they had started together.

The ranks that started first wait for the others, and a slow rank hides behind that wait.
"""

import numpy as np

from ..intervals import Ints
from .calls import Calls
from .replay import moved, replay

TOGETHER_US = 10_000.0  # Ranks begin any step this far apart, with or without a profiler.
# One step shows the ranks' usual lag only once, so there this share of it counts as together too.
TOGETHER_IN_ONE_STEP = 0.15


def start_together(calls: Calls, collective: Ints, shifts: dict[int, float]) -> dict[int, float]:
    """Move the calls, summaries and shifts in place. Return how late the late ranks started."""
    matched = np.bincount(collective)[collective] > 1
    late = _late_starts(calls, calls.all[matched], shifts)
    steps = [each.steps for each in calls.summaries.values()]
    only_step = min(own[0].end - own[0].start if len(own) == 1 else 0.0 for own in steps)
    if max(late.values(), default=0) <= max(TOGETHER_US, TOGETHER_IN_ONE_STEP * only_step):
        return {}
    start, end, ranks = replay(calls, collective, late, {})
    if np.abs(end - start - calls.duration).max() <= TOGETHER_US:
        return {}  # The late ranks share no calls with the early ones.

    origin = min(shifts[rank] - late[rank] for rank in late)
    calls.start, calls.end, calls.duration = start - origin, end - origin, end - start
    for rank, (meetings, moves) in ranks.items():
        # The shift stays true for the end of the trace, which is most of it.
        last = float(moves[-1])
        calls.summaries[rank] = moved(calls.summaries[rank], meetings - shifts[rank], moves - last)
        shifts[rank] += last - origin
    return {rank: time for rank, time in late.items() if time > TOGETHER_US}


def _late_starts(calls: Calls, matched: Ints, shifts: dict[int, float]) -> dict[int, float]:
    """How much later than the first each rank began, beyond its lag in any other step."""
    steps = [{each.number: each for each in summary.steps} for summary in calls.summaries.values()]
    firsts, shift = {min(each, default=None) for each in steps}, [shifts[r] for r in calls.of_rank]
    if len(firsts) > 1 or not len(matched):
        return {}
    began = np.array([each[min(each)].start if each else 0.0 for each in steps]) + shift
    first = matched[calls.start[matched].argmin()]
    if None in firsts:
        # Such traces can begin anywhere in a job that runs on, and then nobody waits for them.
        stood_still = calls.start[first] < began.max() and calls.start[first] == calls.start.min()
    else:
        stood_still = calls.step[first] >= 0  # A call without a step is from before the window.
    if not stood_still or np.ptp(began) <= TOGETHER_US:
        return {}
    # A rank that ends its steps late, as a slow optimizer makes it, begins them late too.
    if shared := sorted(set.intersection(*map(set, steps))):
        ends = np.array([[each[number].end for each in steps] for number in shared]) + shift
        for at, rows in enumerate(calls.of_rank.values()):
            rows = rows[np.isin(calls.step[rows], shared)]
            np.maximum.at(ends[:, at], np.searchsorted(shared, calls.step[rows]), calls.end[rows])
        began -= np.sort(ends - ends.min(axis=1, keepdims=True), axis=0)[(len(shared) - 1) // 2]
    return dict(zip(calls.of_rank, (began - began.min()).tolist(), strict=True))
