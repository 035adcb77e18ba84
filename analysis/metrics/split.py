"""Split each matched call into waiting for another rank, then transfer."""

from collections import Counter

import numpy as np

from ..arrays import least_by, sum_by
from ..intervals import Flags, Floats, Ints
from ..matching.calls import UNKNOWN
from ..matching.match import Matching


class Split:
    """Columns per call (`matched`, `wait`, `waited_for`, `late_rank`); others per collective."""

    def __init__(self, matching: Matching) -> None:
        self.calls = calls = matching.calls
        self.collective = collective = matching.collective
        self.ranks: Ints = np.bincount(collective).astype(np.int64)
        self.matched: Flags = self.ranks[collective] > 1
        self.first: Ints = least_by(collective, calls.start)

        # Where all ranks must meet, the one that came last has the shortest call, and that call
        # is all transfer. This needs no common clock.
        shortest = least_by(collective, calls.duration)
        wait = calls.duration - calls.duration[shortest][collective]
        # A sender or a root may leave early. There a rank waits for the last one that arrived
        # before it left.
        arrivals = collective + 1j * calls.earliest(calls.all)
        order = np.argsort(arrivals)
        leaves = np.where(calls.receives, np.inf, calls.end).clip(max=calls.end.max(initial=0))
        latest = order[np.searchsorted(arrivals[order], collective + 1j * leaves, "right") - 1]
        loose_wait = np.clip(calls.start[latest] - calls.start, 0, calls.duration)

        self.synchronous: Flags = sum_by(collective, calls.synchronous.astype(np.int64)) > 0
        meets = self.synchronous[collective]
        together = meets | calls.handshakes
        self.wait: Floats = np.where(together, wait, loose_wait)
        self.waited_for: Ints = np.where(together, shortest[collective], latest)
        self.late_rank: Ints = calls.rank[self.waited_for]
        self.last: Ints = np.where(self.synchronous, shortest, least_by(collective, -calls.start))
        moving = calls.duration - self.wait
        # A send can end in a buffer, so the receiver's time is the transfer.
        self.transfer: Floats = moving[least_by(collective, np.where(calls.sends, 1, -moving))]
        # Nothing shows when a message arrived that its receiver had not yet waited for.
        unseen = (calls.held | calls.lingers) & calls.receives & self.matched
        self.untimed: Flags = sum_by(collective, unseen.astype(np.int64)) > 0

        known = calls.size >= 0
        sized = sum_by(collective, known.astype(np.int64))
        sizes = sum_by(collective, np.where(known, calls.size, 0)) / np.maximum(sized, 1)
        self.size: Floats = np.where(sized > 0, sizes, UNKNOWN)
        self.group: Ints = calls.group[self.first]
        # A call that lost its launch knows less than its counterparts.
        told = least_by(collective, (calls.step < 0) + 2.0 * (calls.synchronous != meets))
        self.step: Ints = calls.step[told]
        self.paired: Flags = calls.paired[told]
        self.operation: Ints = calls.operation[told]
        members = np.array([each.size or len(each.ranks) for each in calls.groups], dtype=np.int64)
        self.members: Ints = np.where(self.paired, np.maximum(self.ranks, 2), members[self.group])
        traced = calls.traced_members()[self.group]
        self.expected: Ints = np.where(self.paired, min(2, len(calls.summaries)), traced)
        self.partial: Flags = (self.ranks > 1) & (self.ranks < self.expected)

    def lacking(self) -> list[int]:
        """The ranks that have a trace, but not all the calls that their groups matched."""
        calls, due = self.calls, Counter[int]()
        for group, count in Counter(self.group[self.partial].tolist()).items():
            due.update(dict.fromkeys(calls.groups[group].ranks, count))
        due.subtract(calls.rank[self.partial[self.collective]].tolist())
        return [rank for rank, count in due.items() if count > 0 and rank in calls.summaries]

    def operation_name(self, collective: int) -> str:
        if self.paired[collective]:
            return "send_recv"
        return self.calls.operations[int(self.operation[collective])]
