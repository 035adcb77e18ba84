"""A step's bars in rows, so that calls that overlap in time do not hide each other."""

from collections.abc import Iterator
from typing import Any

from ...formats.analysis import Bar, StepTimeline

MOST_ROWS = 4  # in each band. Further bars share the last.
_BANDS = (("host",), ("compute",), ("wait", "transfer", "unmatched"))
_MOST_BARS = 20_000
_MOST_NAME = 160
_ROUNDING_US = 0.25


def timeline_chart(timeline: StepTimeline) -> dict[str, Any] | None:
    if not any(lane.spans for lane in timeline.lanes):
        return None
    names: dict[str, int] = {}
    most = max(_MOST_BARS // len(timeline.lanes), 1)
    used = {bar.kind for lane in timeline.lanes for bar in lane.spans}
    lanes = []
    for lane in timeline.lanes:
        longest = sorted(lane.spans, key=lambda bar: -bar.duration_us)[:most]
        bars, rows = [], 0
        for band in filter(used.intersection, _BANDS):
            placed = list(_in_rows([bar for bar in longest if bar.kind in band]))
            for bar, row in placed:
                name = names.setdefault(bar.name[:_MOST_NAME], len(names))
                times = round(bar.start_us, 1), round(bar.duration_us, 1)
                bars.append((bar.kind, name, *times, rows + row))
            rows += 1 + max((row for _, row in placed), default=0)
        lanes.append({"rank": lane.rank, "rows": rows, "bars": bars})
    return {"duration": timeline.duration_us, "lanes": lanes, "names": list(names)}


def _in_rows(bars: list[Bar]) -> Iterator[tuple[Bar, int]]:
    """Each takes the first free row, but a call's transfer stays in the row of its wait."""
    last: dict[int, Bar] = {}
    for bar in sorted(bars, key=lambda each: (each.start_us, each.kind == "wait")):
        gaps = {row: bar.start_us - _end(before) for row, before in last.items()}
        free = [row for row in range(MOST_ROWS) if gaps.get(row, 0) > -_ROUNDING_US]
        continued = [
            row
            for row, before in last.items()
            if (before.kind, before.name) == ("wait", bar.name) and abs(gaps[row]) < _ROUNDING_US
        ]
        row = (continued or free or [MOST_ROWS - 1])[0]
        last[row] = max(bar, last.get(row, bar), key=_end)
        yield bar, row


def _end(bar: Bar) -> float:
    return bar.start_us + bar.duration_us
