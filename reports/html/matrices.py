"""Rank-by-rank matrices at a size that can be read: in a large job, neighbours share a cell."""

from collections import defaultdict
from typing import Any

from ...common.formatting import rank_list
from ...common.grouping import group_by
from ...formats.analysis import Link, Window

MOST_CELLS = 64
MOST_CAUSES = 16
LEAST_COMPARED_BYTES = 100_000  # The time of less is mostly latency.


class _Axis:
    """Cells of a power of two of ranks, so that they follow the edges of hosts and groups."""

    def __init__(self, ranks: list[int]) -> None:
        self.width = 1
        while len({rank // self.width for rank in ranks}) > MOST_CELLS:
            self.width *= 2
        members = group_by(sorted(set(ranks)), lambda rank: rank // self.width)
        self._place = {key: place for place, key in enumerate(members)}
        self.sizes = [len(cell) for cell in members.values()]
        self.labels = [
            str(cell[0]) if len(cell) == 1 else f"{cell[0]}-{cell[-1]}" for cell in members.values()
        ]

    def place(self, rank: int) -> int:
        return self._place[rank // self.width]


def wait_matrix(window: Window) -> dict[str, Any] | None:
    """A row for each rank that caused waiting. The main causes never share a row."""
    caused: dict[int, float] = defaultdict(float)
    for wait in window.waits:
        caused[wait.cause] += wait.wait_us
    if not any(caused.values()):
        return None
    ranks = [rank.rank for rank in window.ranks] + [wait.waiter for wait in window.waits]
    waiters = _Axis(ranks)
    everyone = causes = sorted({*ranks, *caused})
    if len(everyone) > MOST_CAUSES:
        causes = sorted(caused, key=lambda rank: -caused[rank])[: MOST_CAUSES - 1]
    rows = {rank: row for row, rank in enumerate(causes)}
    labels = [str(rank) for rank in causes] + (["others"] if len(causes) < len(everyone) else [])
    cells = [[0.0] * len(waiters.labels) for _ in labels]
    for wait in window.waits:
        column = waiters.place(wait.waiter)
        cells[rows.get(wait.cause, -1)][column] += wait.wait_us / waiters.sizes[column]
    return {
        "rows": labels,
        "columns": waiters.labels,
        "width": waiters.width,
        "cells": [[round(time, 1) or None for time in row] for row in cells],
    }


def link_matrices(window: Window) -> dict[str, dict[str, Any]]:
    """Measured and modelled traffic are never added together."""
    by_kind = group_by(window.links, lambda link: link.kind)
    ends = [end for link in window.links for end in (link.source, link.target)]
    axis = _Axis([rank.rank for rank in window.ranks] + ends)
    missing = set(window.missing_ranks)
    return {kind: _link_matrix(by_kind[kind], axis, missing) for kind in sorted(by_kind)}


def _link_matrix(links: list[Link], axis: _Axis, missing: set[int]) -> dict[str, Any]:
    """A shared cell has the sum of its bytes, and the bandwidth of its slowest link."""
    size = len(axis.labels)
    sent: list[list[int | None]] = [[None] * size for _ in range(size)]
    rates: list[list[float | None]] = [[None] * size for _ in range(size)]
    slow = set()
    remarks: dict[tuple[int, int], str | None] = {}
    for link in links:
        row, column = axis.place(link.source), axis.place(link.target)
        sent[row][column] = (sent[row][column] or 0) + link.bytes
        lowest, why_not = rates[row][column], _why_no_bandwidth(link, missing)
        if link.gbps is not None and why_not is None:
            remarks[row, column] = link.transport and f"over {link.transport}"
            rates[row][column] = link.gbps if lowest is None else min(lowest, link.gbps)
        remarks.setdefault((row, column), why_not)
        if link.slow:
            slow.add((row, column))
    return {
        "labels": axis.labels,
        "width": axis.width,
        "bytes": sent,
        "gbps": rates,
        "slow": sorted(slow),
        "remarks": [(*cell, remark) for cell, remark in remarks.items() if remark],
    }


def _why_no_bandwidth(link: Link, missing: set[int]) -> str | None:
    if link.kind == "modelled" and (untraced := missing & {link.source, link.target}):
        return f"no bandwidth without a trace of {rank_list(untraced)}"
    if link.bytes < LEAST_COMPARED_BYTES and not link.slow:
        return "too little was sent to tell a bandwidth"
    return None if link.gbps else "no large message was timed at both ends"
