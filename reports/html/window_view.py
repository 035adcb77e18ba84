"""One profile window for the page: bounded tables, and the data of its charts."""

from typing import Any

import msgspec

from ...formats.analysis import OperationResult, RankResult, Window
from .matrices import LEAST_COMPARED_BYTES, link_matrices, wait_matrix
from .timeline_rows import timeline_chart

MOST_WINDOWS = 8
_MOST_RANK_ROWS = 64
_MOST_OPERATIONS = 200
_MOST_SLOW_LINKS = 10
_MOST_METADATA = 30


class WindowView:
    def __init__(self, window: Window, number: int) -> None:
        self.window, self.number, self.label = window, number, label(window)
        self.ranks = window.ranks
        if len(window.ranks) > _MOST_RANK_ROWS:
            by_blame = sorted(window.ranks, key=lambda rank: -(rank.caused_wait_us or 0))
            self.ranks = by_blame[:_MOST_RANK_ROWS]
        self.operations = window.operations[:_MOST_OPERATIONS]
        self.slow_groups = {group.name for group in window.groups if group.slow}
        slow_links = (link for link in window.links if link.slow)
        self.slow_links = sorted(slow_links, key=lambda link: link.gbps or 0)[:_MOST_SLOW_LINKS]
        self.metadata = [
            (key, value if isinstance(value, str) else msgspec.json.encode(value).decode())
            for key, value in list(window.metadata.items())[:_MOST_METADATA]
        ]
        self.charts = {
            "straggler": window.straggler.rank if window.straggler else None,
            "ranks": _rank_bars(window.ranks),
            "waits": wait_matrix(window),
            "links": link_matrices(window),
            "timeline": timeline_chart(window.timeline) if window.timeline else None,
        }

    @property
    def has_small_calls(self) -> bool:
        return any(map(self.is_latency_bound, self.operations))

    @staticmethod
    def is_latency_bound(row: OperationResult) -> bool:
        return bool(row.algorithm_gbps) and (row.bytes or 0) < LEAST_COMPARED_BYTES * row.calls


def label(window: Window) -> str:
    return steps_label(window.steps)


def steps_label(steps: list[int]) -> str:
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


def _rank_bars(ranks: list[RankResult]) -> dict[str, Any]:
    """The parts add up to each rank's time: communication beside compute counts as compute."""
    matched = [(rank.exposed_transfer_us or 0) + (rank.exposed_wait_us or 0) for rank in ranks]
    parts = {
        "compute": [rank.compute_us or 0 for rank in ranks],
        "transfer": [rank.exposed_transfer_us or 0 for rank in ranks],
        "wait": [rank.exposed_wait_us or 0 for rank in ranks],
        "unmatched": [
            max(rank.exposed_us - us, 0) for rank, us in zip(ranks, matched, strict=True)
        ],
        "idle": [rank.idle_us or 0 for rank in ranks],
    }
    rounded = {name: [round(time, 1) for time in times] for name, times in parts.items()}
    used = {name: times for name, times in rounded.items() if any(times)}
    return {"rank": [rank.rank for rank in ranks], "parts": used}
