"""The communication matrix: bytes and bandwidth between pairs of ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .arrays import split_by
from .intervals import Ints
from .results import Link
from .traffic import LEAST_TELLING_BYTES, TrafficTable, gbps, slow_among

# An all_to_all fills the whole matrix. Above this size only each rank's next peers are listed.
LARGEST_FULL_EXCHANGE = 64
NEXT_PEERS = 4
Pair = tuple[int, int]


@dataclass
class _Cell:
    size: float = 0.0
    timed_size: float = 0.0
    time: float = 0.0
    slow: bool = False


def communication_matrix(
    table: TrafficTable, slow_groups: dict[int, float], slow_links: dict[Pair, float]
) -> list[Link]:
    split = table.split
    cells: dict[tuple[Pair, Literal["measured", "modelled"]], _Cell] = defaultdict(_Cell)
    for pair, rows in _transfers(table).items():
        matched = rows[split.ranks[rows] > 1]
        cells[pair, "measured"] = _Cell(
            split.size[rows].sum(),
            split.size[matched].sum(),
            split.transfer[matched].sum(),
            pair in slow_links,
        )
    modelled = table.all[~split.paired & (split.size > 0)]
    for rows in split_by(modelled, split.group, split.operation):
        timed = table.timed(rows)
        timed_share = split.size[timed].sum() / split.size[rows].sum()
        time = split.transfer[timed].sum()
        for pair, size in _pattern(table, rows):
            cell = cells[pair, "modelled"]
            cell.size += size
            cell.timed_size += size * timed_share
            cell.time += time
            cell.slow |= int(split.group[rows[0]]) in slow_groups
    return [
        Link(
            source=source,
            target=target,
            kind=kind,
            bytes=round(cell.size),
            gbps=gbps(cell.timed_size, cell.time),
            slow=cell.slow,
        )
        for ((source, target), kind), cell in sorted(cells.items(), key=lambda item: item[0])
        if cell.size > 0
    ]


def find_slow_links(table: TrafficTable) -> dict[Pair, float]:
    """The time lost on each link that is far slower than others of its kind, at equal sizes."""
    split, summaries = table.split, table.split.calls.summaries
    equals: dict[tuple[int, bool], dict[Pair, Ints]] = defaultdict(dict)
    for pair, rows in _transfers(table).items():
        rows = rows[(split.ranks[rows] > 1) & (split.size[rows] >= LEAST_TELLING_BYTES)]
        for sized in split_by(rows, split.size):
            one_host = summaries[pair[0]].host == summaries[pair[1]].host
            equals[int(split.size[sized[0]]), one_host][pair] = sized
    lost: dict[Pair, float] = defaultdict(float)
    for links in equals.values():
        pairs = list(links)
        for index, excess in slow_among([split.transfer[rows] for rows in links.values()]).items():
            lost[pairs[index]] += excess
    return lost


def _transfers(table: TrafficTable) -> dict[Pair, Ints]:
    """The sends of known size and direction, by source and target."""
    split, calls = table.split, table.split.calls
    source, target = np.full((2, len(table.all)), -1)
    for told, sender, receiver in (
        (calls.sends, calls.rank, calls.peer),
        (calls.receives, calls.peer, calls.rank),
    ):
        for ends, ranks in ((source, sender), (target, receiver)):
            rows = told & (ranks >= 0)
            ends[split.collective[rows]] = ranks[rows]
    rows = table.all[(source >= 0) & (target >= 0) & (split.size >= 0)]
    return {(int(source[p[0]]), int(target[p[0]])): p for p in split_by(rows, source, target)}


def _pattern(table: TrafficTable, rows: Ints) -> Iterator[tuple[Pair, float]]:
    """Bytes per pair for one operation of one group: a ring, unless it is known to be direct."""
    split, calls = table.split, table.split.calls
    group, operation = calls.groups[split.group[rows[0]]], split.operation_name(rows[0])
    ranks, count = group.ranks, len(group.ranks)
    if count < 2 or count != group.size:
        return
    if operation not in ("all_to_all", "dispatch", "combine", "gather", "scatter"):
        size = float(table.bus_size[rows].sum())
        if operation in ("broadcast", "reduce"):  # A chain, which leaves out the root's link.
            size *= (count - 1) / count
        yield from (((rank, ranks[(at + 1) % count]), size) for at, rank in enumerate(ranks))
    elif operation in ("gather", "scatter"):
        for row in rows.tolist():
            root = int(calls.peer[split.first[row]])
            root = root if root in ranks else ranks[0]
            for rank in set(ranks) - {root}:
                yield (
                    (rank, root) if operation == "gather" else (root, rank),
                    split.size[row] / count,
                )
    else:
        reach = count - 1 if count <= LARGEST_FULL_EXCHANGE else NEXT_PEERS
        places = {rank: at for at, rank in enumerate(ranks)}
        wanted = np.zeros(len(table.all), dtype=np.bool_)
        wanted[rows] = True
        for own in split_by(calls.all[wanted[split.collective] & (calls.size > 0)], calls.rank):
            source, sent = int(calls.rank[own[0]]), np.zeros(count)
            for row in own.tolist():
                parts = calls.records[row].split_bytes
                sent += parts if parts and len(parts) == count else calls.size[row] / count
            for at in (places[source] + np.arange(1, reach + 1)) % count:
                yield (source, ranks[at]), float(sent[at])
