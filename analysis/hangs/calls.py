"""A rank's collectives, sends and receives, as far as a verdict on a hang needs them."""

import bisect
import functools
import math
from collections.abc import Hashable, Iterable, Sequence

import msgspec

from ...formats.stall_report import Collective, Frame

UNNAMED = "collective"
SOME_MESSAGE = "a send or recv"
MESSAGES = ("send", "recv", SOME_MESSAGE)
_EQUAL_INPUTS = ("all_reduce", "broadcast", "reduce", "all_gather_base", "reduce_scatter_base")

Members = tuple[tuple[int, int, int], ...]
"""A group's ranks as ranges, so that a group of 10,000 takes a few bytes."""


class CommCall(msgspec.Struct, frozen=True, array_like=True, gc=False):
    operation: str
    backend: str = ""
    group: str = ""
    number: int | None = None  # Equal on a group's members. A send or recv has none.
    peer: int | None = None
    sizes: tuple[tuple[int, ...], ...] = ()
    dtypes: tuple[str, ...] = ()
    line: Frame | None = None  # The user's, where the recorder kept a stack.
    is_first: bool = True  # No unfinished call can stand before it in the device's queue.
    is_started: bool = False  # Only a recorder with timing knows.
    is_aside: bool = False  # A thread that does not train has issued it.
    # Only a running job knows these.
    step: int | None = None
    pause: str = ""  # The phase, where that is no part of a step.
    passed: tuple[str, ...] = ()  # The pauses that began since the call before it.

    @property
    def channel(self) -> str:
        """A group with two backends counts the calls of each apart."""
        return f"{self.backend}:{self.group}"

    @property
    def payload(self) -> Hashable:
        """What must be equal on all sides. all_to_all and the like may differ."""
        if self.operation not in _EQUAL_INPUTS + MESSAGES or not self.sizes:
            return None
        return sum(map(math.prod, self.sizes)), self.dtypes[:1]

    def fits(self, other: "CommCall") -> bool:
        is_pair = {self.operation, other.operation} == {"send", "recv"}
        payloads = {self.payload, other.payload} - {None}
        return (is_pair or self.operation == other.operation) and len(payloads) < 2

    def as_collective(self, group_size: int | None = None, finished: bool = False) -> Collective:
        named = self.operation, self.number, self.group or None
        return Collective(*named, group_size, self.sizes[:4], finished, peer=self.peer)


class GroupProgress(msgspec.Struct, array_like=True, gc=False):
    """The numbers of the last collective that a rank has issued and completed in one group."""

    members: Members = ()
    issued: int = 0
    completed: int = 0


class CallRecord(msgspec.Struct, array_like=True, gc=False):
    """`pending` has each channel's first unfinished collective, and the unfinished messages."""

    pending: tuple[CommCall, ...] = ()
    groups: dict[str, GroupProgress] = {}

    @property
    def awaited(self) -> list[CommCall]:
        """The calls that hold the training up."""
        return [call for call in self.pending if call.is_first and not call.is_aside]


class Calendar:
    """When a rank's steps and pauses began: (nanoseconds of its wall clock, step, pause or "")."""

    def __init__(self, turns: Sequence[tuple[int, int, str]] = ()) -> None:
        self._turns, self._times = turns, [time for time, _, _ in turns]

    @property
    def pauses(self) -> list[tuple[int, str]]:
        return [(step, pause) for _, step, pause in self._turns if pause]

    def placed(self, call: CommCall, time: int, time_before: int | None = None) -> CommCall:
        """With its step, and the pauses since the call that was made at `time_before`."""
        if not (end := bisect.bisect(self._times, time)):
            return call
        begin = end if time_before is None else bisect.bisect(self._times, time_before)
        passed = tuple(pause for _, _, pause in self._turns[begin:end] if pause)
        _, step, pause = self._turns[end - 1]
        return msgspec.structs.replace(call, step=step, pause=pause, passed=passed)


def as_members(ranks: Iterable[int]) -> Members:
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][2] == 0 and rank != runs[-1][0]:
            runs[-1][1:] = 2 * rank - runs[-1][0], rank - runs[-1][0]
        elif runs and runs[-1][2] and rank == runs[-1][1]:
            runs[-1][1] += runs[-1][2]
        else:
            runs.append([rank, rank + 1, 0])
    return tuple((start, stop, step or 1) for start, stop, step in runs)


@functools.lru_cache(maxsize=64)
def ranks_of(members: Members) -> tuple[int, ...]:
    """In the group's own order."""
    return tuple(rank for run in members for rank in range(*run))
