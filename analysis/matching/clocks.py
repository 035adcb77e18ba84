"""Put all ranks on one clock. A collective ends at nearly the same moment on all of its ranks.

The best shift is the one under which the most calls meet a partner's and their ends agree best.
It replaces the host's own clock only if that cannot explain those calls as well.
"""

from collections import defaultdict, deque
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from ..arrays import labels, least_by, median, split_by, spread
from ..intervals import Flags, Floats, Ints
from .calls import HOST_JITTER_US, HOST_TOLERANCE_US, UNKNOWN, Calls
from .groups import Groups

SAMPLED_CALLS = 256  # So many of a rank's calls judge a proposed shift.
PROPOSING_CALLS = 32  # So many of them propose shifts.
PROPOSAL_REACH = 48  # Each is compared with so many of the partner's calls on either side.
PROPOSALS = 6
FAR_US = 1e6  # No rank lags by more than this, or the length of its trace.
THREADS_PER_GROUP = 2  # Gloo starts so many worker threads when a group is made.
# A pair of calls that end at the same moment scores this. Each factor of e between their ends
# costs 1, so a call more outweighs ends that agree a little better.
FULL_SCORE = 8.0
TRUST_IN_CLOCKS = 3.0  # The host's clock starts with this score, which is less than one call's.
TRUST_IN_ONE_HOST = 0.5  # Ranks that name one host share its clock if it explains this share.


class Fit(NamedTuple):
    """The calls of one rank that meet a partner's under a shift, and the ones that they meet."""

    score: float  # With the calls that are likeliest to be shared counted more.
    plain_score: float
    shift: float
    partner: int
    mine: Ints
    theirs: Ints


