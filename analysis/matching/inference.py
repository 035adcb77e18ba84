"""Infer the group of calls that name none, from which ranks ran them at the same time."""

import math
from collections import Counter
from itertools import accumulate

import numpy as np

from ..arrays import labels, split_by, spread
from ..intervals import Flags, Floats, Ints
from .calls import FAR_APART_US, HOST_JITTER_US, UNKNOWN, Calls
from .clocks import THREADS_PER_GROUP, ends_worse, lane_order
from .groups import Groups

SAMPLED_PEERS = 8
# A collective of a large group also fits each subgroup, so the larger wins unless it fits worse.
SIZE_BONUS = 0.15
CLOSENESS_BONUS = 0.02
LEAST_TELLING_CALLS = 4  # A busy host can part the ends of fewer calls in the same way by chance.


def infer_groups(calls: Calls, groups: Groups) -> None:
    """Give every call a group. The calls must be on a common clock."""
    unnamed = calls.group == UNKNOWN
    key = labels(calls.operation, calls.shared_size, calls.on_host)
    undecided, undeclared = {}, np.zeros_like(unnamed)
    for rank, rows in calls.of_rank.items():
        rows = rows[unnamed[rows] & ~calls.paired[rows]]
        choices = groups.choices(rank)
        if len(set(choices)) > 1 and len(rows):
            undecided[rank] = rows
        elif choices:
            calls.group[rows] = choices[0]
        else:
            undeclared[rows] = True
    if undecided:
        vote = _Vote(calls, groups, key)
        for _ in range(2):  # In the second round, each rank knows the later ranks' choices.
            for rank, rows in undecided.items():
                vote.decide(rank, rows)
        _reunite(calls, np.concatenate(list(undecided.values())), key)
        for rows in split_by(calls.all[unnamed & (calls.group >= 0)], calls.group):
            calls.groups[calls.group[rows[0]]].in_doubt = bool(
                (vote.doubts[rows] == calls.group[rows]).all()
            )
    if len(calls.summaries) > 2:
        on_device = undeclared & calls.synchronous & ~calls.on_host
        for rows in split_by(calls.all[on_device], key):
            _discover_groups(calls, groups, rows, key)
    calls.group[calls.group == UNKNOWN] = groups.world
    for group in set(calls.group[unnamed].tolist()):
        calls.groups[group].inferred = True


