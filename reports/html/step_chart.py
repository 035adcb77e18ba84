"""Step time over the run, thinned to what a screen can show without losing its peaks."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

from ...common.formatting import duration
from ...formats.stored import Event
from ...runtime.steps.phases import WAITING
from ..load.run_record import RunRecord
from .episodes import Episode

MOST_POINTS = 1_000
MOST_MARKS = 100  # of each kind


class Stretch(NamedTuple):
    """Consecutive steps, which end at step `last`."""

    last: int
    steps: int
    mean: float
    slowest: float
    phases: dict[str, float]


class ChartMark(NamedTuple):
    first: int
    last: int
    text: str


def stretches(record: RunRecord) -> list[Stretch]:
    return [
        Stretch(
            event.train_step or 0,
            event.steps,
            event.step_seconds,
            event.slowest_seconds or event.step_seconds,
            _with_waiting_apart(event.phases or {}, event.waited or {}),
        )
        for event in record.of_kind("pace")
        if isinstance(event.steps, int) and event.steps > 0 and event.step_seconds is not None
    ]


def step_chart(record: RunRecord, episodes: list[Episode]) -> dict[str, Any] | None:
    paced = stretches(record)
    if not paced:
        return None
    size = -(-len(paced) // MOST_POINTS)
    points = [_joined(paced[at : at + size]) for at in range(0, len(paced), size)]
    names = dict.fromkeys(name for point in points for name in point.phases)
    return {
        "first": max(points[0].last - points[0].steps, 0),
        "last": [point.last for point in points],
        "mean": [_rounded(point.mean) for point in points],
        "slowest": [_rounded(point.slowest) for point in points],
        "phases": {name: [_rounded(p.phases.get(name, 0)) for p in points] for name in names},
        "top": _top(points),
        "marks": {kind: _thinned(marks) for kind, marks in _marks(record, episodes).items()},
    }


def _with_waiting_apart(phases: dict[str, float], waited: dict[str, float]) -> dict[str, float]:
    own = {name: max(mean - waited.get(name, 0), 0) for name, mean in phases.items()}
    return {**own, WAITING: sum(waited.values())} if any(waited.values()) else phases


def _joined(parts: list[Stretch]) -> Stretch:
    if len(parts) == 1:
        return parts[0]
    steps = sum(part.steps for part in parts)
    phases: dict[str, float] = defaultdict(float)
    for part in parts:
        for name, mean in part.phases.items():
            phases[name] += mean * part.steps / steps
    mean = sum(part.mean * part.steps for part in parts) / steps
    return Stretch(parts[-1].last, steps, mean, max(part.slowest for part in parts), dict(phases))


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.4g}")


def usual_step(paced: list[Stretch], share: float = 0.5) -> float:
    """The time that this share of the steps stay within, taking each as its stretch's mean."""
    left = share * sum(stretch.steps for stretch in paced)
    for stretch in sorted(paced, key=lambda each: each.mean):
        left -= stretch.steps
        if left <= 0:
            break
    return stretch.mean


def _top(points: list[Stretch]) -> float:
    """The top of the axis. One hang or warm-up step must not flatten all the others."""
    return min(1.8 * usual_step(points, 0.85), 1.1 * max(each.slowest for each in points)) or 1e-6


def _marks(record: RunRecord, episodes: list[Episode]) -> dict[str, list[ChartMark]]:
    def at(step: int | None, text: str) -> ChartMark:
        return ChartMark(step or 0, step or 0, text[:300])

    def timed(event: Event) -> ChartMark:
        return at(event.train_step, f"{event.phase or event.kind}, {duration(event.seconds or 0)}")

    alerts = record.of_kind("straggler", "slowdown", "data_bound", "slow")
    windows = [event.steps for event in record.of_kind("window")]
    return {
        "stall": [at(each.train_step, f"stall, {duration(each.seconds)}") for each in episodes],
        "alert": [at(event.train_step, event.message) for event in alerts],
        "profile": [
            ChartMark(steps[0], steps[-1] + 1, "profile window")
            for steps in windows
            if isinstance(steps, list) and steps
        ],
        "validation": [timed(event) for event in record.of_kind("validation")],
        "checkpoint": [timed(event) for event in record.of_kind("checkpoint")],
        "section": [timed(event) for event in record.of_kind("section")],
    }


def _thinned(marks: list[ChartMark]) -> list[ChartMark]:
    size = max(-(-len(marks) // MOST_MARKS), 1)
    kept = []
    for at in range(0, len(marks), size):
        first, *rest = marks[at : at + size]
        more = f" (and {len(rest):,} more up to step {rest[-1].last:,})" if rest else ""
        kept.append(first._replace(text=first.text + more))
    return kept
