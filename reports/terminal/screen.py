"""The view for a terminal, redrawn in place."""

from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ...common.formatting import duration
from ...runtime.progress.text import progress_line
from ..load.job_health import notable_ranks
from .console import known, plain, shown_of
from .follower import Sight
from .wording import health, rank_phase, shows_ranks

_MOST_ALERTS = 4
_MOST_RANKS = 16
_LINES_BESIDE_RANKS = 9
_WORK_BAR = 12
_COLOURS = {"running": "cyan", "finished": "green", "stalled": "yellow", "silent": "yellow"}


def show_screen(console: Console, sights: Iterator[Sight]) -> Sight:
    """Return the last sight, which stays on the screen."""
    sight = next(sights)
    with Live(screen(sight, console), console=console, auto_refresh=False) as live:
        for sight in sights:
            live.update(screen(sight, console), refresh=True)
    return sight


def screen(sight: Sight, console: Console) -> RenderableType:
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
    alerts = [
        plain(alert.message, "green" if alert.kind == "recovered" else "yellow")
        for alert in sight.alerts[-_MOST_ALERTS:]
    ]
    if shows_ranks(sight):
        alert_lines = sum(len(alert.wrap(console, console.width)) for alert in alerts)
        room = console.height - _LINES_BESIDE_RANKS - alert_lines
        parts += [Text(), *_ranks(sight, min(max(room, 2), _MOST_RANKS))]
    return Group(*parts, *([Text(), *alerts] if alerts else []))


def _ranks(sight: Sight, most: int) -> list[RenderableType]:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for name in ("rank", "host", "phase", "step", "a step", "own work", ""):
        justify = "left" if name in ("host", "phase", "") else "right"
        table.add_column(name, justify=justify, no_wrap=True, max_width=40)  # type: ignore[arg-type]
    longest = max((rank.own_seconds or 0 for rank in sight.ranks), default=0) or 1
    shown = notable_ranks(sight.ranks, most)
    for rank in shown:
        cells = (
            str(rank.rank),
            rank.host or "",
            rank_phase(rank),
            known(rank.train_step),
            known(rank.step_seconds, duration),
            known(rank.own_seconds, duration),
        )
        work = "■" * round(_WORK_BAR * (rank.own_seconds or 0) / longest)
        table.add_row(*map(plain, cells), plain(work, "cyan"))
    note = shown_of(len(shown), len(sight.ranks), "the silent, the stuck and the slowest")
    return [table, *([plain(note, "dim")] if note else [])]
