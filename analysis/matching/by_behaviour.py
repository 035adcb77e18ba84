"""Recognise a collective by what it does: its kernels start apart and end together.

Compute takes its own time wherever it starts, so a lag at its start is still there at its end.
In a collective the early rank waits, and the lag is gone. Compute in lockstep has no lag to lose.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ..arrays import median
from ..call_table import UNKNOWN, Call, CallTable
from ..intervals import Flags, Floats, Intervals, join, subtract
from ..readers.kineto.names import operation_in
from ..readers.kineto.timeline import LONGEST_NAME
from ..summary import LEAST_TELLING_KERNELS, RankSummary

LEAST_LAG_US = 5.0  # The kernels of one collective can end this far apart,
MOST_END_GAP = 0.25  # and further by this share of the shorter one.
LEAST_ENDING_TOGETHER = 0.8  # The share of the calls that must end so.
MOST_LAG_LEFT = 0.15  # The share of the lags at the starts that may be left at the ends.
LEAST_VARYING = 0.2  # The share of the waits that must differ clearly from the one before.
# For a lag that never changes, only the hosts' clocks tell a wait from a slower device.
MOST_STEADY_LAG_LEFT = 0.05
LEAST_STEADY_WAIT = 0.5  # As a share of the shorter kernel.
EQUAL_LENGTHS = 0.05  # Kernels whose lengths differ by this share do not wait for each other.
ALL_PAIRS_UP_TO = 8


class _Kernels(NamedTuple):
    """One rank's calls of one kernel."""

    summary: RankSummary
    times: Intervals
    collective_ends: Floats

    def unhindered(self) -> Flags:
        """A kernel in which a collective ends may have been held up by that, and end with it."""
        known, (starts, ends) = self.collective_ends, self.times.T
        return np.asarray(np.searchsorted(known, starts, "right") == np.searchsorted(known, ends))


def with_inferred_collectives(
    summaries: Sequence[RankSummary],
) -> tuple[Sequence[RankSummary], list[str]]:
    """The summaries with such kernels moved from compute to communication, and their names."""
    names = list(dict.fromkeys(name for each in summaries for name in each.unfamiliar_kernels))
    if not names or len(summaries) < 2:
        return summaries, []
    known = [each.collectives.extents() for each in summaries]
    suspects = _acting_as_collectives(names, summaries, known)
    # A kernel that is launched early, and waits for one of these, ends together as well.
    known = [
        np.concatenate([own, *(each.unfamiliar_kernels.get(name, own[:0]) for name in suspects)])
        for each, own in zip(summaries, known, strict=True)
    ]
    inferred = _acting_as_collectives(suspects, summaries, known)
    return [_as_collectives(each, inferred) for each in summaries], inferred


def _acting_as_collectives(
    names: list[str], summaries: Sequence[RankSummary], known: list[Intervals]
) -> list[str]:
    ends = [np.sort(each[:, 1]) for each in known]

    def acts_as_one(name: str) -> bool:
        ranks = [
            _Kernels(each, each.unfamiliar_kernels[name], own)
            for each, own in zip(summaries, ends, strict=True)
            if name in each.unfamiliar_kernels
        ]
        return any(_wait_for_each_other(*pair) for pair in _pairs(ranks))

    return list(filter(acts_as_one, names))


def _pairs(ranks: list[_Kernels]) -> Iterator[tuple[_Kernels, _Kernels]]:
    """The rank that spends least time in a collective is the one that the others wait for."""
    last = int(np.argmin([_lengths(each.times).mean() for each in ranks]))
    for at, other in enumerate(ranks):
        # The members of a group lie a power of two apart in nearly every job.
        distance = abs(at - last)
        if distance and (len(ranks) <= ALL_PAIRS_UP_TO or distance & (distance - 1) == 0):
            yield ranks[last], other