class _Vote:
    """Chooses among the groups that a rank's trace declares."""

    def __init__(self, calls: Calls, groups: Groups, key: Ints) -> None:
        self._calls, self._groups, self._key = calls, groups, key
        self._sizes = np.array([len(group.ranks) for group in calls.groups] + [2**62])
        self._key_in_step = labels(key, calls.step)
        self._counts = {
            rank: Counter(self._key_in_step[rows].tolist()) for rank, rows in calls.of_rank.items()
        }
        self.doubts = np.full(len(calls.all), UNKNOWN)  # The group, where a smaller one fits too.
        traced = {rank for rank, rows in calls.of_rank.items() if len(rows)}
        members = ([rank for rank in group.ranks if rank in traced] for group in calls.groups)
        self._sampled = [spread(np.array(each), SAMPLED_PEERS).tolist() for each in members]

    def decide(self, rank: int, rows: Ints) -> None:
        calls, choices = self._calls, self._groups.choices(rank)
        fits = [self._fit(rank, rows, group) for group in choices]
        fit, gaps, least = (np.array(each) for each in zip(*fits, strict=True))
        lanes = set(calls.lane[rows].tolist())
        threads = bool(calls.on_host[rows].all()) and len(lanes) > THREADS_PER_GROUP
        # A thread serves one group. A stream may serve many, so there the kind of call counts too.
        columns = [calls.lane] if threads else [self._key, np.where(calls.on_host, 0, calls.lane)]
        parts = split_by(np.arange(len(rows)), *(column[rows] for column in columns))
        parts.sort(key=lambda part: lane_order(calls, calls.lane[rows[part[0]]]))
        scores = np.array([fit[:, part].mean(axis=1) for part in parts])
        chosen = scores.argmax(axis=1)
        if threads and len(parts) <= THREADS_PER_GROUP * len(choices):
            ordered = _best_in_order(np.repeat(scores, THREADS_PER_GROUP, axis=1))
            ordered //= THREADS_PER_GROUP
            loss = scores.max(axis=1) - scores[np.arange(len(parts)), ordered]
            # Thread ids can wrap around, so their order counts only if the calls fit it well.
            if loss @ [len(part) for part in parts] < 0.25 * len(rows):
                chosen = ordered
        # Subgroups in lockstep fit their parent too, unless each group's threads are seen.
        seen = math.ceil(len(lanes) / THREADS_PER_GROUP)
        open_to_doubt = calls.on_host[rows].all() and seen < len(choices)
        for part, choice in zip(parts, chosen, strict=True):
            for other in range(len(choices)) if open_to_doubt else ():
                parent, child = (calls.groups[choices[each]] for each in (choice, other))
                # A subgroup whose ranks all waited was waiting for somebody outside it.
                waited = least[other, part] > 2 * least[choice, part] + HOST_JITTER_US
                inside = set(child.ranks) < set(parent.ranks) and calls.synchronous[rows[part[0]]]
                if inside and fit[other, part].mean() >= 1 and not waited.any():
                    telling = len(part) >= LEAST_TELLING_CALLS
                    if telling and ends_worse(gaps[choice, part], gaps[other, part]):
                        choice = other
                    else:
                        self.doubts[rows[part]] = choices[choice]
            calls.group[rows[part]] = choices[choice]

    def _fit(self, rank: int, rows: Ints, group: int) -> tuple[Floats, Floats, Floats]:
        """For each call, about 1 if no member of the group contradicts it, else about 0.

        Also how far from it the members' calls end on average, and the shortest of them all.
        """
        calls, size = self._calls, self._sizes[group]
        peers = [each for each in self._sampled[group] if each != rank]
        fits, closeness = np.ones(len(rows), dtype=np.bool_), np.zeros(len(rows))
        gaps, least = np.zeros(len(rows)), calls.duration[rows]
        own_counts, kinds = self._counts[rank], self._key_in_step[rows].tolist()
        for peer in peers:
            near, alike = calls.neighbours(rows, calls.of_rank[peer], self._key, 2)
            met = alike & (self._run_together(rows[:, None], near) | calls.rooted[rows, None])
            met &= (calls.group[near] == group) | (self._sizes[calls.group[near]] >= size)
            # A peer that makes such calls, but fewer in this step, may have lost the event.
            lost = np.array([self._counts[peer][kind] < own_counts[kind] for kind in kinds])
            fits &= met.any(axis=1) | (lost & alike.any(axis=1))
            closeness += (met * calls.closeness(rows[:, None], near)).max(axis=1) / len(peers)
            apart = np.where(met, calls.end_gap(rows[:, None], near), FAR_APART_US)
            gaps += apart.min(axis=1) / len(peers)
            nearest = near[np.arange(len(rows)), apart.argmin(axis=1)]
            least = np.minimum(least, np.where(met.any(axis=1), calls.duration[nearest], np.inf))
        if not peers:  # No other member has a trace, so the group is neither likely nor unlikely.
            return np.full(len(rows), 0.5), gaps, least
        bonus = SIZE_BONUS * np.log(size) / np.log(calls.world_size + 1)
        return fits + bonus + CLOSENESS_BONUS * closeness, gaps, least

    def _run_together(self, first: Ints, second: Ints) -> Flags:
        """A long wait overlaps the calls of other groups too, but does not end with them."""
        calls = self._calls
        shorter = np.minimum(calls.duration[first], calls.duration[second])
        return calls.meet(first, second) & (calls.end_gap(first, second) <= FAR_APART_US + shorter)


