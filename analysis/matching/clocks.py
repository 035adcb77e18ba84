"""Put all ranks on one clock. A collective ends at nearly the same moment on all of its ranks."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from ..arrays import labels, least_by, median
from ..intervals import Floats, Ints
from .calls import HOST_JITTER_US, UNKNOWN, Calls
from .groups import Groups

SAMPLED_CALLS = 256  # Of a rank's calls, those that judge a proposed shift...
PROPOSING_CALLS = 32  # ...and those that propose shifts,
PROPOSAL_REACH = 48  # each from this many calls of the partner on either side.
PROPOSALS = 6
FAR_US = 1e6


class Fit(NamedTuple):
    """How well a shift makes one rank's calls meet a partner's."""

    score: float
    met: int
    shift: float
    partner: int


class Clocks:
    """`shifts[rank]`, added to a rank's times, gives the time of the lowest rank's trace."""

    def __init__(self, calls: Calls, groups: Groups) -> None:
        self._calls, self._groups = calls, groups
        self._origin = next(iter(calls.summaries.values())).origin_ns
        # A send answers a receive, so each call seeks a key that may differ from its own.
        self._key, self._sought = (2 * _keys(calls) + way for way in (calls.sends, calls.receives))
        self._weight = np.ones(len(calls.all))
        self._rows = {rank: rows[calls.finished[rows]] for rank, rows in calls.of_rank.items()}
        self._circles = {rank: self._circles_of(rank) for rank in calls.summaries}
        self._anchors: dict[Hashable, int] = {}  # The first aligned rank of each circle.
        self._host_offsets: dict[str, float] = {}
        self.shifts: dict[int, float] = {}
        # How far each clock is ahead of the lowest rank's; None where nothing tells.
        self.offsets: dict[int, float | None] = {}
        self._align_all()

    def _circles_of(self, rank: int) -> list[Hashable]:
        """The sets of ranks that this one shares calls with: its groups, and pairs."""
        calls, rows = self._calls, self._rows[rank]
        direct = calls.paired[rows] & (calls.peer[rows] >= 0)
        groups = set(calls.group[rows[~direct]].tolist())
        if UNKNOWN in groups:
            groups = {*groups, *(self._groups.choices(rank) or [self._groups.world])} - {UNKNOWN}
        batched = [calls.records[row].transfers for row in rows[calls.paired[rows]].tolist()]
        peers = {part.peer for batch in batched for part in batch if part.peer is not None}
        peers.update(calls.peer[rows[direct]].tolist())
        return [*sorted(groups), *(frozenset((rank, peer)) for peer in sorted(peers))]

    def _align_all(self) -> None:
        members = defaultdict(list)
        for rank, circles in self._circles.items():
            for circle in circles:
                members[circle].append(rank)
        for root in self._calls.summaries:
            if root in self.shifts:
                continue
            # Ranks that share no collective with the first keep their host's clock.
            known = not self.shifts or self._calls.summaries[root].host in self._host_offsets
            reached = deque(self._place(root, self._expected_shift(root), known))
            while reached:
                for rank in members[reached.popleft()]:
                    if rank not in self.shifts and (shift := self._estimate(rank)) is not None:
                        reached.extend(self._place(rank, shift, known))

    def _place(self, rank: int, shift: float, known: bool) -> list[Hashable]:
        summary = self._calls.summaries[rank]
        offset = (summary.origin_ns - self._origin) / 1e3 - shift
        self.shifts[rank], self.offsets[rank] = shift, offset if known else None
        if summary.host and known:
            self._host_offsets.setdefault(summary.host, offset)
        return [
            each for each in self._circles[rank] if self._anchors.setdefault(each, rank) == rank
        ]

    def _expected_shift(self, rank: int) -> float:
        summary = self._calls.summaries[rank]
        offset = self._host_offsets.get(summary.host or "", 0.0)
        return (summary.origin_ns - self._origin) / 1e3 - offset

    def _estimate(self, rank: int) -> float | None:
        rows, synchronous = self._rows[rank], self._calls.synchronous
        for chosen in (rows[synchronous[rows]], rows[~synchronous[rows]]):
            if len(chosen) and (shift := self._estimate_from(rank, chosen)) is not None:
                return shift
        return None

    def _estimate_from(self, rank: int, rows: Ints) -> float | None:
        calls, rows = self._calls, _spread(rows, SAMPLED_CALLS)
        expected = self._expected_shift(rank)
        guessing = bool((calls.group[rows] == UNKNOWN).any())
        subgroups = guessing and len(set(self._groups.choices(rank))) > 1
        if subgroups and calls.on_host[rows].all():
            # Equal calls in other subgroups would vote for a false shift. The first threads
            # are the first group's, which is the one most likely to hold all ranks.
            lanes = sorted(set(calls.lane[rows].tolist()), key=lambda each: lane_order(calls, each))
            self._weight[rows[(calls.lane[rows, None] == lanes[:2]).any(axis=1)]] *= 20

        fits: list[Fit] = []
        for partner in self._partners(rank, guessing):
            fits += [self._fit(rows, partner, shift) for shift in self._proposals(rows, partner)]
            if fits and max(fits).score > 0.6 * self._weight[rows].sum():
                break
        if not fits:
            return None
        best = max(fits, key=lambda fit: (round(fit.score, 6), -abs(fit.shift - expected)))
        stands = self._expectation_stands(rank, rows, best, subgroups)
        return expected if stands else self._refine(rows, best)

    def _expectation_stands(self, rank: int, rows: Ints, best: Fit, subgroups: bool) -> bool:
        """Whether to believe the host's clock over the best fit, which may be chance."""
        calls, expected = self._calls, self._expected_shift(rank)
        mine, theirs = calls.summaries[rank], calls.summaries[best.partner]
        same_host, meeting = mine.host in self._host_offsets, calls.synchronous[rows[0]]
        if same_host and (subgroups or not meeting):
            # These calls need not overlap, so only a good fit far away refutes a shared clock.
            far = abs(best.shift - expected) > max(mine.duration, theirs.duration, FAR_US)
            return not far or best.met < len(rows) / 2
        if subgroups and calls.on_host[rows].all() and self._fits_as_it_is(rows, best, expected):
            return True
        within_noise = calls.on_host[rows[0]] and abs(best.shift - expected) < HOST_JITTER_US
        if not same_host and not within_noise and (meeting or self._is_telling(rows, best)):
            return False
        if not meeting and (gap := self._step_gap(rank, best.partner)) is not None:
            # A receiver that is always late looks like a clock that is ahead, but its steps don't.
            steps_off = abs(gap + self.shifts[best.partner] - expected)
            if steps_off < 0.1 * abs(best.shift - expected):
                return True
        return self._fit(rows, best.partner, expected).met >= 0.95 * best.met

    def _fits_as_it_is(self, rows: Ints, best: Fit, expected: float) -> bool:
        """Whether calls end together unshifted too. The best fit may then pair two groups."""
        unshifted, shifted = (
            self._ending_together(rows, best.partner, shift) for shift in (expected, best.shift)
        )
        return unshifted > 0 and unshifted >= 0.8 * shifted

    def _ending_together(self, rows: Ints, partner: int, shift: float) -> int:
        mine, theirs = self._nearest(rows, partner, shift)
        gaps = self._calls.end_gap(mine, theirs, shift - self.shifts[partner])
        return int(np.count_nonzero(gaps < HOST_JITTER_US))

    def _is_telling(self, rows: Ints, fit: Fit) -> bool:
        """Whether calls end together although sometimes one side waited and sometimes the other.

        If one side is always the shorter, it may just as well be leaving early.
        """
        calls = self._calls
        mine, theirs = self._nearest(rows, fit.partner, fit.shift)
        gaps = calls.end_gap(mine, theirs, fit.shift - self.shifts[fit.partner])
        longer = (calls.duration[mine] - calls.duration[theirs])[gaps <= calls.tolerance[mine]]
        margin = calls.tolerance[rows].max()
        return len(longer) > len(mine) / 2 and longer.min() < -margin and longer.max() > margin

    def _partners(self, rank: int, guessing: bool) -> list[int]:
        partners = [self._anchors[each] for each in self._circles[rank] if each in self._anchors]
        if guessing and not self._groups.declared[rank]:
            partners += [rank - stride for stride in (1, 2, 4, 8) if rank - stride in self.shifts]
        return [each for each in dict.fromkeys(partners) if len(self._rows[each])][:8]

    def _step_gap(self, rank: int, partner: int) -> float | None:
        """The shift toward the partner's own times that would make their steps start together."""
        starts = {step.number: step.start for step in self._calls.summaries[partner].steps}
        steps = self._calls.summaries[rank].steps
        gaps = [starts[step.number] - step.start for step in steps if step.number in starts]
        return median(gaps) if gaps else None

    def _proposals(self, rows: Ints, partner: int) -> list[float]:
        """The shifts at which the most calls of one kind and step would end together."""
        calls, others = self._calls, self._rows[partner]
        gap = self._step_gap(int(calls.rank[rows[0]]), partner)
        rough = median(calls.end[others]) - median(calls.end[rows]) if gap is None else gap
        shared = set(self._key[others].tolist())
        rows = rows[[key in shared for key in self._sought[rows].tolist()]]
        rows = _spread(rows, PROPOSING_CALLS)
        near, alike = calls.neighbours(rows, others, self._key, PROPOSAL_REACH, rough, self._sought)
        if gap is not None:
            own, other = calls.step[rows, None], calls.step[near]
            alike &= (own == other) | (own < 0) | (other < 0) | (calls.sequence[near] >= 0)
        shifts = (calls.end[near] - calls.end[rows, None])[alike]
        if not len(shifts):
            return []
        weights = np.broadcast_to(self._weight[rows, None], alike.shape)[alike]
        peaks = _peaks(shifts, weights, float(calls.tolerance[rows].max()), rough)
        return [peak + self.shifts[partner] for peak in peaks]

    def _nearest(self, rows: Ints, partner: int, shift: float) -> tuple[Ints, Ints]:
        """The calls that meet one of the partner's under this shift, and the ones they meet."""
        calls, shift = self._calls, shift - self.shifts[partner]
        near, alike = calls.neighbours(rows, self._rows[partner], self._key, 1, shift, self._sought)
        alike &= calls.meet(rows[:, None], near, shift)
        choice = np.where(alike, calls.end_gap(rows[:, None], near, shift), np.inf).argmin(axis=1)
        met = alike.any(axis=1)
        mine, theirs = rows[met], near[met, choice[met]]
        once = least_by(theirs, calls.end_gap(mine, theirs, shift))
        return mine[once], theirs[once]

    def _fit(self, rows: Ints, partner: int, shift: float) -> Fit:
        mine, theirs = self._nearest(rows, partner, shift)
        closeness = self._calls.closeness(mine, theirs, shift - self.shifts[partner])
        score = float((self._weight[mine] * (0.2 + 0.8 * closeness)).sum())
        return Fit(score, len(theirs), shift, partner)

    def _refine(self, rows: Ints, fit: Fit) -> float:
        calls = self._calls
        mine, theirs = self._nearest(rows, fit.partner, fit.shift)
        shifts = calls.end[theirs] - calls.end[mine] + self.shifts[fit.partner]
        shorter = np.minimum(calls.duration[mine], calls.duration[theirs])
        slack = calls.tolerance[mine] + np.where(calls.on_host[mine], 0.5 * shorter, 0)
        close = np.abs(shifts - fit.shift) <= slack
        if not close.any():
            return fit.shift
        refined = median(shifts[close & (self._weight[mine] == self._weight[mine][close].max())])
        return refined if self._fit(rows, fit.partner, refined).met >= fit.met else fit.shift


