"""Say what a rank's host was doing at given times."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ..summary import Activity, Intervals, RankSummary

# A name must cover this much of the stretches to be worth giving.
_TELLING_SHARE = 0.25
# An inner event is named in place of an outer one if it covers nearly as much.
_NEARLY = 0.8


def activity_during(summary: RankSummary, stretches: Intervals) -> Activity:
    """`stretches` may be in any order. Time in which they overlap counts each time."""
    stretches = np.asarray(stretches, float).reshape(-1, 2)
    stretches = stretches[stretches[:, 1] > stretches[:, 0]]
    total = float(np.sum(stretches[:, 1] - stretches[:, 0]))
    if not total:
        return Activity("other", 0.0, None)
    times = {name: float(_covered(stretches, own).sum()) for name, own in summary.phases.items()}
    times["other"] = total - sum(times.values())
    phase = max(times, key=times.__getitem__)
    return Activity(phase, min(1.0, times[phase] / total), _name(summary, stretches, total))


def _name(summary: RankSummary, stretches: Intervals, total: float) -> str | None:
    spans = [span for span in summary.spans if span.kind == "host"]
    if not spans:
        return None
    times = np.array([(span.start, span.end) for span in spans])
    names, which = np.unique([span.name for span in spans], return_inverse=True)
    covered = np.bincount(which, _covered(stretches, times))
    lengths = np.bincount(which, times[:, 1] - times[:, 0])
    if covered.max() < _TELLING_SHARE * total:
        return None
    telling = (covered >= _NEARLY * covered.max()).nonzero()[0]
    return str(names[telling[lengths[telling].argmin()]])


def _covered(stretches: Intervals, intervals: Intervals) -> NDArray[np.float64]:
    """For each interval, how much of the stretches lies within it."""

    def passed(edges: NDArray[np.float64]) -> NDArray[np.float64]:
        edges = np.sort(edges)
        behind = edges.searchsorted(intervals)
        return np.asarray(behind * intervals - np.append(0.0, edges.cumsum())[behind])

    elapsed = passed(stretches[:, 0]) - passed(stretches[:, 1])
    return elapsed[:, 1] - elapsed[:, 0]