def _reunite(calls: Calls, voted: Ints, key: Ints) -> None:
    """Each rank votes alone, so their choices can leave a call in a group that nobody else chose.

    Calls that ran at one moment on all ranks of a group, and are divided so, belong to that group.
    """
    traced = {rank for rank, rows in calls.of_rank.items() if len(rows)}
    members = [[rank for rank in group.ranks if rank in traced] for group in calls.groups]
    sizes = np.array(list(map(len, members)))
    unnamed = calls.all[~calls.named & calls.synchronous & np.isin(key, key[voted])]
    for rows in split_by(unnamed, key):
        by_rank = {int(calls.rank[own[0]]): own for own in split_by(rows, calls.rank)}
        for group in np.argsort(sizes, kind="stable").tolist():
            counts = {len(by_rank.get(rank, ())) for rank in calls.groups[group].ranks}
            # A member without a trace has no calls, and may be the one that a lone call waited for.
            if sizes[group] < 3 or len(counts) > 1 or 0 in counts:
                continue
            table = np.array([by_rank[rank] for rank in members[group]])
            at_once = calls.start[table].max(axis=0) <= calls.end[table].min(axis=0)
            chosen, ranks = calls.group[table], set(members[group])
            inside = [each for each in set(chosen.flat) if ranks.issuperset(members[each])]
            choosers = labels(chosen.ravel(), np.indices(table.shape)[1].ravel())
            whole = np.bincount(choosers)[choosers].reshape(table.shape) == sizes[chosen]
            divided = at_once & np.isin(chosen, inside).all(axis=0) & ~whole.all(axis=0)
            calls.group[table[:, divided]] = group


def _best_in_order(scores: Floats) -> Ints:
    """Give each row a later column than the row before, for the greatest total score."""
    paths: list[tuple[float, list[int]]] = [(0.0, [])] * scores.shape[1]
    for row in scores.tolist():
        extended = [(total + row[at], [*path, at]) for at, (total, path) in enumerate(paths)]
        paths = [(-np.inf, []), *accumulate(extended, max)]
        best = paths.pop()
    return np.array(best[1], dtype=np.int64)


def _discover_groups(calls: Calls, groups: Groups, rows: Ints, key: Ints) -> None:
    """Where no trace lists its groups: ranks whose kernels of one kind end together are one."""
    streams = split_by(rows, calls.rank, calls.lane)
    most = max(map(len, streams))
    # Two long waits can end close together by chance, so streams that wait least go first.
    streams.sort(key=lambda stream: (len(stream) < most / 2, calls.duration[stream].mean()))
    leaders = streams[0]  # The calls of each cluster's first stream.
    cluster_of = dict.fromkeys(leaders.tolist(), 0)
    clusters = [[streams[0]]]
    for stream in streams[1:]:
        near, alike = calls.neighbours(stream, leaders, key, min(len(clusters), 8))
        alike &= calls.end_together(stream[:, None], near)
        closeness = calls.closeness(stream[:, None], near)[alike].tolist()
        votes: dict[int, list[float]] = {}
        for row, value in zip(near[alike].tolist(), closeness, strict=True):
            votes.setdefault(cluster_of[row], []).append(value)
        best = max(votes, key=lambda each: sum(votes[each]), default=None)
        if best is not None and len(votes[best]) > len(stream) / 2:
            clusters[best].append(stream)
        else:
            cluster_of.update(dict.fromkeys(stream.tolist(), len(clusters)))
            clusters.append([stream])
            leaders = np.append(leaders, stream)
    members = [{int(calls.rank[stream[0]]) for stream in cluster} for cluster in clusters]
    found = [index for index, ranks in enumerate(members) if len(ranks) > 1]
    if len(found) == 1:
        # One set of ranks is the world with events lost, unless others never make this call.
        absent = len(calls.summaries) - len(set().union(*members))
        if absent < 2 or len(clusters[found[0]][-1]) < 2:
            return
    for index in found:
        if len(members[index]) < len(calls.summaries):
            group = groups.of_ranks(tuple(sorted(members[index])))
            calls.group[np.concatenate(clusters[index])] = group
