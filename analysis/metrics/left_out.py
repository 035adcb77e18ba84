"""Takes validation, checkpoints and sections out of a window, as if they had taken no time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from ..intervals import Floats, Intervals, covered, join, no_intervals, subtract, union
from ..summary import Call, NamedSpan, RankSummary, StepSpan

_Event = TypeVar("_Event", StepSpan, Call, NamedSpan)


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
    calls = np.array([(each.start, each.end) for each in summary.collectives]).reshape(-1, 2)
    return subtract(summary.left_out, join(summary.compute, calls))


def _by_step(summary: RankSummary, gaps: Intervals) -> dict[int, float]:
    edges = np.array([(step.start, step.end) for step in summary.steps]).reshape(-1, 2)
    lengths = covered(gaps, edges[:, 0], edges[:, 1]).tolist()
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
    def moved(times: Floats) -> Floats:
        return times - covered(gaps, np.full(len(times), -np.inf), times)

    def intervals(old: Intervals) -> Intervals:
        return union(moved(old[:, 0]), moved(old[:, 1]))

    def events(old: Sequence[_Event], *fields: str) -> list[_Event]:
        columns = [moved(np.array([getattr(e, name) for e in old], float)) for name in fields]
        rows = zip(old, np.array(columns).T.tolist(), strict=True)
        return [
            replace(each, **{k: v for k, v in zip(fields, row, strict=True) if not math.isnan(v)})
            for each, row in rows
        ]

    return replace(
        summary,
        duration=float(moved(np.array([summary.duration]))[0]),
        steps=events(summary.steps, "start", "end"),
        collectives=events(summary.collectives, "start", "end", "issued"),
        spans=events(summary.spans, "start", "end"),
        compute=intervals(summary.compute),
        memory=intervals(summary.memory),
        phases={name: intervals(each) for name, each in summary.phases.items()},
        left_out=no_intervals(),
    )
