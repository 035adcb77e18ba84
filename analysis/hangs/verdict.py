"""Who is at fault in a hang: a pure function of what is known of each rank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ...common.formatting import rank_list
from ...formats.stall_report import Activity, Cause, Collective, RankState
from .calls import MESSAGES, SOME_MESSAGE, UNNAMED, CommCall
from .divergence import find_divergence
from .graph import Meeting, WaitGraph
from .snapshot import Snapshot

# No member can complete one of these before every other has taken part.
_NEEDS_EVERY_MEMBER = ("all", "reduce_scatter")


@dataclass(frozen=True)
class StallVerdict:
    cause: Cause
    culprits: tuple[RankState, ...]
    ranks: tuple[RankState, ...]
    reason: str = ""
    """Where no rank is named: what the evidence does show."""
    is_deadlock: bool = False
    """It cannot end by itself. A call that all have joined may just be a long transfer."""


def judge(snapshots: Sequence[Snapshot]) -> StallVerdict:
    """Blames the ranks that wait for no one. Ranks that wait for waiters are bystanders."""
    case = _Case(snapshots)
    return case.by_itself() or case.among_waiters()


class _Case:
    def __init__(self, snapshots: Sequence[Snapshot]) -> None:
        self._snapshots = {each.state.rank: each for each in snapshots}
        self._states = {rank: each.state for rank, each in self._snapshots.items()}
        self._graph = WaitGraph({r: s.calls for r, s in self._snapshots.items() if s.calls})
        self._overtaken: dict[int, CommCall] = {}
        self._settle_unseen_waits()

    def by_itself(self) -> StallVerdict | None:
        """Ranks that stand still, whatever the others do. The surest kind comes first."""
        stopped = self._stopped_devices()
        if stuck := [rank for rank in self._those("stuck") if rank not in stopped]:
            return self._blame("hang", dict.fromkeys(stuck) | stopped)
        if stopped:
            return self._blame("device", stopped)
        if silent := self._those("silent"):
            return self._blame("frozen", dict.fromkeys(silent))
        if left := self._those("left"):
            return self._blame("left", dict.fromkeys(left))
        # CUDA graphs and custom kernels wait unseen, so such a GPU may just wait for another.
        behind = self._devices_behind()
        if not behind or self._has_other_cause_than(behind):
            return None
        if len(behind) == 1:
            note = "its GPU has not finished its work, and is in no recorded collective"
            return self._blame("device", dict.fromkeys(behind, note))
        if self._those("busy", "moving"):
            return None
        reason = f"the GPUs of {rank_list(behind)} stand in work that the recorder does not show"
        return self._no_one("unknown", reason)

    def among_waiters(self) -> StallVerdict:
        meetings, waiting = self._graph.meetings, self._those("waiting")
        clashes = [each for each in meetings if each.is_mismatch]
        if stuck_in := self._overtaken | {r: c for each in clashes for r, c in each.inside.items()}:
            return self._untangle(stuck_in, is_proven=True)
        if whole := next((each for each in meetings if each.is_joined_by_all), None):
            return self._all_inside(whole)
        cycle = self._graph.in_cycles()
        if unheard := self._those("unwatched", "unreachable"):
            if ends := self._graph.awaited.intersection(unheard):
                return self._no_one("unknown", f"the waiting leads to {rank_list(ends)}")
            if not cycle:
                return self._no_one("unknown")
        if late := self._those("busy") or self._those("moving"):
            return self._blame("late", dict.fromkeys(late))
        stuck_in = {rank: self._call_of(rank) for rank in cycle or waiting}
        operations = {call.operation for call in stuck_in.values()}
        if cycle:
            return self._untangle(stuck_in, is_proven=True)
        if not all(self._snapshots[rank].is_certain for rank in waiting):
            return self._no_one("unknown", "no flight recorder shows which calls the GPUs are in")
        if len(operations) == 1 and not operations & {UNNAMED, *MESSAGES} and not meetings:
            return self._no_one("collective")
        may_meet = operations & {UNNAMED, SOME_MESSAGE} or operations >= {"send", "recv"}
        return self._untangle(stuck_in, is_proven=bool(operations) and not (may_meet or meetings))

    def _settle_unseen_waits(self) -> None:
        """A rank that may be waiting unseen is blamed only if no other rank can be the cause."""
        standing = self._those("stuck", "busy")
        has_rivals = len(standing) + len(self._those("silent", "left", "unreachable")) > 1
        for rank in standing if has_rivals else ():
            if not self._snapshots[rank].is_certain:
                waiting = replace(self._states[rank], activity="waiting")
                self._states[rank] = replace(waiting, collective=Collective(UNNAMED))

    def _stopped_devices(self) -> dict[int, str | None]:
        """Those that have not completed what their peers could not have completed without them."""
        failed = (rank for rank, each in self._snapshots.items() if each.device == "failed")
        stopped: dict[int, str | None] = dict.fromkeys(failed, "its GPU answers with an error")
        for rank, meetings in self._graph.will_wait_in.items():
            for meeting in meetings:
                if meeting.through and rank not in stopped and self._is_left_behind(rank, meeting):
                    call = meeting.call.as_collective()
                    stopped[rank] = (
                        f"its GPU has stopped while its host ran on: {rank_list(meeting.through)} "
                        f"completed {call}, and it has not"
                    )
        return stopped

    def _is_left_behind(self, rank: int, meeting: Meeting) -> bool:
        call, peer = meeting.inside.get(rank, meeting.call), next(iter(meeting.through))
        is_last = len(meeting.inside) == 1 and rank in meeting.inside and meeting.is_joined_by_all
        is_far_behind = any(meeting.through.values()) and call.operation.startswith(
            _NEEDS_EVERY_MEMBER
        )
        if call.backend == "gloo" or not (is_far_behind or meeting.is_joined_by_all):
            return False
        # With unequal sizes one side can complete, so that is ruled out first.
        history = self._snapshots[peer].history()
        theirs = [c for c in history if (c.channel, c.number) == (call.channel, call.number)]
        if theirs and not theirs[0].fits(call):
            self._overtaken |= {rank: call} | dict.fromkeys(meeting.through, theirs[0])
            return False
        return is_far_behind or (is_last and bool(theirs))

    def _devices_behind(self) -> set[int]:
        behind = {rank for rank, each in self._snapshots.items() if each.device == "behind"}
        for meeting in self._graph.meetings:
            if any(call.is_started for call in meeting.inside.values()):
                unstarted = (r for r in meeting.inside if not self._has_started_any(r))
                behind.update(unstarted)
        return behind

    def _has_started_any(self, rank: int) -> bool:
        calls = self._snapshots[rank].calls
        return calls is not None and any(call.is_started for call in calls.pending)

    def _has_other_cause_than(self, behind: set[int]) -> bool:
        records = filter(None, (self._snapshots[rank].calls for rank in behind))
        places = {(c.channel, c.number): (c.step, c.pause) for r in records for c in r.pending}

        def explains_it(meeting: Meeting) -> bool:
            for call in meeting.inside.values():
                # A rank that issues it in a later step than the others has skipped it.
                place = call.step, call.pause
                if call.number and places.get((call.channel, call.number), place) != place:
                    return True
            is_whole = meeting.is_mismatch or meeting.is_joined_by_all
            return is_whole and behind.isdisjoint(meeting.inside)

        return bool(self._overtaken) or any(map(explains_it, self._graph.meetings))

    def _all_inside(self, meeting: Meeting) -> StallVerdict:
        call = meeting.call
        if call.number is None:
            first, second = (
                sorted(meeting.inside)[:2] if len(meeting.inside) > 1 else [call.peer] * 2
            )
            reason = f"ranks {first} and {second} are in a send and its recv, and nothing arrives"
            return self._no_one("link", reason)
        is_everyone = len(meeting.inside) == len(self._states)
        reason = "" if is_everyone else f"every member has joined {call.as_collective()}"
        if call.backend != "gloo" and not call.is_started:
            reason = (
                f"every member has issued {call.as_collective()}, and only "
                "TORCH_NCCL_ENABLE_TIMING=1 would show whether each GPU has started it"
            )
        return self._no_one("collective", reason)

    def _untangle(self, stuck_in: Mapping[int, CommCall], is_proven: bool) -> StallVerdict:
        is_deadlock = is_proven and len(self._those("waiting")) == len(self._states)
        if found := find_divergence(stuck_in, self._snapshots):
            return replace(self._blame(found.cause, found.offences), is_deadlock=is_deadlock)
        if not is_proven:
            return self._no_one("unknown")
        if all(self._may_have_been_sent(call, rank) for rank, call in stuck_in.items()):
            reason = f"{rank_list(stuck_in)} wait for messages that may have been sent"
            return self._no_one("link", reason)
        reason = f"the calls of {rank_list(stuck_in)} do not match, and nothing shows who diverged"
        return replace(self._no_one("mismatch", reason), is_deadlock=is_deadlock)

    def _may_have_been_sent(self, call: CommCall, rank: int) -> bool:
        """NCCL completes a small send before it has arrived."""
        peer = self._snapshots.get(call.peer) if call.peer is not None else None
        is_recv = call.operation == "recv" and call.backend != "gloo"
        sent = ((each.operation, each.peer) for each in peer.history()) if peer and is_recv else ()
        return ("send", rank) in sent

    def _call_of(self, rank: int) -> CommCall:
        calls = self._snapshots[rank].calls
        if calls and calls.awaited:
            return calls.awaited[-1]
        # Without a recorder's entry, the history is just what the stack shows.
        history, seen = self._snapshots[rank].history(), self._states[rank].collective
        operation = seen.operation if seen else UNNAMED
        is_from_stack = history and history[-1].number is None
        return history[-1] if is_from_stack else CommCall(operation)

    def _those(self, *activities: Activity) -> list[int]:
        return [rank for rank, state in self._states.items() if state.activity in activities]

    def _blame(self, cause: Cause, offences: Mapping[int, str | None]) -> StallVerdict:
        for rank, offence in offences.items():
            self._states[rank] = replace(self._states[rank], offence=offence)
        culprits = tuple(self._states[rank] for rank in sorted(offences))
        return StallVerdict(cause, culprits, tuple(self._states.values()))

    def _no_one(self, cause: Cause, reason: str = "") -> StallVerdict:
        return StallVerdict(cause, (), tuple(self._states.values()), reason)
