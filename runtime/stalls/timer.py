"""When a phase has lasted too long. Time in which the process could not run does not count."""

from __future__ import annotations

import time
from dataclasses import dataclass

from ..phases import PROFILER
from ..recorder import Position, Recorder

_LONGEST_IDLE_GAP = 0.5


@dataclass(frozen=True)
class Limits:
    stall_seconds: float
    stall_factor: float
    grace_seconds: float

    def for_usual(self, usual: float | None) -> float:
        if usual is None:
            return self.grace_seconds
        return max(self.stall_seconds, self.stall_factor * usual)

    @property
    def shortest(self) -> float:
        return min(self.stall_seconds, self.grace_seconds)

    @property
    def notice_seconds(self) -> float:
        """A rank that has stayed in its phase for less than this is moving."""
        return self.shortest / 4

    @property
    def tick_seconds(self) -> float:
        return min(max(self.shortest / 10, 0.01), 0.3)

    @property
    def poll_seconds(self) -> float:
        """Ranks must hear of one another's excuses well before the limit."""
        return min(max(self.shortest / 6, 0.02), 0.5)


@dataclass(frozen=True)
class Reading:
    position: Position
    seconds: float
    usual: float | None
    limit: float


class PhaseTimer:
    """Adds up the time between its readings, for as long as the phase stays the same."""

    def __init__(self, recorder: Recorder, limits: Limits) -> None:
        self._recorder = recorder
        self._limits = limits
        self._position: Position | None = None
        self._seconds = 0.0
        self._read_at = recorder.clock()
        self._cpu_seconds = time.process_time()

    def read(self) -> Reading:
        position = self._recorder.position()
        now, cpu_seconds = self._recorder.clock(), time.process_time()
        # A long gap is a stopped job, unless the CPU time shows a call that held the GIL.
        believable = max(_LONGEST_IDLE_GAP, cpu_seconds - self._cpu_seconds)
        gap = min(now - self._read_at, believable)
        if position == self._position:
            self._seconds += gap
        else:
            self._seconds = min(now - position.since, gap)
        self._position, self._read_at, self._cpu_seconds = position, now, cpu_seconds
        usual = self._recorder.usual_seconds(position.phase)
        limit = self._limits.for_usual(usual)
        if position.phase == PROFILER:  # Its start and its export have nothing in common.
            limit = max(limit, self._limits.grace_seconds)
        return Reading(position, self._seconds, usual, limit)
