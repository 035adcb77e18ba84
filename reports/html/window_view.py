"""One profile window for the page: bounded tables, and the data of its charts."""

from typing import Any, NamedTuple

import msgspec

from ...formats.analysis import Lane, Link, OperationResult, RankResult, StepTimeline, Window
from .matrices import link_matrices, wait_matrix

MOST_WINDOWS = 8
_MOST_RANK_ROWS = 64
_MOST_OPERATIONS = 200
_MOST_SLOW_LINKS = 10
_MOST_METADATA = 30
_MOST_BARS = 20_000
_MOST_NAME = 160


class WindowView(NamedTuple):
    number: int
    label: str
    window: Window
    ranks: list[RankResult]
    operations: list[OperationResult]
    slow_groups: set[str]
    slow_links: list[Link]
    metadata: list[tuple[str, str]]
    charts: dict[str, Any]


def label(window: Window) -> str:
    steps = window.steps
    if not steps:
        return "the whole trace"
    return f"step {steps[0]:,}" if len(steps) == 1 else f"steps {steps[0]:,} to {steps[-1]:,}"


def choose_windows(windows: list[Window]) -> list[Window]:
    """The one with the most to gain, then the newest, then the others by what there is to gain."""

    def gain(window: Window) -> tuple[bool, float]:
        return window.verdict.kind not in ("healthy", "unknown"), window.verdict.saving_pct or 0

    ranked = sorted(windows, key=gain)[::-1]  # Among equals, the newer comes first.
    ranked[1:] = sorted(ranked[1:], key=lambda window: window is not windows[-1])
    return ranked[:MOST_WINDOWS]


def window_view(window: Window, number: int) -> WindowView:
    ranks = window.ranks
    if len(ranks) > _MOST_RANK_ROWS:
        ranks = sorted(ranks, key=lambda rank: -(rank.caused_wait_us or 0))[:_MOST_RANK_ROWS]
    slow_links = sorted((link for link in window.links if link.slow), key=lambda k: k.gbps or 0)
    metadata = [
        (key, value if isinstance(value, str) else msgspec.json.encode(value).decode())
        for key, value in list(window.metadata.items())[:_MOST_METADATA]
    ]
    charts = {
        "straggler": window.straggler.rank if window.straggler else None,
        "ranks": _rank_bars(window.ranks),
        "waits": wait_matrix(window),
        "links": link_matrices(window),
        "timeline": _timeline(window.timeline) if window.timeline else None,
    }
    return WindowView(
        number,
        label(window),
        window,
        ranks,
        window.operations[:_MOST_OPERATIONS],
        {group.name for group in window.groups if group.slow},
        slow_links[:_MOST_SLOW_LINKS],
        metadata,
        charts,
    )


def _rank_bars(ranks: list[RankResult]) -> dict[str, Any]:
    """The parts add up to each rank's time: communication beside compute counts as compute."""

    def unmatched(rank: RankResult) -> float:
        matched = (rank.exposed_transfer_us or 0) + (rank.exposed_wait_us or 0)
        return max(rank.exposed_us - matched, 0)

    parts = {
        "compute": [rank.compute_us or 0 for rank in ranks],
        "transfer": [rank.exposed_transfer_us or 0 for rank in ranks],
        "wait": [rank.exposed_wait_us or 0 for rank in ranks],
        "unmatched": [unmatched(rank) for rank in ranks],
        "idle": [rank.idle_us or 0 for rank in ranks],
    }
    rounded = {name: [round(time, 1) for time in times] for name, times in parts.items()}
    used = {name: times for name, times in rounded.items() if any(times)}
    return {"rank": [rank.rank for rank in ranks], "parts": used}


def _timeline(timeline: StepTimeline) -> dict[str, Any] | None:
    if not any(lane.spans for lane in timeline.lanes):
        return None
    names: dict[str, int] = {}
    most = max(_MOST_BARS // len(timeline.lanes), 1)

    def bars(lane: Lane) -> list[tuple[str, int, float, float]]:
        longest = sorted(lane.spans, key=lambda span: -span.duration_us)[:most]
        return [
            (
                span.kind,
                names.setdefault(span.name[:_MOST_NAME], len(names)),
                round(span.start_us, 1),
                round(span.duration_us, 1),
            )
            for span in longest
        ]

    lanes = [{"rank": lane.rank, "bars": bars(lane)} for lane in timeline.lanes]
    return {"duration": timeline.duration_us, "lanes": lanes, "names": list(names)}
