"""Replay a window in which some ranks lose time that was not the job's own.

Each rank works as long as it did, and each collective begins when its last rank is there.
"""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ..arrays import least_by, split_by
from ..intervals import Floats, Intervals, Ints, covered, union
from ..summary import RankSummary
from .calls import Calls


class Moves(NamedTuple):
    """What to add to a rank's times before its first meeting with others, and after each."""

    meetings: Floats
    moves: Floats


class Replay(NamedTuple):
    """The calls' new times, and how the rest of each rank's trace follows them."""

    start: Floats
    end: Floats
    ranks: dict[int, Moves]


def replay(
    calls: Calls, collective: Ints, late: dict[int, float], gaps: dict[int, Intervals]
) -> Replay:
    """Ranks begin earlier by `late`, and their `gaps` take no time. All is on the common clock."""
    matched = np.bincount(collective)[collective] > 1
    # From the moment at which its last rank arrives, a collective's ranks move together.
    full = calls.start[least_by(collective, -calls.start)][collective]
    meets = matched & (calls.synchronous | calls.receives | (calls.end >= full))
    # `moves` has a place for the time after each call, and one for each rank's beginning.
    moves = np.append(np.zeros(len(full)), [-late.get(rank, 0.0) for rank in calls.of_rank])
    before, turns = calls.all.copy(), {}
    times = np.array([calls.start, full, calls.end])
    for place, (rank, rows) in enumerate(calls.of_rank.items(), len(full)):
        met = rows[meets[rows]]
        turns[rank] = np.append(place, met[np.argsort(full[met])])
        before[rows] = turns[rank][np.searchsorted(full[turns[rank][1:]], calls.start[rows])]
        if rank in gaps:
            times[:, rows] = closed(gaps[rank], times[:, rows])
    start, meeting, end = times
    for rows in split_by(calls.all[matched], full, collective):
        moves[rows] = (start[rows] + moves[before[rows]]).max() - meeting[rows]
    start = start + moves[before]
    end = np.maximum(end + moves[np.where(meets, calls.all, before)], start)
    ranks = {rank: Moves(meeting[turn[1:]], moves[turn]) for rank, turn in turns.items()}
    return Replay(start, end, ranks)


def closed(gaps: Intervals, times: Floats) -> Floats:
    """The times as they would be if the gaps had taken none."""
    flat = times.ravel()
    return times - covered(gaps, np.full(len(flat), -np.inf), flat).reshape(times.shape)


def moved(summary: RankSummary, meetings: Floats, moves: Floats) -> RankSummary:
    """The arguments are those of `Moves`, on the summary's own clock."""
    # What happened during a wait that has shrunk still happens before the wait ends.
    limits = np.minimum.accumulate(np.append(meetings + moves[1:], np.inf)[::-1])[::-1]

    def move(pairs: Floats) -> Floats:
        at = np.searchsorted(meetings, pairs)
        return np.asarray(np.maximum.accumulate(np.minimum(pairs + moves[at], limits[at]), axis=1))

    # What can hold a wait stretches and shrinks with it, but compute keeps its length.
    compute = summary.compute + moves[np.searchsorted(meetings, summary.compute[:, :1])]
    return replace(summary.retimed(move), compute=union(*compute.T))
