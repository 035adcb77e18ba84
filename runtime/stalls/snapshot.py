"""What a rank tells the others about itself."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field, replace

import msgspec

from ...formats.stall_report import TRAINING_THREAD, Activity, RankState
from ..pytorch.collectives import Collectives
from ..pytorch.loader_workers import awaited_worker, worker_stack
from .processes import Process
from .stacks import Frames, all_stacks, users_line
from .timer import Limits, Reading
from .work import DEBUGGER

_SILENCES = {
    "stopped": "the process is stopped",
    "dead": "the process is gone",
    "alive": "the process runs, so a call holds the GIL",
    None: "frozen, killed, or in a call that holds the GIL",
}


@dataclass(frozen=True)
class Snapshot:
    """`since`, on the rank's own clock, tells one stay in a phase from the next."""

    state: RankState
    process: Process | None = None
    since: float = 0.0
    stacks: dict[str, Frames] = field(default_factory=dict)
    wait_is_certain: bool = True

    def to_bytes(self) -> bytes:
        return zlib.compress(msgspec.json.encode(self), 1)

    @classmethod
    def from_bytes(cls, data: bytes) -> Snapshot:
        return msgspec.json.decode(zlib.decompress(data), type=cls)


def brief_snapshot(rank: int, host: str, process: Process, reading: Reading) -> Snapshot:
    """Cheap enough for a heartbeat."""
    phase, since, step = reading.position
    state = RankState(rank, "moving", host, process.pid, phase, step, round(reading.seconds, 2))
    return Snapshot(state, process, since)


def with_evidence(brief: Snapshot, reading: Reading, limits: Limits, seen: Collectives) -> Snapshot:
    """Add this process's stacks, collective and loader worker, and what they mean."""
    assert brief.process is not None
    thread = brief.process.training_thread
    stacks = all_stacks(thread)
    line = users_line(stacks[TRAINING_THREAD])
    worker = awaited_worker(thread)
    if worker and (workers_stack := worker_stack(brief.process, worker)):
        stacks[f"loader worker {worker.index}"] = workers_stack
        line = users_line(workers_stack) or line
    activity: Activity = "stuck"
    if reading.seconds < limits.notice_seconds or brief.state.note == DEBUGGER:
        activity = "moving"
    elif seen.waiting and not worker:
        activity = "waiting"
    elif limits.shortest < reading.limit and reading.seconds < reading.limit:
        activity = "busy"
    state = replace(brief.state, activity=activity, line=line, collective=seen.last, worker=worker)
    return replace(brief, state=state, stacks=stacks, wait_is_certain=seen.certain)


def without_answer(rank: int, last_heard: Snapshot | None) -> Snapshot:
    """What can be said of a rank that did not answer."""
    if last_heard is None:
        return Snapshot(RankState(rank, "unwatched"))
    if last_heard.state.activity == "left":
        return last_heard
    process = last_heard.process
    stack = process.dumped_stack() if process else ()
    state = replace(
        last_heard.state,
        activity="silent",
        seconds=None,
        line=users_line(stack),
        note=_SILENCES[process.state() if process else None],
    )
    return replace(last_heard, state=state, stacks={TRAINING_THREAD: stack} if stack else {})
