"""Who waits for whom: each unfinished call, and where its other ranks stand."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from .calls import CallRecord, CommCall, GroupProgress, ranks_of

_MOST_CALLS_AHEAD = 1_024  # A launch queue holds no more.


@dataclass(eq=False)
class Meeting:
    """One collective, or one send with its recv."""

    call: CommCall
    has_all_members: bool = True  # False where the group's members are not known.
    inside: dict[int, CommCall] = field(default_factory=dict)
    queued: list[int] = field(default_factory=list)  # Issued, but behind another unfinished call.
    absent: list[int] = field(default_factory=list)  # Not issued, or nothing is known.
    through: dict[int, int] = field(default_factory=dict)  # How many later ones it has completed.

    @property
    def is_mismatch(self) -> bool:
        return not all(call.fits(self.call) for call in self.inside.values())

    @property
    def is_joined_by_all(self) -> bool:
        return self.has_all_members and not (self.queued or self.absent or self.is_mismatch)


class WaitGraph:
    def __init__(self, records: Mapping[int, CallRecord]) -> None:
        self._records = records
        self._meetings: dict[Hashable, Meeting] = {}
        self.waits_in: dict[int, list[Meeting]] = {}
        """For each rank with an unfinished call: the meetings that hold it up."""
        self.will_wait_in: dict[int, list[Meeting]] = {}
        """The same, with those that are queued behind them."""
        self._with_messages = {
            call.group for record in records.values() for call in record.pending if not call.number
        }
        for rank, record in records.items():
            if own := [call for call in record.pending if not call.is_aside]:
                meetings = self.will_wait_in[rank] = [self._meeting(rank, call) for call in own]
                self.waits_in[rank] = [m for m, c in zip(meetings, own, strict=True) if c.is_first]

    @property
    def meetings(self) -> list[Meeting]:
        """Those that hold some rank up."""
        return list(dict.fromkeys(each for own in self.waits_in.values() for each in own))

    @property
    def awaited(self) -> set[int]:
        """The ranks without which some call cannot end."""
        return {rank for each in self._meetings.values() for rank in (*each.absent, *each.queued)}

    def in_cycles(self) -> list[int]:
        """What is left once those who wait for no one, and those for whom none waits, are gone."""
        edges: dict[object, list[object]] = {r: list(own) for r, own in self.waits_in.items()}
        edges |= {each: [*each.absent, *each.queued] for each in self.meetings}
        for _ in range(2):
            edges = _turned(_without_sources(edges))
        return sorted(node for node in edges if isinstance(node, int))

    def _meeting(self, rank: int, call: CommCall) -> Meeting:
        if call.number is None:
            ends = (rank, call.peer) if call.operation == "send" else (call.peer, rank)
            key: Hashable = call.channel, ends
        else:  # Groups that were split off together can share a name.
            members = self._records[rank].groups.get(call.channel, GroupProgress()).members
            key = call.channel, call.number, members
        if key not in self._meetings:
            meeting = self._meetings[key] = Meeting(call)
            (self._pair if call.number is None else self._gather)(rank, meeting)
            meeting.call = next(iter(meeting.inside.values()), call)
        return self._meetings[key]

    def _pair(self, rank: int, meeting: Meeting) -> None:
        call = meeting.call
        meeting.inside |= {rank: call} if call.is_first else {}
        meeting.queued += [] if call.is_first else [rank]
        if call.peer is None:
            meeting.has_all_members = False
            return
        answers = (
            each
            for each in self._records.get(call.peer, CallRecord()).pending
            if (each.channel, each.peer) == (call.channel, rank)
            and each.operation != call.operation
        )
        if (answer := next(answers, None)) is None:
            meeting.absent.append(call.peer)
        elif answer.is_first:
            meeting.inside[call.peer] = answer
        else:
            meeting.queued.append(call.peer)

    def _gather(self, rank: int, meeting: Meeting) -> None:
        channel, number = meeting.call.channel, meeting.call.number or 0
        members = ranks_of(self._records[rank].groups.get(channel, GroupProgress()).members)
        if not members:
            meeting.has_all_members = False
            members = tuple(r for r, record in self._records.items() if channel in record.groups)
        for member in members:
            record = self._records.get(member, CallRecord())
            own = [c for c in record.pending if c.number == number and c.channel == channel]
            progress = record.groups.get(channel) or self._guessed(record, meeting.call)
            if own and (own[0].is_first or own[0].is_aside):
                meeting.inside[member] = own[0]
            elif progress.completed >= number:
                meeting.through[member] = progress.completed - number
            else:
                (meeting.queued if progress.issued >= number else meeting.absent).append(member)

    def _guessed(self, record: CallRecord, call: CommCall) -> GroupProgress:
        """From the status alone, whose number may be a message's, or another backend's."""
        progress = record.groups.get(f"?:{call.group}", GroupProgress())
        is_near = progress.completed - (call.number or 0) < _MOST_CALLS_AHEAD
        is_sound = is_near and call.backend != "gloo" and call.group not in self._with_messages
        return progress if is_sound else GroupProgress()


def _without_sources(edges: dict[object, list[object]]) -> dict[object, list[object]]:
    incoming = Counter(target for targets in edges.values() for target in targets)
    sources, left = [node for node in edges if not incoming[node]], dict(edges)
    while sources:
        for target in left.pop(sources.pop(), ()):
            incoming[target] -= 1
            sources += [target] * (not incoming[target])
    return left


def _turned(edges: dict[object, list[object]]) -> dict[object, list[object]]:
    turned: dict[object, list[object]] = defaultdict(list, {node: [] for node in edges})
    for node, targets in edges.items():
        for target in targets:
            turned[target].append(node)
    return turned
