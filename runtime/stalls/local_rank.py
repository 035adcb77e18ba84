"""This process as one rank of the job: how long its phase has lasted, and what excuses that."""

from __future__ import annotations

import threading
from dataclasses import replace

from ..phases import DATA
from ..recorder import Position, Recorder
from ..run import Run
from .collectives import Collectives, read_collectives
from .processes import this_process
from .report import TRAINING_THREAD
from .snapshot import Snapshot, brief_snapshot, with_evidence
from .stacks import thread_stack, users_line
from .timer import Limits, PhaseTimer, Reading

_LOOK_AGAIN_SHARE = 0.25


class ThisRank:
    """Made on the training thread. The watchdog calls `update`, and other threads the rest."""

    def __init__(self, run: Run, recorder: Recorder, limits: Limits) -> None:
        self.process = this_process(threading.get_ident())
        self._run, self._recorder, self._limits = run, recorder, limits
        self._timer = PhaseTimer(recorder, limits)
        self.reading = self._timer.read()
        self._overdue_at: Position | None = None
        self._excused_seconds = 0.0
        self._pulse = 0
        self._looked: tuple[Reading, Collectives] | None = None
        self._farewell: Snapshot | None = None

    def update(self, others_pulse: int = 0, others_busy: bool = False) -> Reading:
        """Read the clock. The wait for a rank that works, or is busy on our behalf, is excused."""
        before, reading = self.reading, self._timer.read()
        self.reading = reading
        if reading.position != before.position:
            self._overdue_at, self._excused_seconds = None, 0.0
        pulsed, self._pulse = others_pulse != self._pulse, others_pulse
        excuse = pulsed or (others_busy and reading.seconds < self._limits.grace_seconds)
        # Earlier pulses may be from before the others came to a halt too.
        settled = reading.seconds > 2 * self._limits.notice_seconds
        if excuse and settled and not self._overdue_at and self._may_be_waiting():
            self._excused_seconds = reading.seconds
        if reading.seconds - self._excused_seconds > reading.limit:
            self._overdue_at = reading.position
        return reading

    def void_excuses(self) -> None:
        """The rank that was waited for has run out of time itself."""
        if self.reading.seconds > self.reading.limit:
            self._overdue_at = self.reading.position

    def is_overdue(self) -> bool:
        return self._overdue_at is not None and self._overdue_at == self._recorder.position()

    def is_busy(self) -> bool:
        return self._run.signals.busy_with is not None

    def is_working(self) -> bool:
        """Moving, or in a phase that may well take longer than the others would wait."""
        reading = self.reading
        if reading.seconds < self._limits.tick_seconds:
            return True
        entitled = reading.limit > self._limits.shortest and reading.seconds < reading.limit
        if not entitled or reading.seconds < self._limits.notice_seconds:
            return False
        return not self.is_waiting()

    def is_waiting(self) -> bool:
        return self._collectives().waiting

    def status(self) -> Snapshot:
        return self._farewell or self._brief(self.reading)

    def snapshot(self) -> Snapshot:
        reading, position = self.reading, self._recorder.position()
        if position != reading.position:
            reading = replace(reading, position=position, seconds=0.0)
        thread = self.process.training_thread
        return with_evidence(self._brief(reading), thread, reading, self._limits)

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
        return brief_snapshot(self._run.rank, self._run.host, self.process, reading)

    def _may_be_waiting(self) -> bool:
        collectives = self._collectives()
        unseen = not collectives.certain and not self.reading.position.phase.startswith(DATA)
        return collectives.waiting or unseen

    def _collectives(self) -> Collectives:
        """Costly, so it is read again only once the phase has lasted a good deal longer."""
        reading = self.reading
        if self._looked:
            then, collectives = self._looked
            fresh = reading.seconds - then.seconds < _LOOK_AGAIN_SHARE * self._limits.shortest
            if then.position == reading.position and fresh:
                return collectives
        collectives = read_collectives(thread_stack(self.process.training_thread))
        self._looked = (reading, collectives)
        return collectives
