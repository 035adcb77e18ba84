"""A running job as a screen for a terminal, or as plain lines for a pipe or a file."""

from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ...common.formatting import byte_size, duration, printable
from ...formats.stored import RankPace
from ...runtime.progress.goodput import job_line
from ...runtime.progress.text import progress_line
from ..load.job_health import QUIET_SECONDS, notable_ranks
from .console import known, plain, shown_of
from .follower import Sight

_MOST_ALERTS = 4
_MOST_RANK_ROWS = 16
_MOST_RANK_LINES = 8
_LINES_BESIDE_RANKS = 11
_WORK_BAR = 12
_COLOURS = {"running": "cyan", "finished": "green", "stalled": "yellow", "silent": "yellow"}


def show_screen(console: Console, sights: Iterator[Sight]) -> Sight:
    """Redraw in place, and return the last sight, which stays on the screen."""
    sight = next(sights)
    with Live(_screen(sight, console), console=console, auto_refresh=False) as live:
        for sight in sights:
            live.update(_screen(sight, console), refresh=True)
    return sight


def _screen(sight: Sight, console: Console) -> RenderableType:
    progress = sight.progress
    colour = _COLOURS.get(sight.condition, "red")
    elapsed = f"  {progress.stage}, {duration(progress.elapsed_seconds)} so far"
    parts: list[RenderableType] = [
        Text.assemble(plain(f"run {progress.run_id}", "bold"), plain(elapsed, "dim")),
        plain(health(sight), f"bold {colour}"),
    ]
    if progress.percent is not None:
        bar = ProgressBar(completed=progress.percent, complete_style=colour, finished_style=colour)
        parts += [bar, Text()]
    parts.append(plain(progress_line(progress)))
    if progress.goodput:
        parts.append(plain(job_line(progress.goodput), "dim"))
    alerts = [
        plain(alert.message, "green" if alert.kind == "recovered" else "yellow")
        for alert in sight.alerts[-_MOST_ALERTS:]
    ]
    if _shows_ranks(sight):
        alert_lines = sum(len(alert.wrap(console, console.width)) for alert in alerts)
        room = console.height - _LINES_BESIDE_RANKS - alert_lines
        parts += [Text(), *_ranks(sight, min(max(room, 2), _MOST_RANK_ROWS))]
    return Group(*parts, *([Text(), *alerts] if alerts else []))


def _ranks(sight: Sight, most: int) -> list[RenderableType]:
    table = Table(box=None, pad_edge=False, header_style="dim")
    memory = ["memory"] * any(rank.host_bytes for rank in sight.ranks)
    for name in ("rank", "host", "phase", "step", "a step", *memory, "own work", ""):
        justify = "left" if name in ("host", "phase", "") else "right"
        table.add_column(name, justify=justify, no_wrap=True, max_width=40)  # type: ignore[arg-type]
    longest = max((rank.own_seconds or 0 for rank in sight.ranks), default=0) or 1
    shown = notable_ranks(sight.ranks, most)
    for rank in shown:
        cells = (
            str(rank.rank),
            rank.host or "",
            _rank_phase(rank),
            known(rank.train_step),
            known(rank.step_seconds, duration),
            *(_memory(rank) for _ in memory),
            known(rank.own_seconds, duration),
        )
        work = "■" * round(_WORK_BAR * (rank.own_seconds or 0) / longest)
        table.add_row(*map(plain, cells), plain(work, "cyan"))
    note = shown_of(len(shown), len(sight.ranks), "the silent, the stuck and the slowest")
    return [table, *([plain(note, "dim")] if note else [])]


def print_lines(sights: Iterator[Sight]) -> Sight:
    """Print each line once, and return the last sight."""
    before = None
    for sight in sights:
        for line in news(sight, before):
            print(printable(line), flush=True)
        before = sight
    assert before is not None
    return before


def news(sight: Sight, before: Sight | None) -> Iterator[str]:
    """Progress whenever it moves; the ranks and the job's health when something happens."""
    if before is None or before.progress.run_id != sight.progress.run_id:
        before = None
        yield f"run {sight.progress.run_id} in {sight.location}"
    if before is None or before.progress.step != sight.progress.step:
        yield progress_line(sight.progress)
    alerts = [alert for alert in sight.alerts if before is None or alert not in before.alerts]
    yield from (alert.message for alert in alerts)
    changed = before is None or before.condition != sight.condition
    if (changed or alerts) and _shows_ranks(sight):
        yield from map(_rank_line, notable_ranks(sight.ranks, _MOST_RANK_LINES))
        if len(sight.ranks) > _MOST_RANK_LINES:
            yield f"  and {len(sight.ranks) - _MOST_RANK_LINES:,} more ranks"
    if changed and sight.progress.goodput:
        yield job_line(sight.progress.goodput)
    if changed or (before and _standstill(sight) > QUIET_SECONDS >= _standstill(before)):
        yield health(sight)


def _rank_line(rank: RankPace) -> str:
    parts = [_rank_phase(rank), f"step {rank.train_step}"]
    if rank.step_seconds is not None:
        parts.append(f"{duration(rank.step_seconds)}/step")
    if rank.own_seconds is not None:
        parts.append(f"own work {duration(rank.own_seconds)}")
    if rank.host_bytes:
        parts.append(_memory(rank))
    return f"  rank {rank.rank}{f' on {rank.host}' if rank.host else ''}: {' | '.join(parts)}"


def _memory(rank: RankPace) -> str:
    device = "" if rank.device_bytes is None else f", GPU {byte_size(rank.device_bytes)}"
    return known(rank.host_bytes, byte_size) + device


def _standstill(sight: Sight) -> float:
    """The time since the last step, or before the first one, since the run began."""
    return sight.progress.elapsed_seconds if sight.idle_seconds is None else sight.idle_seconds


def health(sight: Sight) -> str:
    """The job's condition in capitals, and how we know."""
    quiet = f"no heartbeat for {duration(sight.quiet_seconds)}"
    elapsed = duration(sight.progress.elapsed_seconds)
    process = f"process {sight.start.pid} on {sight.start.host}" if sight.start else "its process"
    idle, in_phase = _standstill(sight), sight.progress.in_phase_seconds
    waiting = f"; no step for {duration(idle)}, in {sight.progress.phase}"
    waiting += f" for {duration(in_phase)}" if in_phase >= 1 else ""
    pause = waiting if idle > QUIET_SECONDS or (idle and sight.condition == "stalled") else ""
    return {
        "running": f"RUNNING: the job is alive{pause}",
        "stalled": f"STALLED: the job is alive, and stuck{pause}",
        "finished": f"FINISHED after {elapsed}",
        "failed": f"FAILED after {elapsed}",
        "interrupted": f"INTERRUPTED after {elapsed}, by a signal or the scheduler",
        "frozen": f"FROZEN: {quiet}, but {process} exists: it is stopped, or a call holds the GIL",
        "silent": f"SILENT: {quiet}: the job is dead, frozen or cut off from its folder",
        "dead": f"DEAD: {quiet}, and {process} is gone"
        if sight.is_gone
        else f"DEAD, as far as its folder shows: {quiet}",
    }[sight.condition]


def _rank_phase(rank: RankPace) -> str:
    seconds = rank.phase_seconds or 0
    phase = (rank.phase or "unknown") + (f" for {duration(seconds)}" if seconds >= 1 else "")
    unheard = rank.heard_seconds or 0
    return phase + (f", not heard for {duration(unheard)}" if unheard > QUIET_SECONDS else "")


def _shows_ranks(sight: Sight) -> bool:
    """Once a run has ended well, where its ranks last were says nothing."""
    return sight.condition != "finished"
