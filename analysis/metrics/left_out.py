"""Takes validation, checkpoints and sections out of a window, as if they had taken no time."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from ..intervals import Floats, Intervals, covered, join, no_intervals, subtract, union
from ..summary import RankSummary, extents


def without_left_out(summaries: Sequence[RankSummary]) -> Sequence[RankSummary]:
    if not any(len(each.left_out) for each in summaries):
        return summaries
    gaps = [_gaps(each) for each in summaries]
    in_steps = [_by_step(each, own) for each, own in zip(summaries, gaps, strict=True)]
    longest: dict[int, float] = {}
    for lengths in in_steps:
        longest |= {step: max(time, longest.get(step, 0.0)) for step, time in lengths.items()}
    shortened = []
    for summary, own, lengths in zip(summaries, gaps, in_steps, strict=True):
        waits = [_wait(summary, step, longest[step] - time) for step, time in lengths.items()]
        shortened.append(_cut(summary, join(own, *waits)))
    return shortened


def _gaps(summary: RankSummary) -> Intervals:
    if summary.compute_source != "kernels":
        return summary.left_out
    # A GPU is still at the step's work when its host has turned to something else.
    return subtract(summary.left_out, join(summary.compute, extents(summary.collectives)))


def _by_step(summary: RankSummary, gaps: Intervals) -> dict[int, float]:
    lengths = covered(gaps, *extents(summary.steps).T).tolist()
    return {step.number: time for step, time in zip(summary.steps, lengths, strict=True)}


def _wait(summary: RankSummary, step: int, time: float) -> Intervals:
    """Where this rank waited for one that stayed away `time` longer, as for rank 0's checkpoint."""
    calls = [each for each in summary.collectives if each.step in (step, step + 1)]
    call = max(calls, key=lambda each: each.end - each.start, default=None)
    if call is None or call.end - call.start < time / 2:
        return no_intervals()
    time = min(time, 0.99 * (call.end - call.start))
    return union(np.array([call.end - time]), np.array([call.end]))


def _cut(summary: RankSummary, gaps: Intervals) -> RankSummary:
    def move(times: Floats) -> Floats:
        flat = times.ravel()
        return times - covered(gaps, np.full(len(flat), -np.inf), flat).reshape(times.shape)

    calls = summary.collectives
    times = move(np.array([(call.start, call.end, call.issued or 0.0) for call in calls]))
    return replace(
        summary.retimed(move),
        duration=float(move(np.array([summary.duration]))[0]),
        collectives=[
            replace(call, start=start, end=end, issued=None if call.issued is None else issued)
            for call, (start, end, issued) in zip(calls, times.tolist(), strict=True)
        ],
        compute=join(move(summary.compute)),
        left_out=no_intervals(),
    )
