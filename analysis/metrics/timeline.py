"""One step across ranks, on one clock, small enough to keep in analysis.json."""

import numpy as np

from ...formats.analysis import Bar, BarKind, Lane, StepResult, StepTimeline
from ..arrays import spread
from ..intervals import Intervals, coarsen, intersect, length
from .split import Split
from .times import RankTime

MOST_LANES = 32
MOST_COMPUTE_BARS = 150
MOST_PHASE_BARS = 12
MOST_CALLS = 120


def build_timeline(
    split: Split, times: dict[int, RankTime], steps: list[StepResult], straggler: int | None
) -> StepTimeline:
    """The step of median length, among those that the straggler delayed if there is one."""
    shown = [step for step in steps if straggler is not None and step.late_rank == straggler]
    shown = sorted(shown or steps, key=lambda step: step.duration_us)
    step = shown[len(shown) // 2].step if shown else None
    bounds = {}
    for rank, time in times.items():
        if step is None:
            bounds[rank] = time.start, time.end
        elif step in time.steps:
            at = time.steps.index(step)
            bounds[rank] = time.step_starts[at], time.step_ends[at]
    ranks = _chosen_ranks([times[rank] for rank in bounds], straggler)
    start, end = min(bounds[rank][0] for rank in ranks), max(bounds[rank][1] for rank in ranks)
    return StepTimeline(
        step=step,
        duration_us=round(float(end - start), 3),
        lanes=[_lane(split, times[rank], np.array([[start, end]])) for rank in ranks],
        ranks_left_out=len(times) - len(ranks),
    )


def _chosen_ranks(times: list[RankTime], straggler: int | None) -> list[int]:
    """An even sample from the rank that waited least to the one that waited most."""
    ranks = [time.rank for time in sorted(times, key=lambda time: length(time.wait))]
    if len(ranks) > MOST_LANES:
        picks = {*spread(np.array(ranks), MOST_LANES - 1).tolist(), straggler}
        ranks = [rank for rank in ranks if rank in picks]
    return sorted(ranks)


def _lane(split: Split, time: RankTime, view: Intervals) -> Lane:
    calls, (start, end) = split.calls, view[0].tolist()
    spans = []

    def add(kind: BarKind, name: str, low: float, high: float) -> None:
        low, high = round(max(low, start) - start, 1), round(min(high, end) - start, 1)
        if high > low:
            spans.append(Bar(kind, name, low, round(high - low, 1)))

    placed = time.compute[: 0 if time.summary.compute_source == "totals" else None]
    compute = coarsen(intersect(placed, view), MOST_COMPUTE_BARS)
    for name, (low, high) in zip(_names(time, compute), compute.tolist(), strict=True):
        add("compute", name, low, high)
    for phase in time.summary.phases:
        pieces = intersect(time.phase(phase), view)
        for low, high in pieces[np.argsort(pieces[:, 0] - pieces[:, 1])[:MOST_PHASE_BARS]].tolist():
            add("host", phase, low, high)
    rows = time.rows[(calls.end[time.rows] > start) & (calls.start[time.rows] < end)]
    for row in rows[np.argsort(-calls.duration[rows], kind="stable")[:MOST_CALLS]].tolist():
        name = calls.records[row].operation
        low, high = float(calls.start[row]), float(calls.end[row])
        moving = low + float(split.wait[row])
        add("wait", name, low, moving)
        add("transfer" if split.matched[row] else "unmatched", name, moving, high)
    return Lane(rank=time.rank, spans=sorted(spans, key=lambda span: span.start_us))


def _names(time: RankTime, bars: Intervals) -> list[str]:
    """Each bar takes the name of an event that fills at least half of it."""
    kind = "compute" if time.summary.compute_source == "kernels" else "host"
    events, times = time.summary.span_times(kind)
    names = ["compute"] * len(bars)
    if len(bars) and events:
        starts, ends = times.T + time.shift
        bar = np.clip(np.searchsorted(bars[:, 1], (starts + ends) / 2), 0, len(bars) - 1)
        low, high = bars[bar].T
        fills = (starts >= low - 1) & (ends <= high + 1) & (ends - starts >= (high - low) / 2)
        for index in np.flatnonzero(fills).tolist():
            names[bar[index]] = events[index][:80]
    return names
