"""Say what a rank's host was doing at given times."""

from __future__ import annotations

import numpy as np

from ...intervals import covered, length, union
from ...summary import Activity, Intervals, RankSummary

# A name must cover this much of the stretches to be worth giving.
_TELLING_SHARE = 0.25
# An inner event is named in place of an outer one if it covers nearly as much.
_NEARLY = 0.8


def activity_during(summary: RankSummary, stretches: Intervals) -> Activity:
    """`stretches` may be in any order. Time in which they overlap counts each time."""
    stretches = np.asarray(stretches, float).reshape(-1, 2)
    stretches = stretches[stretches[:, 1] > stretches[:, 0]]
    total = length(stretches)
    if not total:
        return Activity("other", 0.0, None)
    times = {name: _within(own, stretches) for name, own in summary.phases.items()}
    times["other"] = total - sum(times.values())
    phase = max(times, key=times.__getitem__)
    return Activity(phase, min(1.0, times[phase] / total), _name(summary, stretches, total))


def _name(summary: RankSummary, stretches: Intervals, total: float) -> str | None:
    by_name: dict[str, list[tuple[float, float]]] = {}
    first, last = stretches[:, 0].min(), stretches[:, 1].max()
    for span in summary.spans:
        if span.kind == "host" and span.end > first and span.start < last:
            by_name.setdefault(span.name, []).append((span.start, span.end))
    times = {name: union(*np.array(spans).T) for name, spans in by_name.items()}
    shares = {name: _within(own, stretches) / total for name, own in times.items()}
    enough = max(_TELLING_SHARE, _NEARLY * max(shares.values(), default=0.0))
    telling = [name for name, share in shares.items() if share >= enough]
    return min(telling, key=lambda name: length(times[name]), default=None)


def _within(intervals: Intervals, stretches: Intervals) -> float:
    return float(covered(intervals, stretches[:, 0], stretches[:, 1]).sum())