class Clocks:
    """`shifts[rank]`, added to a rank's times, gives the time of the lowest rank's trace."""

    def __init__(self, calls: Calls, groups: Groups) -> None:
        self._calls, self._groups = calls, groups
        self._origin = next(iter(calls.summaries.values())).origin_ns
        # A send answers a receive, so each call seeks a key that may differ from its own.
        self._key, self._sought = (2 * _keys(calls) + way for way in (calls.sends, calls.receives))
        self._weight = np.ones(len(calls.all))
        # For a call of unknown group: how far from a subgroup's call it ends, by the hosts' clocks.
        self._rival = np.full(len(calls.all), np.nan)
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
        calls, rows = self._calls, spread(rows, SAMPLED_CALLS)
        expected = self._expected_shift(rank)
        guessing = bool((calls.group[rows] == UNKNOWN).any())
        if guessing and len(set(self._groups.choices(rank))) > 1 and calls.on_host[rows].all():
            self._discount_subgroups(rank, rows)
        partners, fits = self._partners(rank, guessing), list[Fit]()
        if partners and calls.summaries[rank].host in self._host_offsets:
            unshifted = self._fit(rows, partners[0], expected).plain_score
            if unshifted >= TRUST_IN_ONE_HOST * FULL_SCORE * len(rows):
                return expected  # No other shift could outscore the host's clock.
        for partner in partners:
            fits += [self._fit(rows, partner, shift) for shift in self._proposals(rows, partner)]
            if any(fit.score > 0.6 * FULL_SCORE * self._weight[rows].sum() for fit in fits):
                break
        if not any(fit.score for fit in fits):
            return None
        # Where ends agree equally well but for chance, the shift that pairs more calls wins.
        least = max(fit.score for fit in fits) - _chance(rows)
        best = max(
            (fit for fit in fits if fit.score >= least),
            key=lambda fit: (len(fit.mine), round(fit.score, 6), -abs(fit.shift - expected)),
        )
        judges = partners if guessing else [best.partner]
        stands = any(self._explains(rows, each, expected, best) for each in judges)
        return expected if stands else self._refine(rows, best)

    def _discount_subgroups(self, rank: int, rows: Ints) -> None:
        """Equal calls in other subgroups would vote for a false shift."""
        calls = self._calls
        # The first threads are the first group's, which is the one most likely to hold all ranks.
        lanes = sorted(set(calls.lane[rows].tolist()), key=lambda each: lane_order(calls, each))
        self._weight[rows[(calls.lane[rows, None] == lanes[:2]).any(axis=1)]] *= 20
        smaller = {calls.groups[each].ranks for each in self._groups.choices(rank)}
        for members in smaller - {max(smaller, key=len)}:
            for mate in [m for m in members if m != rank and len(self._rows.get(m, ()))][:1]:
                shift = self._expected_shift(rank) - self._expected_shift(mate)
                self._rival[rows] = np.fmin(self._rival[rows], self._nearest(rows, mate, shift)[1])

    def _explains(self, rows: Ints, partner: int, expected: float, best: Fit) -> bool:
        """Whether the host's clock accounts for the calls as well as the best shift does."""
        calls, shift = self._calls, expected - self.shifts[partner]
        summary = calls.summaries[int(calls.rank[rows[0]])]
        one_host = summary.host in self._host_offsets
        gaps = self._nearest(rows, partner, shift)[1]
        gaps = np.maximum(gaps - HOST_JITTER_US * calls.on_host[rows], 0)
        if partner == best.partner and abs(best.shift - expected) < max(summary.duration, FAR_US):
            loose = ~calls.synchronous[best.mine]  # These calls need not end together.
            if loose.any() and not one_host:
                # A late receiver looks like a clock that is ahead, but its steps start on time.
                steps = self._step_gap(summary.rank or 0, partner)
                in_step = steps is not None and abs(steps - shift) < abs(best.shift - expected) / 10
                loose &= _could_end_apart(calls, best, shift, in_step)
            gaps[np.searchsorted(rows, best.mine[loose])] = 0
        if one_host:
            # A busy scheduler parts the ends of gloo's calls by any amount, but they still meet.
            if calls.on_host[rows].all() and np.count_nonzero(gaps < np.inf) >= len(best.mine):
                return True
            score = self._scores(rows, np.fmin(gaps, self._rival[rows])).sum()
            return bool(score >= TRUST_IN_ONE_HOST * best.plain_score)
        # Allowing for jitter must not excuse an unpaired call, unless it may be another group's.
        apart = calls.end_gap(best.mine, best.theirs, best.shift - self.shifts[best.partner])
        exact = np.count_nonzero(apart <= calls.tolerance[best.mine])
        if exact > np.count_nonzero(gaps < np.inf) and np.isnan(self._rival[rows]).all():
            return self._fit(rows, partner, expected).score > best.score + _chance(rows)
        return bool(self._scores(rows, gaps).sum() + TRUST_IN_CLOCKS >= best.plain_score)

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
        rows = spread(rows, PROPOSING_CALLS)
        near, alike = calls.neighbours(rows, others, self._key, PROPOSAL_REACH, rough, self._sought)
        if gap is not None:
            own, other = calls.step[rows, None], calls.step[near]
            alike &= (own == other) | (own < 0) | (other < 0) | (calls.sequence[near] >= 0)
        shifts = (calls.moment(near) - calls.moment(rows[:, None]))[alike]
        if not len(shifts):
            return []
        weights = np.broadcast_to(self._weight[rows, None], alike.shape)[alike]
        peaks = _peaks(shifts, weights, float(calls.tolerance[rows].max()), rough)
        return [peak + self.shifts[partner] for peak in peaks]

    def _nearest(self, rows: Ints, partner: int, shift: float) -> tuple[Ints, Floats]:
        """For each call, the partner's that it meets and the gap between their ends, or inf."""
        calls = self._calls
        near, alike = calls.neighbours(rows, self._rows[partner], self._key, 1, shift, self._sought)
        mine = rows[:, None]
        gaps = np.where(
            alike & calls.meet(mine, near, shift), calls.end_gap(mine, near, shift), np.inf
        )
        theirs, gaps = near[np.arange(len(rows)), gaps.argmin(axis=1)], gaps.min(axis=1)
        once, kept = least_by(theirs, gaps), np.full(len(rows), np.inf)
        # A call that ended unseen agrees with any end that it overlaps.
        kept[once] = gaps[once]
        kept[(calls.held[rows] | calls.held[theirs]) & (kept < np.inf)] = 0
        return theirs, kept

    def _scores(self, rows: Ints, gaps: Floats) -> Floats:
        scores = np.maximum(FULL_SCORE - np.log1p(10 * gaps / self._calls.tolerance[rows]), 1)
        return np.where(gaps < np.inf, scores, 0)

    def _fit(self, rows: Ints, partner: int, shift: float) -> Fit:
        calls = self._calls
        theirs, gaps = self._nearest(rows, partner, shift - self.shifts[partner])
        if (self._rival[rows] < np.inf).any():
            lanes = split_by(np.arange(len(rows)), calls.lane[rows])
            for lane in lanes if len(lanes) > THREADS_PER_GROUP else [np.arange(len(rows))]:
                if ends_worse(gaps[lane], self._rival[rows[lane]]):
                    gaps[lane] = np.inf  # This thread serves a subgroup without the partner.
        met, scores = gaps < np.inf, self._scores(rows, gaps)
        weighted = float(self._weight[rows] @ scores)
        return Fit(weighted, float(scores.sum()), shift, partner, rows[met], theirs[met])

    def _refine(self, rows: Ints, fit: Fit) -> float:
        calls, mine, theirs = self._calls, fit.mine, fit.theirs
        shifts = calls.moment(theirs) - calls.moment(mine) + self.shifts[fit.partner]
        shorter = np.minimum(calls.duration[mine], calls.duration[theirs])
        slack = calls.tolerance[mine] + np.where(calls.on_host[mine], 0.5 * shorter, 0)
        close = np.abs(shifts - fit.shift) <= slack
        if not close.any():
            return fit.shift
        refined = median(shifts[close & (self._weight[mine] == self._weight[mine][close].max())])
        pairs_as_many = len(self._fit(rows, fit.partner, refined).mine) >= len(mine)
        return refined if pairs_as_many else fit.shift