def lane_order(calls: Calls, lane: int) -> tuple[int, str]:
    """Sorts thread ids as numbers, which is the order in which the threads were started."""
    return len(calls.lanes[lane]), calls.lanes[lane]


def _keys(calls: Calls) -> Ints:
    """Equal for calls of two ranks that could be the same collective."""
    ranks = [rows for rows in calls.of_rank.values() if len(rows)]
    named = all((calls.group[rows] >= 0).any() for rows in ranks)
    numbered = all((calls.sequence[rows] >= 0).any() for rows in ranks)
    direct = (calls.sends | calls.receives) & (calls.peer >= 0)
    return labels(
        np.where(calls.paired | (not named), UNKNOWN, calls.group),
        np.where(numbered, calls.sequence, UNKNOWN),
        np.where(calls.paired, UNKNOWN, calls.operation),
        calls.shared_size,
        calls.on_host,
        np.where(direct, np.where(calls.sends, calls.rank, calls.peer), UNKNOWN),
        np.where(direct, np.where(calls.sends, calls.peer, calls.rank), UNKNOWN),
    )


def _spread(rows: Ints, most: int) -> Ints:
    return rows if len(rows) <= most else rows[np.linspace(0, len(rows) - 1, most).astype(int)]


def _peaks(values: Floats, weights: Floats, width: float, likely: float) -> list[float]:
    """The centres of the heaviest clusters; among equals, those nearest to `likely`."""
    order = np.argsort(values)
    values, totals = values[order], np.append(0.0, np.cumsum(weights[order]))
    low, high = np.searchsorted(values, values - width), np.searchsorted(values, values + width)
    mass = np.round(totals[high] - totals[low], 6)
    peaks: list[float] = []
    for index in np.lexsort((np.abs(values - likely), -mass))[: PROPOSALS * PROPOSING_CALLS]:
        if all(abs(values[index] - peak) > width for peak in peaks):
            peaks.append(median(values[low[index] : high[index]]))
            if len(peaks) == PROPOSALS:
                break
    return peaks
