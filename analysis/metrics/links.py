"""The communication matrix: bytes and bandwidth between pairs of ranks."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ...formats.analysis import Link
from ..arrays import labels, least_by, split_by
from ..intervals import Floats, Ints
from ..matching.messages import find_legs
from .split import Split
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


class Messages:
    """One row for each send of known size, whether its sender or its receiver recorded it."""

    def __init__(self, split: Split) -> None:
        self._calls = split.calls
        legs = find_legs(split.calls)
        message = labels(split.collective[legs.call], legs.source, legs.target)
        # The receiver's call times a message, and the sender's only if the receiver has no trace.
        told = least_by(message, legs.sends.astype(np.float64))
        self.size = legs.size[least_by(message, -legs.size.astype(np.float64))].astype(np.float64)
        self.time = (split.calls.duration - split.wait)[legs.call[told]]
        self.timed = (np.bincount(message) > 1) & ~split.untimed[split.collective[legs.call[told]]]
        source, target = legs.source[told], legs.target[told]
        self.by_pair: dict[Pair, Ints] = {
            (int(source[rows[0]]), int(target[rows[0]])): rows
            for rows in split_by(np.flatnonzero(self.size > 0), source, target)
        }

    def slow_links(self) -> dict[Pair, float]:
        """The time lost on each link that is far slower than its like, at equal sizes."""
        equals: dict[tuple[float, bool], dict[Pair, Floats]] = defaultdict(dict)
        for pair, rows in self.by_pair.items():
            rows = rows[self.timed[rows] & (self.size[rows] >= LEAST_TELLING_BYTES)]
            for sized in split_by(rows, self.size):
                one_host = len(self._calls.hosts_of(pair)) == 1
                equals[self.size[sized[0]], one_host][pair] = self.time[sized]
        lost: dict[Pair, float] = defaultdict(float)
        for links in equals.values():
            pairs = list(links)
            for index, excess in slow_among(list(links.values())).items():
                lost[pairs[index]] += excess
        return lost


def communication_matrix(
    table: TrafficTable,
    messages: Messages,
    slow_groups: dict[int, float],
    slow_links: dict[Pair, float],
) -> list[Link]:
    split = table.split
    cells: dict[tuple[Pair, Literal["measured", "modelled"]], _Cell] = defaultdict(_Cell)
    for pair, rows in messages.by_pair.items():
        timed = rows[messages.timed[rows]]
        size, time = messages.size, messages.time
        cells[pair, "measured"] = _Cell(
            size[rows].sum(), size[timed].sum(), time[timed].sum(), pair in slow_links
        )
    modelled = table.all[~split.paired & (split.size > 0)]
    for rows in split_by(modelled, split.group, split.operation):
        timed = table.timed(rows)
        timed_share = split.size[timed].sum() / split.size[rows].sum()
        transfer = float(split.transfer[timed].sum())
        for pair, sent in _pattern(table, rows):
            cell = cells[pair, "modelled"]
            cell.size += sent
            cell.timed_size += sent * timed_share
            cell.time += transfer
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
                pair = (rank, root) if operation == "gather" else (root, rank)
                yield pair, split.size[row] / count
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