def ends_worse(gaps: Floats, rival: Floats) -> bool:
    """Whether a thread's calls end far less closely with some ranks' than with their rivals'."""
    return bool(np.sort(gaps)[len(gaps) // 2] > 3 * median(rival) + HOST_TOLERANCE_US)


def _chance(rows: Ints) -> float:
    """By how much the scores of two equally good fits of these calls can differ."""
    return float(np.sqrt(len(rows)))


def _could_end_apart(calls: Calls, fit: Fit, shift: float, in_step: bool) -> Flags:
    """Whether the call that ends first under `shift` may have left its data in a buffer."""
    ahead = calls.end[fit.mine] + shift < calls.end[fit.theirs]
    first, second = np.where(ahead, fit.mine, fit.theirs), np.where(ahead, fit.theirs, fit.mine)
    left, taken, slack = calls.duration[first], calls.duration[second], calls.tolerance[first]
    brief = calls.held[first] | (left <= taken + slack + HOST_JITTER_US * calls.on_host[first])
    found = calls.held[second] | (taken <= 10 * (left + slack)) | in_step
    return np.asarray(brief & (calls.rooted[first] | (calls.sends[first] & found)))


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


def _peaks(values: Floats, weights: Floats, width: float, likely: float) -> list[float]:
    """The centres of the heaviest clusters; among equals, those nearest to `likely`."""
    order = np.argsort(values)
    values, totals = values[order], np.append(0.0, np.cumsum(weights[order]))
    mass = np.zeros(len(values))
    # Narrow clusters count again, or calls that recur quickly would blur into one another.
    for reach in (width, width / 4):
        low, high = np.searchsorted(values, values - reach), np.searchsorted(values, values + reach)
        mass += np.round(totals[high] - totals[low], 6) / reach
    order = np.lexsort((np.abs(values - likely), -mass))[: PROPOSALS * PROPOSING_CALLS]
    order, peaks = order[mass[order] >= mass.max() / 2], list[float]()
    while len(order) and len(peaks) < PROPOSALS:
        peaks.append(median(values[low[order[0]] : high[order[0]]]))
        order = order[np.abs(values[order] - peaks[-1]) > width / 2]
    return peaks
