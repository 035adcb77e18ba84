"""Takes validation, checkpoints and sections out of a window, as if they had taken no time.

The ranks that waited for another's checkpoint lose that wait too.
"""

from functools import partial

from msgspec.structs import replace

from ..intervals import Intervals, Ints, join, length, no_intervals, subtract
from ..summary import RankSummary
from .calls import Calls
from .replay import closed, moved, replay


def close_gaps(calls: Calls, collective: Ints, shifts: dict[int, float]) -> None:
    """Move the calls and the summaries in place."""
    if not any(len(each.left_out) for each in calls.summaries.values()):
        return
    gaps = {rank: _gaps(summary) for rank, summary in calls.summaries.items()}
    played = replay(calls, collective, {}, {rank: gaps[rank] + shifts[rank] for rank in gaps})
    calls.start, calls.end, calls.duration = played.start, played.end, played.end - played.start
    for rank, (meetings, moves) in played.ranks.items():
        summary, close = calls.summaries[rank], partial(closed, gaps[rank])
        shorter = replace(
            summary.retimed(close),
            duration=summary.duration - length(gaps[rank]) + float(moves[-1]),
            compute=join(close(summary.compute)),
            left_out=no_intervals(),
        )
        calls.summaries[rank] = moved(shorter, meetings - shifts[rank], moves)


def _gaps(summary: RankSummary) -> Intervals:
    if summary.compute_source != "kernels":
        return summary.left_out
    # A GPU is still at the step's work when its host has turned to something else.
    return subtract(summary.left_out, join(summary.compute, summary.collectives.extents()))
