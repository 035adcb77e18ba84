"""This process as one rank of the job: how long its phase has lasted, and what excuses that."""

from __future__ import annotations

import math
import threading
import time
from dataclasses import replace

from ...formats.stall_report import TRAINING_THREAD, Frame
from ..pytorch.collectives import Collectives, examine, glance
from ..run.run import Run
from ..steps.phases import DATA, is_regular
from ..steps.recorder import Position, Recorder
from .processes import this_process
from .snapshot import Snapshot, brief_snapshot, with_evidence
from .stacks import live_frames, thread_stack, users_line
from .timer import Limits, PhaseTimer, Reading
from .work import DEBUGGER, WorkWatch, is_in_debugger

_LEAST_LEAD_SECONDS = 5.0


class ThisRank:
    """Made on the training thread. The watchdog calls `update`, and other threads the rest."""

    def __init__(self, run: Run, recorder: Recorder, limits: Limits) -> None:
        self.process = this_process()
        self._run, self._recorder, self._limits = run, recorder, limits
        self._timer = PhaseTimer(recorder, limits)
        self.reading = self._timer.read()
        self._pulse = 0
        self._farewell: Snapshot | None = None
        self._begin_stay()

    def _begin_stay(self) -> None:
        self._overdue_at: Position | None = None
        self._excused_seconds = self._waiting_from = self._looked_after = 0.0
        self._collectives: Collectives | None = None
        self._work: WorkWatch | None = None
        self._next_look_at_work = 0.0
        self.in_debugger = False

    def update(self, others_pulse: int = 0, others_busy: bool = False) -> Reading:
        """Read the clock. The wait for a rank that works, or is busy on our behalf, is excused."""
        before, reading = self.reading, self._timer.read()
        self.reading = reading
        if reading.position != before.position:
            self._begin_stay()
        if reading.seconds >= min(self._limits.look_seconds, reading.limit):
            self._look(reading)
        pulsed, self._pulse = others_pulse != self._pulse, others_pulse
        excuse = pulsed or (others_busy and reading.seconds < self._limits.grace_seconds)
        # Earlier pulses may be from before the others came to a halt too.
        settled = reading.seconds > 2 * self._limits.notice_seconds
        if excuse and settled and not self._overdue_at and self._may_be_waiting():
            self._excused_seconds = reading.seconds
        is_late = reading.seconds - self._excused_seconds > reading.limit
        if (is_late or self.times_out_in() is not None) and not self.in_debugger:
            self._overdue_at = reading.position
        return reading

    def _look(self, reading: Reading) -> None:
        thread = self.process.training_thread
        seen, stack = glance(live_frames(thread)), thread_stack(thread)
        if self._collectives is not None and seen.last != self._collectives.last:
            self._waiting_from = self._looked_after
        self._collectives, self._looked_after = seen, reading.seconds
        self.in_debugger = is_in_debugger(stack)
        if self.in_debugger:
            self._timer.hold_at(self._limits.look_seconds)
        # A rare phase gets one early look, so that its line can say how much it has written.
        is_first = self._work is None and not is_regular(reading.position.phase)
        is_long = (
            reading.seconds > min(reading.slow_after, reading.limit, self._limits.shortest) / 2
        )
        if is_first or (is_long and reading.seconds >= self._next_look_at_work):
            self._next_look_at_work = reading.seconds + self._limits.look_seconds / 2
            began, clock = time.time() - reading.seconds, self._recorder.clock
            pid, native = self.process.pid, self.process.native_thread
            self._work = self._work or WorkWatch(pid, native, began, clock)
            ours = [each.native_id for each in threading.enumerate() if "stepwatch-" in each.name]
            self._work.look(stack, [*ours, threading.get_native_id()])

    def void_excuses(self, deadlocked: bool = False) -> None:
        """The rank that was waited for has run out of time itself, or waits too."""
        if deadlocked or self.reading.seconds > self.reading.limit:
            self._overdue_at = self.reading.position

    def is_overdue(self) -> bool:
        return self._overdue_at is not None and self._overdue_at == self._recorder.position()

    def times_out_in(self) -> float | None:
        """The seconds left to the collective that this rank waits in, once they are few."""
        timeout = self._collectives.timeout if self._collectives and self.is_waiting() else None
        if timeout is None:
            return None
        left = timeout - (self.reading.seconds - self._waiting_from)
        lead = max(timeout / 10, min(_LEAST_LEAD_SECONDS, timeout / 2))
        return left if left < lead else None

    def is_busy(self) -> bool:
        """In a phase that may hold the GIL, and so keep this rank from saying that it works."""
        is_rare = not is_regular(self._recorder.position().phase)
        return is_rare and not self.is_waiting() and not self.is_overdue()

    def is_working(self) -> bool:
        """Moving, or in a phase that may well take longer than the others would wait."""
        reading = self.reading
        if reading.seconds < self._limits.tick_seconds or self.in_debugger:
            return True
        entitled = reading.limit > self._limits.shortest and reading.seconds < reading.limit
        if not entitled or reading.seconds < self._limits.notice_seconds:
            return False
        return not self.is_waiting()

    def is_waiting(self) -> bool:
        seen = self._collectives
        if seen is None or not seen.waiting:
            return False
        return seen.blocks_host or not (
            self._work and self._work.seen_within(self._limits.shortest)
        )

    def is_blocked(self) -> bool:
        waited = self.reading.seconds - self._waiting_from
        return self.is_waiting() and waited > self._limits.stall_seconds

    def work_seen(self, within: float = math.inf) -> str | None:
        if self.in_debugger:
            return DEBUGGER
        seconds = min(within, self._limits.work_seconds)
        return self._work.seen_within(seconds) if self._work and not self.is_waiting() else None

    def line(self) -> Frame | None:
        return users_line(thread_stack(self.process.training_thread))

    def status(self) -> Snapshot:
        return self._farewell or self._brief(self.reading)

    def snapshot(self, with_dump: bool = True) -> Snapshot:
        reading, position = self.reading, self._recorder.position()
        if position != reading.position:
            reading = replace(reading, position=position, seconds=0.0)
        seen = glance(live_frames(self.process.training_thread))
        if with_dump:
            seen = examine(seen)
        if seen.last and seen.waiting and not seen.blocks_host and self.work_seen():
            seen = replace(seen, last=replace(seen.last, finished=True))
        return with_evidence(self._brief(reading), reading, self._limits, seen)

    def leave(self, state: str) -> None:
        """From now on the status says where this rank left the run."""
        stack = thread_stack(self.process.training_thread)
        brief = self._brief(replace(self.reading, position=self._recorder.position()))
        note = "its run failed" if state == "failed" else "its run ended"
        left = replace(
            brief.state, activity="left", seconds=None, line=users_line(stack), note=note
        )
        self._farewell = replace(brief, state=left, stacks={TRAINING_THREAD: stack})

    def _brief(self, reading: Reading) -> Snapshot:
        brief = brief_snapshot(self._run.rank, self._run.host, self.process, reading)
        return replace(brief, state=replace(brief.state, note=self.work_seen()))

    def _may_be_waiting(self) -> bool:
        seen = self._collectives
        unseen = seen and not seen.certain and not self.reading.position.phase.startswith(DATA)
        return self.is_waiting() or bool(unseen)
