"""From the summaries of one window to its collectives, on one clock."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..arrays import labels, least_by, split_by
from ..intervals import Ints
from ..summary import RankSummary
from .align import align_by_order, align_by_time
from .calls import UNKNOWN, Calls
from .clocks import Clocks
from .groups import Groups, drop_false_sequences, resolve_peers
from .inference import infer_groups
from .late_start import start_together
from .left_out import close_gaps
from .leftovers import join_leftovers
from .messages import keep_to_the_message, match_messages


@dataclass
class Matching:
    calls: Calls  # With times since the window began.
    collective: Ints  # For each call, a number from 0 that it shares with its counterparts.
    shifts: dict[int, float]  # Add to a time of the rank's summary.
    offsets: dict[int, float | None]
    late_starts: dict[int, float]  # What was taken out for profilers that started late.


def match(summaries: Sequence[RankSummary]) -> Matching:
    calls = Calls(summaries)
    groups = Groups(calls)
    drop_false_sequences(calls)
    resolve_peers(calls, groups)
    clocks = Clocks(calls, groups)
    earliest = min(clocks.shifts.values())
    shifts = {rank: shift - earliest for rank, shift in clocks.shifts.items()}
    for rank, rows in calls.of_rank.items():
        calls.start[rows] += shifts[rank]
        calls.end[rows] += shifts[rank]
    infer_groups(calls, groups)
    groups.complete_sizes()

    leader = calls.all.copy()
    # The duration of a call that the trace's end cut short says nothing.
    numbered = calls.all[calls.finished & (calls.sequence >= 0)]
    numbers = labels(calls.group[numbered], calls.sequence[numbered])
    leader[numbered] = numbered[least_by(numbers, calls.start[numbered])][numbers]

    unnumbered = calls.finished & (calls.sequence == UNKNOWN)
    kind = (groups.distinct(unnumbered), calls.operation, calls.shared_size, calls.on_host)
    for rows in split_by(calls.all[unnumbered & ~calls.paired], *kind):
        align = align_by_order if calls.rooted[rows[0]] else align_by_time
        align(calls, split_by(rows, calls.rank), leader)

    match_messages(calls, leader)
    join_leftovers(calls, leader)
    collective = labels(leader)
    keep_to_the_message(calls, collective)
    close_gaps(calls, collective, shifts)
    late_starts = start_together(calls, collective, shifts)
    return Matching(calls, collective, shifts, clocks.offsets, late_starts)
