"""What only a costly look can tell of a rank in a stall: its calls, and how far its device is."""

import threading
import time
from dataclasses import replace
from types import FrameType

import msgspec

from ...analysis.hangs.calls import UNNAMED, Calendar, CallRecord, CommCall, ranks_of
from ...analysis.hangs.dumps import RecordedCalls
from ...analysis.hangs.snapshot import DeviceFault, Snapshot
from ...formats.stall_report import Collective
from ..ranks.backend import Backend, Collectives
from ..steps.phases import PROFILER
from ..steps.recorder import Recorder

_CALLS_OF_ALL_RANKS = 1 << 18  # Rank 0 reads every rank's history.
_FEWEST_CALLS, _MOST_CALLS = 32, 2_000
_MOST_PAUSES = 32


class Examination:
    """Corrects what a glance has `seen`, and adds the evidence to a snapshot."""

    def __init__(
        self,
        backend: Backend,
        recorder: Recorder,
        seen: Collectives,
        frames: list[FrameType],
        training_thread: int,
    ) -> None:
        self._offset = time.time() - recorder.clock()
        turns = (each for each in recorder.history() if each.phase != PROFILER)
        self._calendar = Calendar([(self._ns(at.since), at.step, at.phase) for at in turns])
        # A training thread that waits for another thread also waits for that thread's calls.
        joins = bool(frames) and frames[0].f_code.co_filename == threading.__file__
        recorded = backend.recorded_calls(None if joins else str(training_thread), self._calendar)
        most = min(max(_CALLS_OF_ALL_RANKS // backend.world_size, _FEWEST_CALLS), _MOST_CALLS)
        self._record = recorded.record() if recorded else CallRecord()
        self._history = recorded.history(most) if recorded else []
        self._device: DeviceFault | None = None
        self._is_recorded = recorded is not None
        self.seen = self._corrected(seen, backend, recorder, recorded, joins)

    def added_to(self, snapshot: Snapshot) -> Snapshot:
        history = self._history if snapshot.state.activity == "waiting" else []
        if history and not self._record.awaited:
            history[-1] = msgspec.structs.replace(history[-1], line=snapshot.state.line)
        return replace(
            snapshot,
            calls=self._record if self._record.groups or self._record.pending else None,
            device=self._device,
            pauses=tuple(self._calendar.pauses[-_MOST_PAUSES:]),
            history=lambda: history,
        )

    def _corrected(
        self,
        seen: Collectives,
        backend: Backend,
        recorder: Recorder,
        recorded: RecordedCalls | None,
        joins: bool,
    ) -> Collectives:
        device, behind_since = backend.device_state(), None
        if device == "failed":
            self._device = "failed"
        elif device is not None and (behind_since := recorder.device_behind_since()) is not None:
            device = "busy"
        awaited = self._record.awaited
        on_device = [call for call in awaited if call.backend != "gloo"]
        if device == "busy" and (recorded or backend.world_size == 1):
            queued = (
                (b[0].time_created_ns for b in recorded.unfinished if b[0].backend != "gloo")
                if recorded
                else iter(())
            )
            first = next(queued, None)
            if first is None or (behind_since is not None and self._ns(behind_since) < first):
                self._device = "behind"
        # A recv that was posted ahead of time holds no one up while the stream is free.
        is_free = device == "idle" and all(call.number is None for call in on_device)
        if awaited and (
            (seen.blocks_host and seen.waiting) or joins or (on_device and not is_free)
        ):
            return replace(
                seen,
                last=self._described((on_device or awaited)[0]),
                certain=True,
                blocks_host=seen.waiting and seen.blocks_host,
            )
        is_unrecorded = device == "busy" or (seen.waiting and not self._is_recorded)
        if call := seen.on_stack or (CommCall(UNNAMED) if is_unrecorded else None):
            call = self._calendar.placed(call, time.time_ns())
            self._history.append(call)
            if call.peer is not None and device is None:
                self._record.pending += (call,)
            is_on_host = seen.on_stack is not None or device != "busy"
            # A busy GPU may stand in any call before the one that its host is in.
            certain = device != "busy"
            return replace(seen, last=call.as_collective(), certain=certain, blocks_host=is_on_host)
        last = None if seen.waiting else seen.last
        last = self._history[-1].as_collective(finished=True) if self._history else last
        return Collectives(last, certain=seen.certain or device is not None)

    def _described(self, call: CommCall) -> Collective:
        group = self._record.groups.get(call.channel)
        likeness = call.operation, call.group, call.sizes
        earlier = ((each.operation, each.group, each.sizes) for each in self._history[:-1])
        described = call.as_collective((len(ranks_of(group.members)) or None) if group else None)
        return replace(described, seen_before=likeness in earlier)

    def _ns(self, seconds: float) -> int:
        return int((seconds + self._offset) * 1e9)
