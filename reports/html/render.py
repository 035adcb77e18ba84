"""Fills the templates. Words and tables are plain HTML; the browser draws the charts."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jinja2
import msgspec

from ...common import formatting
from ...formats.analysis import Analysis
from ...formats.version import FORMAT, VERSION
from ..load.run_record import RunRecord
from .assets import pack, plotly_packed, source
from .episodes import stall_episodes
from .findings import findings
from .overview import facts, outcome, tiles, time_spent
from .stall_view import rank_rows, stall_views
from .step_chart import step_chart
from .window_view import WindowView, choose_windows

MOST_BYTES = 4_900_000
_MOST_NOTES = 20


def render(record: RunRecord | None, analysis: Analysis | None, title: str) -> tuple[str, str]:
    """The page and its headline."""
    windows = analysis.windows if analysis else []
    episodes = stall_episodes(record) if record else []
    ended = outcome(record) if record else None
    chosen = choose_windows(windows)
    found = findings(record, ended, episodes, chosen)
    steps = step_chart(record, episodes) if record else None
    views = [WindowView(window, windows.index(window)) for window in chosen]
    content: dict[str, Any] = {
        "title": title,
        "outcome": ended,
        "findings": found,
        "facts": facts(record, windows),
        "tiles": tiles(record, episodes, chosen),
        "several_ranks": bool(record and record.start and (record.start.world_size or 1) > 1),
        "steps": steps,
        "time_spent": time_spent(record) if record else [],
        "ranks": rank_rows(record.ranks) if record else None,
        "stall_count": len(episodes),
        "dumps": record.stack_dumps if record else {},
        "window_count": len(windows),
        "notes": _notes(record, analysis),
    }
    stalls = stall_views(episodes)
    while True:
        shown = sorted(views, key=lambda view: view.number)
        data = {"steps": steps, "windows": {view.number: view.charts for view in shown}}
        page = _template().render(
            content,
            stalls=stalls,
            windows=shown,
            first_window=views[0].number if views else None,
            data=pack(msgspec.json.encode(data)),
        )
        # A file name that is not UTF-8 reaches us as surrogates.
        encoded = page.encode(errors="replace")
        if len(encoded) <= MOST_BYTES or max(len(views), len(stalls)) <= 1:
            return encoded.decode(), found[0].headline
        views, stalls = views[: (len(views) + 1) // 2], stalls[len(stalls) // 2 :]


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
        source=source, plotly=plotly_packed, version=VERSION, format_number=FORMAT
    )
    return environment.get_template("report.html.j2")
