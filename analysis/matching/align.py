"""Line up the calls of one kind that several ranks made, when no sequence number does it.

Each function takes one array of rows per rank, in order of issue, and writes into `leader` the
row that stands for each call's collective.
"""

from bisect import bisect_left, bisect_right

import numpy as np

from ..arrays import split_by
from ..intervals import Flags, Floats, Ints
from .calls import Calls

REACH = 3  # How many calls on either side, by their ends, could be a call's counterpart.


def align_by_time(calls: Calls, ranks: list[Ints], leader: Ints) -> None:
    """Match calls that ran at the same time, keeping each rank's order."""
    if len(ranks) < 2:
        return
    strict = not calls.synchronous[ranks[0][0]]  # An early sender overlaps the wrong receive.
    possible = calls.end_together if strict else calls.meet
    if len({len(rows) for rows in ranks}) == 1:
        table = np.array(ranks)
        last = table[calls.duration[table].argmin(axis=0), np.arange(table.shape[1])]
        if possible(table, last[None, :]).all():
            leader[table] = table[0]
            return

    # Each collective found so far is stood for by its shortest call, which is the most telling.
    found, *others = sorted(ranks, key=len, reverse=True)
    for rows in others:
        by_end = np.argsort(calls.end[found])
        index = np.searchsorted(calls.end[found][by_end], calls.end[rows])
        places = by_end[np.clip(index[:, None] + np.arange(-REACH, REACH), 0, len(found) - 1)]
        near = found[places]
        worth = possible(rows[:, None], near) * (2 + calls.closeness(rows[:, None], near))
        chosen = _ordered_choice(places, worth)
        met = chosen >= 0
        leader[rows[met]] = leader[found[chosen[met]]]
        shorter = met & (calls.duration[rows] < calls.duration[found[chosen]])
        found = found.copy()
        found[chosen[shorter]] = rows[shorter]
        found = _with_new(calls, found, rows, chosen)


def align_by_order(calls: Calls, ranks: list[Ints], leader: Ints) -> None:
    """For calls that need not overlap: by position, in steps where the ranks agree on the count."""
    rest = []
    for rows in split_by(np.concatenate(ranks), calls.step):
        parts = split_by(rows, calls.rank)
        whole = len(parts) == len(ranks) and len({len(part) for part in parts}) == 1
        if whole and _order_holds(calls, np.array(parts)):
            leader[np.array(parts)] = parts[0]
        else:
            rest.append(rows)
    if rest:
        align_by_time(calls, split_by(np.sort(np.concatenate(rest)), calls.rank), leader)


def _order_holds(calls: Calls, table: Ints) -> bool:
    """False if times show that ranks lost different events, so that the counts agree by chance."""
    first = table[0]
    for rows in table[1:]:
        early = ~calls.meet(rows, first)
        if calls.sends[first[0]] or calls.receives[first[0]]:
            send, receive = (first, rows) if calls.sends[first[0]] else (rows, first)
            if not _left_early(calls, send, receive)[early].all():
                return False
        apart = rows[early]
        near, _ = calls.neighbours(apart, first, calls.on_host.astype(np.int64), 1)
        # A rank that waited long, and stopped just as another call ended, waited for that call.
        waited = np.maximum(calls.duration[apart, None], calls.duration[near])
        tolerance = calls.tolerance[apart, None]
        if ((calls.end_gap(apart[:, None], near) <= tolerance / 4) & (waited > tolerance)).any():
            return False
    return True


def _left_early(calls: Calls, send: Ints, receive: Ints) -> Flags:
    """Whether the send seems to have gone into a buffer, and the receive to have found it."""
    tolerance, taken = calls.tolerance[send], calls.duration[receive]
    return np.asarray(
        (calls.earliest(send) <= calls.end[receive] + tolerance)
        & (calls.duration[send] <= 0.8 * taken + tolerance)
        & (taken <= 2 * taken.min() + 10 * tolerance)
    )


def _ordered_choice(places: Ints, worth: Floats) -> Ints:
    """For each row one of its places or -1, so that places ascend and the worth is greatest."""
    rows = np.arange(len(places))
    best = worth.argmax(axis=1)
    chosen = np.where(worth[rows, best] > 0, places[rows, best], -1)
    if (np.diff(chosen[chosen >= 0]) > 0).all():
        return chosen

    # The heaviest increasing subsequence: a staircase of the best chain ending at each place.
    steps: list[int] = [-1]
    totals: list[float] = [0.0]
    chains: list[int] = [-1]
    links: list[tuple[int, int, int]] = []  # Row, place and the link before.
    for row, options in enumerate(zip(places.tolist(), worth.tolist(), strict=True)):
        for place, value in sorted(set(zip(*options, strict=True)), reverse=True):
            at = bisect_left(steps, place)
            total = totals[at - 1] + value
            if total > totals[bisect_right(steps, place) - 1] and value > 0:
                links.append((row, place, chains[at - 1]))
                beaten = slice(at, bisect_right(totals, total, at))
                steps[beaten], totals[beaten], chains[beaten] = [place], [total], [len(links) - 1]
    chosen[:] = -1
    link = chains[-1]
    while link >= 0:
        row, chosen[row], link = links[link]
    return chosen


def _with_new(calls: Calls, found: Ints, rows: Ints, chosen: Ints) -> Ints:
    """Add the calls that met none, by time, between the collectives that their neighbours met."""
    new = chosen < 0
    after = np.maximum.accumulate(chosen)[new] + 1
    before = np.minimum.accumulate(np.where(new, len(found), chosen)[::-1])[::-1][new]
    by_time = np.searchsorted(np.maximum.accumulate(calls.end[found]), calls.end[rows[new]])
    return np.insert(found, np.clip(by_time, after, before), rows[new])
