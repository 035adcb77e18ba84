"""Step time over the run, thinned to what a screen can show without losing its peaks."""

from collections import defaultdict
from typing import Any, NamedTuple

from msgspec.structs import replace

from ...common.formatting import duration
from ...formats.events import PaceEvent, PauseEvent, WindowEvent
from ...runtime.steps.phases import WAITING
from ..load.run_record import RunRecord
from .episodes import Episode
from .window_view import steps_label

MOST_POINTS = 1_000
MOST_MARKS = 100  # of each kind


class ChartMark(NamedTuple):
    """Step n lies around n on the axis, and the moment after it at n + 0.5."""

    start: float
    end: float
    where: str
    what: str


def stretches(record: RunRecord) -> list[PaceEvent]:
    """The run's stretches of steps, with waiting for other ranks as a phase of its own."""
    return [_with_waiting_apart(pace) for pace in record.of_type(PaceEvent) if pace.steps > 0]


def step_chart(record: RunRecord, episodes: list[Episode]) -> dict[str, Any] | None:
    paced = stretches(record)
    if not paced:
        return None
    size = -(-len(paced) // MOST_POINTS)
    points = [joined(paced[at : at + size]) for at in range(0, len(paced), size)]
    names = dict.fromkeys(name for point in points for name in point.phases)
    return {
        "first": max(points[0].train_step - points[0].steps, 0),
        "last": [point.train_step for point in points],
        "mean": [_rounded(point.step_seconds) for point in points],
        "slowest": [_rounded(point.slowest_seconds) for point in points],
        "phases": {name: [_rounded(p.phases.get(name, 0)) for p in points] for name in names},
        "top": _top(points),
        "marks": {kind: _thinned(marks) for kind, marks in _marks(record, episodes).items()},
    }


def _with_waiting_apart(pace: PaceEvent) -> PaceEvent:
    phases = {name: max(mean - pace.waited.get(name, 0), 0) for name, mean in pace.phases.items()}
    if any(pace.waited.values()):
        phases[WAITING] = sum(pace.waited.values())
    return replace(pace, phases=phases, slowest_seconds=pace.slowest_seconds or pace.step_seconds)


def joined(parts: list[PaceEvent]) -> PaceEvent:
    steps = sum(part.steps for part in parts)
    phases: dict[str, float] = defaultdict(float)
    for part in parts:
        for name, mean in part.phases.items():
            phases[name] += mean * part.steps / steps
    mean = sum(part.step_seconds * part.steps for part in parts) / steps
    slowest = max(part.slowest_seconds for part in parts)
    return replace(
        parts[-1], steps=steps, step_seconds=mean, slowest_seconds=slowest, phases=phases
    )


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.4g}")


def usual_step(paced: list[PaceEvent], share: float = 0.5) -> float:
    """The time that this share of the steps stay within, taking each as its stretch's mean."""
    left = share * sum(stretch.steps for stretch in paced)
    for stretch in sorted(paced, key=lambda each: each.step_seconds):
        left -= stretch.steps
        if left <= 0:
            break
    return stretch.step_seconds


def _top(points: list[PaceEvent]) -> float:
    """The top of the axis. One hang or warm-up step must not flatten all the others."""
    return min(1.8 * usual_step(points, 0.85), 1.1 * joined(points).slowest_seconds) or 1e-6


def _marks(record: RunRecord, episodes: list[Episode]) -> dict[str, list[ChartMark]]:
    def in_step(step: int | None, what: str) -> ChartMark:
        return ChartMark(step or 0, step or 0, f"step {step or 0:,}", what[:300])

    def of_window(steps: list[int]) -> ChartMark:
        where = (
            f"steps {steps[0] + 1:,} to {steps[-1] + 1:,}"
            if steps[1:]
            else f"step {steps[0] + 1:,}"
        )
        what = f"the profile of {steps_label(steps)}, as the profiler counts from 0"
        return ChartMark(steps[0] + 0.5, steps[-1] + 1.5, where, what)

    alerts = record.of_kind(
        "straggler", "imbalance", "pauses", "slowdown", "data_bound", "slow", "memory", "crash"
    )
    marks = {
        "stall": [in_step(e.train_step, f"a stall of {duration(e.seconds)}") for e in episodes],
        "alert": [in_step(event.train_step, event.message) for event in alerts],
        "profile": [of_window(event.steps) for event in record.of_type(WindowEvent) if event.steps],
        **{kind: [] for kind in ("validation", "checkpoint", "section")},
    }
    for pause in record.of_type(PauseEvent):
        step, what = pause.train_step, f"{pause.phase or pause.kind}, {duration(pause.seconds)}"
        marks[pause.kind].append(ChartMark(step + 0.5, step + 0.5, f"after step {step:,}", what))
    return marks


def _thinned(marks: list[ChartMark]) -> list[ChartMark]:
    size = max(-(-len(marks) // MOST_MARKS), 1)
    kept = []
    for at in range(0, len(marks), size):
        first, *rest = marks[at : at + size]
        more = f" (and {len(rest):,} more up to step {int(rest[-1].end):,})" if rest else ""
        kept.append(first._replace(what=first.what + more))
    return kept