def _wait_for_each_other(first: _Kernels, second: _Kernels) -> bool:
    ours = first.times
    theirs = second.times + (second.summary.origin_ns - first.summary.origin_ns) / 1000
    free = first.unhindered(), second.unhindered()
    # Traces can begin and end with different calls. They are lined up by either end, or by time.
    by_clock = np.searchsorted(theirs[:, 1], ours[:, 1] - LEAST_LAG_US) - np.arange(len(ours))
    by_count, waiting = {0, len(theirs) - len(ours)}, False
    for ahead in {*by_count, int(median(by_clock.astype(float)))}:
        rows = np.arange(max(-ahead, 0), min(len(ours), len(theirs) - ahead))
        rows = rows[free[0][rows] & free[1][rows + ahead]]
        if len(rows) < LEAST_TELLING_KERNELS:
            continue
        lags = theirs[rows + ahead] - ours[rows]
        shorter = np.minimum(_lengths(ours[rows]), _lengths(theirs[rows + ahead]))
        if ahead not in by_count and not _end_together(lags, shorter):
            continue  # The clocks differ.
        if np.abs(_lengths(lags)).sum() <= EQUAL_LENGTHS * shorter.sum() and len(by_count) > 1:
            return False  # This is how they line up, and any other way would compare unlike calls.
        waiting = waiting or _lose_their_lag(lags, shorter)
    return waiting


def _lengths(times: Floats) -> Floats:
    return times[:, 1] - times[:, 0]


def _lose_their_lag(lags: Floats, shorter: Floats) -> bool:
    least = LEAST_LAG_US + LEAST_STEADY_WAIT * shorter
    if _end_together(lags, shorter) and _vanishes(lags, MOST_STEADY_LAG_LEFT, least, 0):
        return True
    # Changes from one call to the next need no common clock, and no clock that keeps its pace.
    changes = np.diff(lags, axis=0)
    # The waits themselves must vary: a call that is always slower by as much looks like a clock.
    waits = np.abs(_lengths(lags)) >= LEAST_LAG_US + np.abs(changes[:, 1]).mean() / MOST_LAG_LEFT
    return _end_together(changes, shorter[1:]) and _vanishes(
        np.diff(lags[waits], axis=0), MOST_LAG_LEFT, LEAST_LAG_US, LEAST_VARYING
    )


def _end_together(lags: Floats, shorter: Floats) -> bool:
    together = np.abs(lags[:, 1]) <= LEAST_LAG_US + MOST_END_GAP * shorter
    return bool(together.mean() >= LEAST_ENDING_TOGETHER)


def _vanishes(lags: Floats, share: float, least: Floats | float, of_calls: float) -> bool:
    """Whether lags at the start are gone at the end: in all, and in enough single calls."""
    at_start, at_end = np.abs(lags).T
    telling = at_start >= least + at_end / share
    enough = np.count_nonzero(telling) >= max(LEAST_TELLING_KERNELS - 1, of_calls * len(lags))
    return bool(enough and at_end.sum() <= share * at_start.sum())


def _as_collectives(summary: RankSummary, names: list[str]) -> RankSummary:
    kernels = dict(summary.unfamiliar_kernels)
    moved = {name: kernels.pop(name) for name in names if name in kernels}
    if not moved:
        return summary
    steps = sorted(summary.steps, key=lambda step: step.start)
    numbers = np.array([UNKNOWN, *(step.number for step in steps)])
    tables = [summary.collectives]
    for name, times in moved.items():
        kind = Call(operation_in(name), 0.0, 0.0, backend="inferred", lane=name)
        tables.append(CallTable.timed([kind], np.zeros(len(times), np.int64), *times.T))
        places = np.searchsorted([step.start for step in steps], times[:, 0], "right")
        tables[-1].rows["step"] = numbers[places]
    calls = CallTable.joined(tables)
    # The known calls keep their order of issue.
    in_line = np.concatenate([np.maximum.accumulate(each.rows["start"]) for each in tables])
    shortened = {name[:LONGEST_NAME] for name in moved}
    rest = subtract(summary.compute, join(*moved.values()))
    return replace(
        summary,
        collectives=calls.take(np.argsort(in_line, kind="stable")),
        compute=join(rest, summary.compute_beside_those, *kernels.values()),
        spans=[span for span in summary.spans if span.name not in shortened],
        unrecognised=None,
    )
