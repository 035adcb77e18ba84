"""The top of the page, and where the run's time went."""

import time
from collections import defaultdict
from typing import NamedTuple

from ...common.formatting import duration, micros
from ...formats.analysis import Window
from ...formats.events import PaceEvent, PauseEvent
from ..load.job_health import Condition, condition
from ..load.run_record import RunRecord
from .episodes import Episode
from .step_chart import joined, stretches, usual_step

_LEAST_SHARE = 0.01
_MOST_SHORT_SECTIONS = 10


class Tile(NamedTuple):
    label: str
    value: str
    detail: str = ""


class Share(NamedTuple):
    name: str
    seconds: float
    percent: float
    per_step: float | None


def outcome(record: RunRecord) -> Condition | None:
    """None where no monitor watched the run."""
    if record.end:
        return "finished" if record.end.state == "finished" else "failed"
    if record.progress and record.stamp:
        quiet = record.read_at - record.stamp.time
        return condition(record.progress, record.stamp, record.was_alive, quiet)
    if record.start:
        return "running" if record.was_alive else "dead"
    return None


def last_step(record: RunRecord) -> int | None:
    """The last training step. None for a run that only evaluates."""
    if record.progress and record.progress.stage != "fit":
        return None
    steps = [event.train_step or 0 for event in record.of_kind("stall")]
    steps += [pace.train_step for pace in record.of_type(PaceEvent)]
    return max([*steps, record.progress.train_step] if record.progress else steps, default=None)


def wall_seconds(record: RunRecord) -> float | None:
    start, end = record.start, record.end
    if end and end.wall_seconds is not None:
        return end.wall_seconds
    if record.progress:
        return record.progress.elapsed_seconds
    return record.events[-1].time - start.time if start else None


def facts(record: RunRecord | None, windows: list[Window]) -> list[str]:
    """The line under the title."""
    start = record.start if record else None
    window = windows[-1] if windows else None
    size = (start and start.world_size) or (window and window.world_size)
    found = [
        start and start.stage,
        start and start.framework,
        size and (f"{size:,} ranks" if size > 1 else "1 rank"),
        window and window.backend,
        window and window.device.upper(),
        start and start.host,
        start and time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(start.time)),
    ]
    return [str(fact) for fact in found if fact]


def tiles(record: RunRecord | None, episodes: list[Episode], windows: list[Window]) -> list[Tile]:
    """A few figures. `windows` has the most telling one first."""
    found = _run_tiles(record, episodes) if record and record.start else []
    if windows:
        found += _window_tiles(windows[0], alone=not found)
    return found


def time_spent(record: RunRecord) -> list[Share]:
    """Longest first. A killed run has no totals of its own, so they are summed from its log."""
    paced, end = stretches(record), record.end
    per_step = joined(paced).phases if paced else {}
    totals: dict[str, float] = defaultdict(float, end.phase_seconds if end else {})
    if not totals:
        for event in record.of_type(PauseEvent):
            totals[event.phase or event.kind] += event.seconds
    steps = sum(stretch.steps for stretch in paced)
    # The steps' phases replace the run's totals, which still include waiting for other ranks.
    totals.update({name: mean * steps for name, mean in per_step.items()})
    accounted = sum(totals.values())
    if accounted <= 0:
        return []
    whole = max(accounted, wall_seconds(record) or 0)
    totals["not recorded"] = whole - accounted
    named = sorted(end.sections if end else (), key=lambda name: -totals[name])
    listed = {
        name: spent
        for name, spent in totals.items()
        if spent >= _LEAST_SHARE * whole or name in named[:_MOST_SHORT_SECTIONS]
    }
    rows = sorted(listed.items(), key=lambda pair: -pair[1])
    if (rest := whole - sum(listed.values())) >= _LEAST_SHARE / 10 * whole:
        rows.append(("the rest", rest))
    return [Share(name, spent, 100 * spent / whole, per_step.get(name)) for name, spent in rows]


def _run_tiles(record: RunRecord, episodes: list[Episode]) -> list[Tile]:
    progress, end = record.progress, record.end
    name, done, total = "Steps", last_step(record), progress.train_steps if progress else None
    if progress and progress.stage != "fit":
        name, done, total = "Batches", progress.step, progress.steps
    found = [] if done is None else [Tile(name, f"{done:,}", f"of {total:,}" if total else "")]
    if (wall := wall_seconds(record)) is not None:
        share = end.productive_share if end else None
        productive = "" if share is None else f"{share:.0%} productive"
        found.append(Tile("Wall time", duration(wall), productive))
    if paced := stretches(record):
        slowest = f"slowest {duration(joined(paced).slowest_seconds)}"
        found.append(Tile("Usual step", duration(usual_step(paced)), slowest))
    lost = f"{duration(sum(each.seconds for each in episodes))} in all" if episodes else ""
    return [*found, Tile("Stalls", f"{len(episodes):,}", lost)]


def _window_tiles(window: Window, alone: bool) -> list[Tile]:
    ranks = window.ranks
    whole = sum(rank.duration_us for rank in ranks)
    found = []
    if alone and window.step_us is not None:
        found.append(Tile("Step", micros(window.step_us), "mean over ranks and steps"))
    if whole <= 0:
        return found
    if alone and all(rank.compute_us is not None for rank in ranks):
        compute = sum(rank.compute_us or 0 for rank in ranks)
        found.append(Tile("Compute", f"{compute / whole:.0%}", "of profiled time"))
    if alone and any(rank.collectives for rank in ranks):
        exposed = sum(rank.exposed_us for rank in ranks)
        found.append(Tile("Communication", f"{exposed / whole:.0%}", "with no compute beside it"))
    if any(rank.exposed_wait_us is not None for rank in ranks):
        waiting = sum(rank.exposed_wait_us or 0 for rank in ranks)
        found.append(Tile("Waiting for ranks", f"{waiting / whole:.0%}", "of profiled time"))
    return found
