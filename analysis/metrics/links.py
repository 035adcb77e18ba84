"""The communication matrix: bytes and bandwidth between pairs of ranks."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ...common.grouping import group_by
from ...formats.analysis import Link
from ..arrays import labels, least_by, split_by
from ..intervals import Floats, Ints
from ..matching.calls import Calls
from ..matching.messages import find_legs
from ..summary import MeasuredTraffic
from .split import Split
from .traffic import LEAST_TELLING_BYTES, SLOW_SHARE, TrafficTable, gbps, time_lost

# An all_to_all fills the whole matrix. Above this size only each rank's next peers are listed.
LARGEST_FULL_EXCHANGE = 64
NEXT_PEERS = 4
LEAST_TELLING_TOTAL = 16 << 20  # A smaller sum may be all small messages, which measure latency.
Pair = tuple[int, int]


def measured_links(split: Split) -> tuple[list[Link], dict[Pair, float]]:
    """Links that sends show, and the time lost on each that is far slower than its like."""
    # One row for each send, whether its sender or its receiver recorded it.
    legs = find_legs(split.calls)
    message = labels(split.collective[legs.call], legs.source, legs.target)
    size = legs.size[least_by(message, -legs.size.astype(np.float64))].astype(np.float64)
    # The receiver's call times a message, and the sender's only if the receiver has no trace.
    told = least_by(message, legs.sends.astype(np.float64))
    call, source, target = legs.call[told], legs.source[told], legs.target[told]
    time = (split.calls.duration - split.wait)[call]
    is_timed = (np.bincount(message) > 1) & ~split.untimed[split.collective[call]]
    is_timed &= size >= LEAST_TELLING_BYTES

    links = []
    equals: dict[tuple[float, bool], dict[Pair, Floats]] = defaultdict(dict)
    for rows in split_by(np.flatnonzero(size > 0), source, target):
        pair, timed = (int(source[rows[0]]), int(target[rows[0]])), rows[is_timed[rows]]
        one_host = len(split.calls.hosts_of(pair)) == 1
        for sized in split_by(timed, size):
            equals[size[sized[0]], one_host][pair] = time[sized]
        total, speed = round(size[rows].sum()), gbps(size[timed].sum(), time[timed].sum())
        links.append(Link(source=pair[0], target=pair[1], kind="measured", bytes=total, gbps=speed))
    lost = time_lost(equals.values())
    for link in links:
        link.slow = (link.source, link.target) in lost
    return links, lost


def profiled_links(calls: Calls) -> tuple[list[Link], dict[Pair, float]]:
    """Links that the profiler itself measured, and the time lost on each that is far slower."""
    places = _ranks_by_place(calls)
    seen: dict[tuple[str, Pair, str], MeasuredTraffic] = {}
    for rank, summary in calls.summaries.items():
        for each in summary.traffic:
            ranks = summary.groups.get(each.group)
            at = dict(enumerate(ranks)) if ranks else places[each.group]
            if (
                each.source != each.target
                and each.bytes
                and {each.source, each.target} <= at.keys()
            ):
                pair = at[each.source], at[each.target]
                # Both ends can record one link. The sender's word counts.
                if rank == pair[0] or (each.group, pair, each.transport) not in seen:
                    seen[each.group, pair, each.transport] = each

    lost: dict[Pair, float] = defaultdict(float)
    telling = [key for key, each in seen.items() if each.bytes >= LEAST_TELLING_TOTAL and each.time]
    for keys in group_by(telling, lambda key: (key[2], round(math.log2(seen[key].bytes)))).values():
        usual = sorted(seen[key].bytes / seen[key].time for key in keys)[len(keys) // 2]
        for key in keys:
            if seen[key].bytes / seen[key].time < SLOW_SHARE * usual:
                lost[key[1]] += seen[key].time - seen[key].bytes / usual
    links = [
        Link(
            source=pair[0],
            target=pair[1],
            kind="measured",
            bytes=(size := sum(seen[key].bytes for key in keys)),
            gbps=gbps(size, sum(seen[key].time for key in keys)),
            slow=pair in lost,
            transport="+".join(sorted({key[2] for key in keys} - {""})) or None,
        )
        for pair, keys in group_by(seen, lambda key: key[1]).items()
    ]
    return links, lost


def _ranks_by_place(calls: Calls) -> dict[str, dict[int, int]]:
    """For groups whose members no trace lists: a rank's local copies show its own place."""
    places: dict[str, dict[int, int]] = defaultdict(dict)
    for rank, summary in calls.summaries.items():
        for each in summary.traffic:
            if each.source == each.target:
                places[each.group][each.source] = rank
    for group in calls.groups:
        in_order = all(place == rank for place, rank in places[group.name].items())
        if in_order and group.size == calls.world_size:
            places[group.name] = {rank: rank for rank in range(calls.world_size)}
    return places


def modelled_links(table: TrafficTable, slow_groups: dict[int, float]) -> list[Link]:
    """Links that the collectives used, if each followed its usual pattern."""
    split, slow = table.split, set[Pair]()
    totals: dict[Pair, tuple[float, float, float]] = {}  # Bytes, those that were timed, their time.
    for rows in split_by(table.all[~split.paired & (split.size > 0)], split.group, split.operation):
        timed = table.timed(rows)
        timed = timed[(split.ranks[timed] > 1) & (split.size[timed] >= LEAST_TELLING_BYTES)]
        timed_share = split.size[timed].sum() / split.size[rows].sum()
        transfer = float(split.transfer[timed].sum())
        for pair, sent in _pattern(table, rows):
            size, timed_size, time = totals.get(pair, (0.0, 0.0, 0.0))
            totals[pair] = size + sent, timed_size + sent * timed_share, time + transfer
            if int(split.group[rows[0]]) in slow_groups:
                slow.add(pair)
    return [
        Link(
            source=pair[0],
            target=pair[1],
            kind="modelled",
            bytes=round(size),
            gbps=gbps(timed_size, time) if {*pair} <= split.calls.summaries.keys() else None,
            slow=pair in slow,
        )
        for pair, (size, timed_size, time) in totals.items()
        if size > 0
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
