"""Fills the templates. Words and tables are plain HTML; the browser draws the charts."""

import functools
import shlex
import time
from collections.abc import Callable
from typing import Any

import jinja2
import msgspec

from ...common import formatting
from ...formats.analysis import Analysis
from ...formats.version import FORMAT, VERSION
from ..load.run_record import RunRecord
from .assets import chart_scripts_packed, compact, pack, plotly_file, plotly_packed, source
from .episodes import earlier_episodes, stall_episodes, stall_totals
from .findings import findings
from .job_view import JobView
from .overview import facts, tiles, time_spent, wall_seconds
from .stall_view import rank_rows, stall_views
from .step_chart import step_chart
from .usage_charts import usage_charts
from .window_view import WindowView, choose_windows

MOST_BYTES = 4_900_000
SHORT_SECONDS = 600.0  # A sweep makes hundreds of such runs, and plotly.js takes 2 MB of a page.
_MOST_NOTES = 20


def render(
    record: RunRecord | None, analysis: Analysis | None, title: str, thrifty: bool = False
) -> tuple[str, str]:
    """The page and its headline. If `thrifty`, a short run's borrows the installed plotly.js."""
    windows = analysis.windows if analysis else []
    own = stall_episodes(record) if record else []
    episodes = [*earlier_episodes(record), *own] if record else []
    ended = record.condition if record else None
    chosen = choose_windows(windows)
    found = findings(record, ended, episodes, chosen)
    steps = step_chart(record, own) if record else None
    usage = usage_charts(record) if record else None
    views = [WindowView(window, windows.index(window)) for window in chosen]
    borrows = thrifty and record is not None and not episodes and _is_short(record)
    content: dict[str, Any] = {
        "title": title,
        "outcome": ended,
        "findings": found,
        "facts": facts(record, windows),
        "tiles": tiles(record, episodes, chosen),
        "several_ranks": bool(record and record.start and (record.start.world_size or 1) > 1),
        "job": JobView(record.attempts, record.job.goodput) if record and record.job else None,
        "steps": steps,
        "usage": usage,
        "time_spent": time_spent(record) if record else [],
        "ranks": rank_rows(record.ranks) if record else None,
        "stall_count": stall_totals(record, episodes)[0] if record else 0,
        "dumps": record.stack_dumps if record else {},
        "window_count": len(windows),
        "notes": _notes(record, analysis),
        "plotly_address": plotly_file().as_uri() if borrows else None,
        "folder": shlex.quote(record.folder.location) if record else None,
    }
    named = [card.stall for card in found if card.stall]
    stalls = stall_views(episodes, named)
    while True:
        shown = sorted(views, key=lambda view: view.number)
        charts = {view.number: view.charts for view in shown}
        data = {"steps": steps, "usage": usage, "windows": charts}
        page = _template().render(
            content,
            stalls=stalls,
            windows=shown,
            first_window=views[0].number if views else None,
            data=pack(msgspec.json.encode(data)),
        )
        # A file name that is not UTF-8 reaches us as surrogates.
        encoded = page.encode(errors="replace")
        fewer = views[: (len(views) + 1) // 2], stalls[: max((len(stalls) + 1) // 2, len(named))]
        if len(encoded) <= MOST_BYTES or fewer == (views, stalls):
            return encoded.decode(), found[0].headline
        views, stalls = fewer


def _is_short(record: RunRecord) -> bool:
    logged = record.events[-1].time - record.events[0].time if record.events else 0
    job = record.job.goodput.wall_seconds if record.job and record.attempts[1:] else 0
    return max(logged, job, wall_seconds(record) or 0) < SHORT_SECONDS


def _notes(record: RunRecord | None, analysis: Analysis | None) -> list[str]:
    notes = list(record.notes) if record else []
    if analysis:
        notes += [f"Could not read {file.path}: {file.reason}" for file in analysis.unreadable]
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"And {len(notes) - _MOST_NOTES:,} more like these."]
    if record and record.trace_folders and not (analysis and analysis.windows):
        notes.append("This run has traces. `stepwatch report` on its folder adds their analysis.")
    if record and record.other_runs:
        newest = ", ".join(record.other_runs[-5:])
        notes.append(
            f"The folder holds other runs too (the newest: {newest}). "
            "`stepwatch report --run ID` shows one of them."
        )
    return notes


def _or_dash(say: Callable[[Any], str]) -> Callable[[Any], str]:
    return lambda value: "\N{EN DASH}" if value is None else say(value)


def _shortened(value: object) -> object:
    """Foreign text can be of any length, and hold characters that hide or reorder others."""
    if type(value) is not str:
        return value
    return formatting.printable(value if len(value) <= 600 else value[:600] + "…")


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(source),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shortened,
        lstrip_blocks=True,
        optimized=False,  # Each process compiles once and renders once.
    )
    environment.filters.update(
        duration=_or_dash(formatting.duration),
        micros=_or_dash(formatting.micros),
        size=_or_dash(formatting.byte_size),
        count=_or_dash(lambda number: f"{number:,}"),
        percent=_or_dash(formatting.percent),
        gbps=_or_dash(lambda rate: f"{formatting.byte_size(rate * 1e9)}/s"),
        text=_or_dash(str),
        rank_list=formatting.rank_list,
        clock=lambda seconds: time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds)),
    )
    environment.globals.update(
        compact=compact,
        plotly=plotly_packed,
        chart_scripts=chart_scripts_packed,
        version=VERSION,
        format_number=FORMAT,
    )
    return environment.get_template("report.html.j2")
