"""What a window lacks, and what that does to its figures."""

import posixpath
from collections import defaultdict

import numpy as np

from ...common.formatting import micros, printable, rank_list
from ...common.grouping import group_by
from ..matching.match import Matching
from ..metrics.split import Split

MOST_TRACE_NOTES = 20


def window_notes(
    matching: Matching, split: Split, missing: list[int], inferred: list[str]
) -> list[str]:
    notes = []
    if missing:
        effect = "transfer is an upper bound, and waiting a lower bound"
        if not split.matched.any():
            effect = "communication time is only an upper bound on transfer"
        notes.append(f"no trace of {rank_list(missing)}: {effect}")
    if late := matching.late_starts:
        notes.append(
            f"the profiler started up to {micros(max(late.values()))} late on {rank_list(late)}: "
            "times are given as if all ranks had started together"
        )
    notes += [
        printable(
            f"the kernel {name[:100]} is inferred to be communication: call after call it starts "
            "apart on the ranks and ends together"
        )
        for name in inferred[:MOST_TRACE_NOTES]
    ]
    notes += _lost_steps(split) + _lost_calls(split) + _undecided(split)
    return notes + _clocks(matching) + _of_traces(split)


def _lost_steps(split: Split) -> list[str]:
    recorded = {
        rank: {step.number for step in summary.steps}
        for rank, summary in split.calls.summaries.items()
    }
    every: set[int] = set().union(*recorded.values())
    lacking = group_by(recorded, lambda rank: frozenset(every - recorded[rank]))
    lacking.pop(frozenset(), None)
    return [
        f"{rank_list(steps).replace('rank', 'step')} missing on {rank_list(ranks)}"
        for steps, ranks in list(lacking.items())[:MOST_TRACE_NOTES]
    ]


def _lost_calls(split: Split) -> list[str]:
    calls, notes = split.calls, []
    peer_absent = calls.paired & (calls.peer >= 0) & ~np.isin(calls.peer, list(calls.summaries))
    alone = ~split.matched & (split.expected[split.collective] > 1) & ~peer_absent
    if alone.any():
        notes.append(
            f"{alone.sum()} of {len(alone)} calls, on {rank_list(calls.rank[alone].tolist())}, "
            "matched none on another rank: they count as communication, not as transfer or waiting"
        )
    if split.partial.any():
        notes.append(
            f"events are missing on {rank_list(split.lacking())} for {split.partial.sum()} of "
            f"{(split.ranks > 1).sum()} matched collectives: their transfer is an upper bound"
        )
    return notes


def _undecided(split: Split) -> list[str]:
    calls = split.calls
    notes = [
        f"the calls of group {group.name} fit smaller groups in lockstep as well, so its bus "
        "bandwidth is unknown: DistProfiler records each call's group"
        for group in calls.groups
        if group.in_doubt
    ]
    if count := np.count_nonzero(calls.lingers):
        notes.append(
            f"{count} sends or receives took far too long, from a slow link or untraced work "
            "before wait(): their transfer is an upper bound"
        )
    if count := np.count_nonzero(calls.held & calls.receives & split.matched):
        notes.append(
            f"{count} messages had arrived before their irecv was waited for: their transfer is "
            "a lower bound, and their bandwidth unknown"
        )
    return notes


def _clocks(matching: Matching) -> list[str]:
    summaries = matching.calls.summaries
    first_on_host: dict[str, float] = {}
    for rank, offset in matching.offsets.items():
        if (host := summaries[rank].host) and offset is not None:
            gap = abs(offset - first_on_host.setdefault(host, offset))
            if gap > max(summaries[rank].duration, 1e6):
                return [
                    f"rank {rank} is {micros(gap)} apart from others on its host: this was taken "
                    "as a clock offset, but check that the traces come from one run"
                ]
    return []


def _of_traces(split: Split) -> list[str]:
    """The reader's notes, each said once for all the ranks that it concerns."""
    summaries, said = split.calls.summaries, defaultdict(list)
    for rank, summary in summaries.items():
        for note in dict.fromkeys([*summary.warnings, summary.unrecognised]):
            if note:
                said[note].append(rank)
    notes = []
    for note, ranks in list(said.items())[:MOST_TRACE_NOTES]:
        name = posixpath.basename(summaries[ranks[0]].path) if len(ranks) == 1 else ""
        notes.append(printable(f"{rank_list(ranks)}{f' ({name})' if name else ''}: {note}"))
    if len(said) > MOST_TRACE_NOTES:
        notes.append(f"and {len(said) - MOST_TRACE_NOTES} more notes on single traces")
    return notes
