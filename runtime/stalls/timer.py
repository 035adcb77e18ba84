"""When a phase has lasted too long. Time in which the process could not run does not count."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ...formats.stall_report import START_UP
from ..steps.phases import PROFILER, is_regular
from ..steps.recorder import Position, Recorder
from ..steps.timeline import Section

_LONGEST_IDLE_GAP = 0.5


@dataclass(frozen=True)
class Limits:
    stall_seconds: float = 30.0
    stall_factor: float = 20.0
    grace_seconds: float = 600.0
    abort_seconds: float = 300.0
    aborts: bool = False
    work_is_progress: bool = False
    """Where nothing marks validations and checkpoints, a rank that shows work is in one."""

    def of_phase(
        self, phase: str, usual: float | None, sections: Sequence[Section] = ()
    ) -> tuple[float, float]:
        """The seconds after which a stay in this phase is slow, and after which it is a stall."""
        if own := [section.seconds for section in sections if section.seconds]:
            return math.inf, own[-1]
        if phase == START_UP:
            return max(self.shortest, self.grace_seconds / 5), self.grace_seconds
        if usual is None or phase == PROFILER:  # Its start and its export have nothing in common.
            return math.inf, self.grace_seconds
        unusual = max(self.stall_seconds, self.stall_factor * usual)
        if is_regular(phase):
            return math.inf, unusual
        return unusual, max(unusual, self.grace_seconds)

    @property
    def shortest(self) -> float:
        return min(self.stall_seconds, self.grace_seconds)

    @property
    def notice_seconds(self) -> float:
        """A rank that has stayed in its phase for less than this is moving."""
        return self.shortest / 4

    @property
    def look_seconds(self) -> float:
        """From then on, the watchdog looks at what a rank does in its phase."""
        return min(self.notice_seconds, 1.0)

    @property
    def tick_seconds(self) -> float:
        return min(max(self.shortest / 10, 0.01), 0.3)

    @property
    def work_seconds(self) -> float:
        """For this long after its last sign of work, a rank is not aborted."""
        return max(self.abort_seconds, self.shortest)


@dataclass(frozen=True)
class Reading:
    position: Position
    seconds: float
    usual: float | None
    limit: float
    slow_after: float = math.inf


class PhaseTimer:
    """Adds up the time between its readings, for as long as the phase stays the same."""

    def __init__(self, recorder: Recorder, limits: Limits) -> None:
        self._recorder = recorder
        self._limits = limits
        self._position: Position | None = None
        self.elapsed = self._seconds = 0.0
        self._statuses: list[str] = []
        self._read_at = recorder.clock()
        self._cpu_seconds = time.process_time()

    def read(self) -> Reading:
        sections = self._recorder.sections()
        statuses = [section.status() for section in sections if section.status]
        if statuses and statuses != self._statuses:
            self._recorder.note_sign_of_life()
        self._statuses, position = statuses, self._recorder.position()
        now, cpu_seconds = self._recorder.clock(), time.process_time()
        # A long gap is a stopped job, unless the CPU time shows a call that held the GIL.
        believable = max(_LONGEST_IDLE_GAP, cpu_seconds - self._cpu_seconds)
        gap = min(now - self._read_at, believable)
        self.elapsed += gap
        if position == self._position:
            self._seconds += gap
        else:
            self._seconds = min(now - position.since, gap)
        self._position, self._read_at, self._cpu_seconds = position, now, cpu_seconds
        usual = self._recorder.usual_seconds(position.phase)
        slow_after, limit = self._limits.of_phase(position.phase, usual, sections)
        return Reading(position, self._seconds, usual, limit, slow_after)

    def count_whole_stay(self) -> None:
        self._seconds = self._recorder.clock() - self._recorder.position().since

    def hold_at(self, seconds: float) -> None:
        """Let the present stay count as no longer than this."""
        self._seconds = min(self._seconds, seconds)
