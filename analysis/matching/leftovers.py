"""A last try, by time alone, for calls of which the trace tells too little.

These are kernels whose launch lies before the window, and sends and receives without a peer.
"""

import numpy as np

from ..arrays import least_by, split_by
from ..intervals import Ints
from .calls import UNKNOWN, Calls

REACH = 8  # How many later-ending leftovers are looked at.


def join_leftovers(calls: Calls, leader: Ints) -> None:
    """Merge collectives that lack ranks if they end together and nothing tells them apart."""
    expected = np.where(calls.paired, 2, calls.traced_members()[calls.group])
    rows = calls.all[calls.finished & (np.bincount(leader)[leader] < expected)]
    if len(rows) < 2 or len(calls.summaries) < 2:
        return
    parts = {int(leader[part[0]]): part for part in split_by(rows, leader)}
    shortest = rows[least_by(leader[rows], calls.duration[rows])]
    shortest = shortest[np.argsort(calls.end[shortest])]
    earlier = np.repeat(np.arange(len(shortest)), REACH)
    later = earlier + np.tile(np.arange(1, REACH + 1), len(shortest))
    pairs = shortest[np.column_stack((earlier, later))[later < len(shortest)]]
    pairs = pairs[calls.end_together(pairs[:, 0], pairs[:, 1])]

    for pair in pairs[np.argsort(calls.end_gap(pairs[:, 0], pairs[:, 1]), kind="stable")]:
        one, other = leader[pair].tolist()
        if one != other and (group := _common_group(calls, parts[one], parts[other])) is not None:
            parts[one] = np.append(parts[one], parts[other])
            leader[parts[one]], calls.group[parts[one]] = one, group
            if calls.paired[parts[one]].all():
                calls.peer[parts[one]] = calls.rank[parts[one][::-1]]


def _common_group(calls: Calls, first: Ints, second: Ints) -> int | None:
    """The group in which the two could be one collective, if there is one."""
    rows = np.append(first, second)
    ranks = set(calls.rank[rows].tolist())
    records = [calls.records[row] for row in rows.tolist()]
    # Without its launch, a kernel has only its name, and SendRecv kernels run anything.
    operations = {
        each.operation
        for each in records
        if each.operation != "unknown"
        and (each.operation != "send_recv" or each.issued is not None)
    }
    if len(ranks) < len(rows) or len(set(calls.on_host[rows].tolist())) > 1:
        return None
    if calls.paired[rows].all():
        if not _answer_each_other(calls, rows):
            return None
    elif len(operations) > 1 or _differ(calls.shared_size[rows]) or _differ(calls.sequence[rows]):
        return None
    named = set(calls.group[rows[calls.named[rows]]].tolist())
    if len(named) > 1:
        return None
    options = sorted(named or set(calls.group[rows].tolist()))
    fitting = [group for group in options if ranks.issubset(calls.groups[group].ranks)]
    return min(fitting, key=lambda group: len(calls.groups[group].ranks), default=None)


def _differ(values: Ints) -> bool:
    return len(set(values[values >= 0].tolist())) > 1


def _answer_each_other(calls: Calls, rows: Ints) -> bool:
    if len(rows) > 2 or calls.sends[rows].all() or calls.receives[rows].all():
        return False
    directed = calls.sends[rows] | calls.receives[rows]
    for row, other in (rows, rows[::-1]):
        peers = {part.peer for part in calls.records[row].transfers} | {int(calls.peer[row])}
        if peers - {None, UNKNOWN} and calls.rank[other] not in peers:
            return False
    return not (directed.all() and _differ(calls.size[rows]))
