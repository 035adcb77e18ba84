"""Who is at fault in a stall: a pure function of what the ranks said."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...formats.stall_report import Activity, Cause, Collective, RankState
from ..ranks.backend import UNNAMED
from ..steps.phases import CHECKPOINT, STEP_PHASES
from .snapshot import Snapshot

# A rank that does not wait holds up those that do. The surest kind of such a rank comes first.
_SUSPECTS: tuple[tuple[Activity, Cause], ...] = (
    ("stuck", "hang"),
    ("silent", "frozen"),
    ("left", "left"),
)
_SAME_SIZE_ON_ALL_RANKS = ("all_reduce", "broadcast", "reduce")


@dataclass(frozen=True)
class StallVerdict:
    cause: Cause
    culprits: tuple[RankState, ...]
    ranks: tuple[RankState, ...]


def judge(snapshots: Sequence[Snapshot]) -> StallVerdict:
    ranks = _with_unseen_waits(snapshots)
    cause, culprits = _blame(ranks)
    return StallVerdict(cause, tuple(culprits), tuple(ranks))


def is_deadlock(verdict: StallVerdict) -> bool:
    """Whether every rank waits for another. A matched call may just be a long transfer."""
    if any(rank.activity != "waiting" for rank in verdict.ranks):
        return False
    operations = {rank.collective.operation for rank in verdict.ranks if rank.collective}
    if {"send", "recv"} <= operations or UNNAMED in operations:
        return False
    return verdict.cause in ("mismatch", "left") or operations in ({"send"}, {"recv"})


def by_collective(ranks: Sequence[RankState]) -> list[list[RankState]]:
    """The waiting ranks, gathered by what they wait in, the largest party first."""
    parties: dict[object, list[RankState]] = defaultdict(list)
    for rank in ranks:
        if rank.activity == "waiting" and (call := rank.collective):
            sizes = call.sizes if call.operation in _SAME_SIZE_ON_ALL_RANKS else ()
            parties[call.group, call.operation, call.number, sizes].append(rank)
    return sorted(parties.values(), key=len, reverse=True)


def _blame(ranks: Sequence[RankState]) -> tuple[Cause, Sequence[RankState]]:
    def those(*activities: Activity) -> list[RankState]:
        return [rank for rank in ranks if rank.activity in activities]

    for activity, cause in _SUSPECTS:
        if suspects := those(activity):
            return cause, suspects
    parties = by_collective(ranks)
    if any(_is_whole_group(party) for party in parties):
        return "collective", ()
    if not parties or those("unwatched", "unreachable"):
        return "unknown", ()
    if late := those("busy") or those("moving"):
        return "late", late
    if len(parties) == 1:
        return "collective", ()
    return _odd_ones_out(parties)


def _is_whole_group(party: list[RankState]) -> bool:
    return party[0].collective is not None and party[0].collective.group_size == len(party)


def _odd_ones_out(parties: list[list[RankState]]) -> tuple[Cause, Sequence[RankState]]:
    """Every rank waits, but not in the same collective."""
    waiting = sorted((rank for party in parties for rank in party), key=lambda rank: rank.rank)
    outside = [rank for rank in waiting if not str(rank.phase).startswith(STEP_PHASES)]
    if 0 < len(outside) < len(waiting):
        # A save that only some ranks make can come from anywhere in the loop.
        saving = all(rank.phase == CHECKPOINT for rank in outside)
        return "mismatch" if saving else "left", outside
    novel = [rank for rank in waiting if rank.collective and rank.collective.seen_before is False]
    if 0 < len(novel) <= len(waiting) / 2:
        return "mismatch", novel
    if len(parties[0]) > len(parties[1]):
        majority = {rank.rank for rank in parties[0]}
        return "mismatch", [rank for rank in waiting if rank.rank not in majority]
    return "mismatch", waiting


def _with_unseen_waits(snapshots: Sequence[Snapshot]) -> list[RankState]:
    """Without a flight recorder, a rank that has issued more collectives than another waits."""
    states = [snapshot.state for snapshot in snapshots]
    numbers = [each.collective.number for each in states if each.collective]
    fewest = min((number for number in numbers if number is not None), default=0)
    absent = any(state.activity in ("silent", "left", "unreachable") for state in states)

    def settled(snapshot: Snapshot) -> RankState:
        state, call = snapshot.state, snapshot.state.collective
        if snapshot.wait_is_certain or state.activity not in ("stuck", "busy") or call is None:
            return state
        if not absent and (call.number or 0) <= fewest:
            return state
        return replace(state, activity="waiting", collective=Collective(UNNAMED, call.number))

    return [settled(snapshot) for snapshot in snapshots]
