"""The top of the page, and where the run's time went."""

import time
from collections import defaultdict
from typing import NamedTuple

from ...common.formatting import duration, micros
from ...formats.analysis import Window
from ...formats.events import PaceEvent, PauseEvent
from ...runtime.progress.text import rounded
from ...runtime.steps.phases import WARM_UP
from ..load.run_record import RunRecord
from .episodes import Episode, stall_totals
from .step_chart import joined, stretches, usual_step
from .usage_charts import usual_rates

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
    ranks = size and (f"{size:,} ranks" if size > 1 else "1 rank")
    if window and window.missing_ranks:
        traced = len(window.ranks)
        ranks = f"{ranks}, {traced:,} traced" if start else f"{traced:,} of {ranks} traced"
    found = [
        start and start.stage,
        start and start.framework,
        ranks,
        window and window.backend,
        window and {"unknown": None}.get(window.device, window.device.upper()),
        start and start.host,
        start and time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(start.time)),
    ]
    return [str(fact) for fact in found if fact]


def tiles(record: RunRecord | None, episodes: list[Episode], windows: list[Window]) -> list[Tile]:
    """A few figures: the run's, or else those of the first window, which is the most telling."""
    if record and record.start:
        return _run_tiles(record, episodes)
    return _window_tiles(windows[0]) if windows else []


def time_spent(record: RunRecord) -> list[Share]:
    """Longest first. A killed run has no totals of its own, so they are summed from its log."""
    paced, end = stretches(record), record.end
    per_step = joined(paced).phases if paced else {}
    totals: dict[str, float] = defaultdict(float, end.phase_seconds if end else {})
    if not totals:
        for event in record.of_type(PauseEvent):
            totals[event.phase or event.kind] += event.seconds
    steps = sum(stretch.steps for stretch in paced)
    if WARM_UP in totals:  # The stretches have it in their phases.
        per_step = {name: totals[name] / steps for name in per_step}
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
    goodput = record.job.goodput if record.job else None
    wall, attempts = wall_seconds(record), goodput.attempts if goodput else 1
    if goodput and attempts > 1:
        found.append(Tile("Job time", duration(goodput.wall_seconds), f"in {attempts:,} attempts"))
    elif wall is not None:
        share = end.productive_share if end else None
        productive = "" if share is None else f"{share:.0%} productive"
        found.append(Tile("Wall time", duration(wall), productive))
    if goodput:
        lost = "restarts" if attempts > 1 else "start-up"
        found.append(Tile("Goodput", f"{goodput.share:.0%}", f"counting {lost}"))
    if paced := stretches(record):
        slowest = f"slowest {duration(joined(paced).slowest_seconds)}"
        found.append(Tile("Usual step", duration(usual_step(paced)), slowest))
    for name, rate in usual_rates(record).items():
        found.append(Tile(f"{name.capitalize()}/s", rounded(rate), "usually, all ranks"))
    count, seconds = stall_totals(record, episodes)
    return [*found, Tile("Stalls", f"{count:,}", f"{duration(seconds)} in all" * bool(count))]


def _window_tiles(window: Window) -> list[Tile]:
    """As ranges: a mean would hide the straggler, and be less than what the others lose to it."""
    ranks, found = [rank for rank in window.ranks if rank.duration_us > 0], []
    if window.step_us is not None:
        found.append(Tile("Step", micros(window.step_us), "mean over ranks and steps"))
    parts = {
        "Compute": [rank.compute_us for rank in ranks],
        "Exposed communication": [rank.exposed_us if rank.collectives else None for rank in ranks],
        "Exposed wait": [rank.exposed_wait_us for rank in ranks],
    }
    for name, times in parts.items():
        pairs = zip(times, ranks, strict=True)
        if shares := [us / rank.duration_us for us, rank in pairs if us is not None]:
            low, high = (f"{100 * end(shares):.0f}" for end in (min, max))
            if low == high:
                found.append(Tile(name, f"{high}%", "of the time"))
            else:
                found.append(Tile(name, f"{low}\N{EN DASH}{high}%", "of the time, by rank"))
    return found
