"""Who made whom wait, followed to the first cause.

A rank that joins a collective late may have been held up elsewhere. What it waited since it last
met the waiter, beyond what the waiter itself waited, is passed on to whoever caused that. So is,
at least, what it waited while the waiter was already waiting for it.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from ...formats.analysis import Wait
from ..arrays import labels, least_by, split_by, sum_by
from ..intervals import Floats, Ints, covered
from .split import Split
from .times import RankTime

MOST_CAUSES = 8  # So many causes are kept for each wait, and for each waiter of a large job.
LARGEST_FULL_MATRIX = 64
Causes = dict[int, float]


class Blame(NamedTuple):
    """Pieces of waiting. A rank's pieces add up to its wait_us."""

    call: Ints
    waiter: Ints
    cause: Ints
    wait: Floats
    direct: Floats  # Per call: its waiting, less what another call of its rank already counts.


def assign_blame(split: Split, times: dict[int, RankTime]) -> Blame:
    calls = split.calls
    direct, exposed = np.zeros(len(calls.all)), np.zeros(len(calls.all))
    for time in times.values():
        rows = time.matched[np.argsort(calls.start[time.matched], kind="stable")]
        ends = np.maximum.accumulate(calls.start[rows] + split.wait[rows])
        starts = np.maximum(calls.start[rows], np.append(-np.inf, ends[:-1]))
        direct[rows] = covered(time.wait, starts, ends)
        exposed[rows] = covered(time.exposed_wait, starts, ends)

    passed_on: dict[int, Causes] = {}
    meetings = split.ranks > 1
    if len(set(split.group[meetings].tolist())) > 1 or not split.synchronous[meetings].all():
        passed_on = _Ledger(split, direct, exposed, _meanwhile(split, times)).follow()
    plain = direct > 0
    plain[list(passed_on)] = False
    pieces = [(row, *piece) for row, causes in passed_on.items() for piece in causes.items()]
    table = np.array(pieces, dtype=np.float64).reshape(-1, 3)
    call = np.append(calls.all[plain], table[:, 0].astype(np.int64))
    cause = np.append(split.late_rank[plain], table[:, 1].astype(np.int64))
    return Blame(call, calls.rank[call], cause, np.append(direct[plain], table[:, 2]), direct)


def _meanwhile(split: Split, times: dict[int, RankTime]) -> Floats:
    """For each call: how much of its wait the rank that it waited for spent waiting too."""
    calls, shared = split.calls, np.zeros(len(split.wait))
    for rows in split_by(calls.all[split.wait > 0], split.late_rank):
        starts = calls.start[rows]
        ends = np.clip(calls.start[split.waited_for[rows]], starts, starts + split.wait[rows])
        shared[rows] = covered(times[int(split.late_rank[rows[0]])].exposed_wait, starts, ends)
    return shared


class _Ledger:
    """Walks the collectives in time order, keeping what each rank has waited, and for whom."""

    def __init__(self, split: Split, direct: Floats, exposed: Floats, meanwhile: Floats) -> None:
        self._split = split
        self._rank: list[int] = split.calls.rank.tolist()
        self._direct, self._exposed = direct.tolist(), exposed.tolist()
        self._meanwhile = meanwhile.tolist()
        self._waits: dict[int, list[tuple[float, Causes]]] = defaultdict(list)
        self._totals: dict[int, list[float]] = defaultdict(lambda: [0.0])  # Running sums of those.
        # For each rank and circle (a group or a pair): when it last met there, and how many
        # waits the rank had by then.
        self._met: dict[int, dict[Hashable, tuple[int, int]]] = defaultdict(dict)

    def follow(self) -> dict[int, Causes]:
        """The causes of each call's wait, where they are not just the rank that came last."""
        split, calls = self._split, self._split.calls
        late, passed_on = split.late_rank.tolist(), {}
        collectives = split_by(calls.all[split.matched], split.collective)
        collectives.sort(key=lambda rows: calls.start[split.last[split.collective[rows[0]]]])
        for turn, members in enumerate(collectives):
            rows, number = members.tolist(), split.collective[members[0]]
            found = {row: self._causes(row, late[row]) for row in rows if self._direct[row] > 0}
            for row, causes in found.items():
                rank = self._rank[row]
                if list(causes) != [late[row]]:
                    passed_on[row] = causes
                if self._exposed[row] > 0:  # Waiting beside compute delays nobody.
                    self._waits[rank].append((self._exposed[row] / self._direct[row], causes))
                    self._totals[rank].append(self._totals[rank][-1] + self._exposed[row])
            ranks = [self._rank[row] for row in rows]
            circle = frozenset(ranks) if split.paired[number] else int(split.group[number])
            if calls.meet(members, split.last[number, None]).all():  # No rank left before that.
                for rank in ranks:
                    self._met[rank][circle] = turn, len(self._waits[rank])
        return passed_on

    def _causes(self, row: int, late: int) -> Causes:
        waiter, wait = self._rank[row], self._direct[row]
        late_met, waiter_met = self._met[late], self._met[waiter]
        shared = [circle for circle in waiter_met if circle in late_met]
        since_late = since_waiter = 0
        if shared:
            circle = max(shared, key=lambda each: min(waiter_met[each][0], late_met[each][0]))
            since_late, since_waiter = late_met[circle][1], waiter_met[circle][1]
        late_totals, waiter_totals = self._totals[late], self._totals[waiter]
        excess = late_totals[-1] - late_totals[since_late]
        excess -= waiter_totals[-1] - waiter_totals[since_waiter]
        inherited = min(wait, max(excess, self._meanwhile[row]))
        if inherited <= 0:
            return {late: wait}

        earlier: Causes = defaultdict(float)
        for exposed_share, causes in self._waits[late][since_late:][-64:] or self._waits[late][-1:]:
            for cause, amount in causes.items():
                earlier[cause] += amount * exposed_share
        earlier.pop(waiter, None)  # Nobody waits for themselves.
        if not earlier:
            return {late: wait}
        main = sorted(earlier, key=earlier.__getitem__, reverse=True)[:MOST_CAUSES]
        total = sum(earlier[cause] for cause in main)
        found = {cause: inherited * earlier[cause] / total for cause in main}
        if wait > inherited:
            found[late] = found.get(late, 0.0) + wait - inherited
        return found


def wait_matrix(split: Split, blame: Blame) -> list[Wait]:
    calls = split.calls
    rows = calls.all[blame.direct > 0]
    waiter = np.append(blame.waiter, calls.rank[rows])
    cause = np.append(blame.cause, split.late_rank[rows])
    cell = labels(waiter, cause)
    followed = sum_by(cell, np.append(blame.wait, np.zeros(len(rows)))).round(3)
    direct = sum_by(cell, np.append(np.zeros(len(blame.wait)), blame.direct[rows])).round(3)
    sample = least_by(cell, np.zeros(len(cell)))
    waiter, cause, weight = waiter[sample], cause[sample], np.maximum(followed, direct)
    most = MOST_CAUSES if len(calls.summaries) > LARGEST_FULL_MATRIX else None
    heaviest = np.argsort(-weight, kind="stable")[: np.count_nonzero(weight)]
    return [
        Wait(
            waiter=int(waiter[at]),
            cause=int(cause[at]),
            wait_us=float(followed[at]),
            direct_us=float(direct[at]),
        )
        for cells in split_by(heaviest, waiter)
        for at in np.sort(cells[:most])
    ]
