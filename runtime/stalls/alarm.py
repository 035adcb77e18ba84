"""One rank's own view: whether it is stalled, and the STALL and RECOVERED lines that say so."""

from __future__ import annotations

from collections.abc import Callable

from ...common.log import warn
from ...formats.progress import Alert
from ...formats.stall_report import Frame
from ..run.run import Run
from ..steps.recorder import Position
from .timer import Reading
from .wording import recovered_line, slow_line, stall_line

_RANKS_THAT_ALWAYS_SPEAK = 8


class Alarm:
    def __init__(self, run: Run, on_alert: Callable[[Alert], object]) -> None:
        self.raised_at: Position | None = None
        self.raised_after = 0.0
        self._run = run
        self._on_alert = on_alert
        self._repeat_after = 0.0
        self._aloud = True
        self._slow: tuple[Position | None, float] = None, 0.0

    def sound(
        self,
        reading: Reading,
        is_waiting: Callable[[], bool],
        work: str | None = None,
        times_out_in: float | None = None,
    ) -> None:
        """Call while the phase is overdue. It repeats each time the stall has doubled in length."""
        run = self._run
        if self.raised_at is None:
            self.raised_at, self.raised_after = reading.position, reading.seconds
            # In a large job, a thousand lines from ranks that only wait would bury the verdict.
            chosen = run.rank < _RANKS_THAT_ALWAYS_SPEAK or run.rank == run.world_size - 1
            self._aloud = chosen or not is_waiting()
        elif reading.seconds < self._repeat_after:
            return
        self._repeat_after = 2 * reading.seconds
        message = stall_line(run.rank, reading, work, times_out_in)
        if self._aloud:
            warn(message)
        self._record_stall(reading.position, reading.seconds, message)

    def note_slow(self, reading: Reading, line: Frame | None, work: str | None) -> None:
        """Call while a rare phase is slow. It pages no one, and repeats as a stall's line does."""
        position, after = self._slow
        if position != reading.position or reading.seconds >= 2 * after:
            self._slow = reading.position, reading.seconds
            message, (phase, _, step) = (
                slow_line(self._run.rank, reading, line, work),
                reading.position,
            )
            warn(message)
            seconds = round(reading.seconds, 3)
            self._run.events.write(
                "slow", train_step=step, phase=phase, seconds=seconds, message=message
            )

    def note_said_for_us(self, position: Position, seconds: float, message: str) -> None:
        """Take over an alarm that the sentinel has logged."""
        if self.raised_at is None:
            self.raised_at, self.raised_after, self._aloud = position, seconds, True
            self._repeat_after = 2 * seconds
            self._record_stall(position, seconds, message)

    def clear(self, seconds: float) -> None:
        """Call when the rank has moved on, `seconds` after the phase began."""
        position, self.raised_at = self.raised_at, None
        if position is None:
            return
        run, seconds = self._run, max(seconds, self.raised_after)
        message = recovered_line(run.rank, run.world_size, seconds)
        if self._aloud:
            warn(message)
        run.events.write(
            "recovered", train_step=position.step, seconds=round(seconds, 3), message=message
        )
        self._on_alert(Alert("recovered", message, position.step, (run.rank,), position.phase))

    def _record_stall(self, position: Position, seconds: float, message: str) -> None:
        phase, _, step = position
        self._run.events.write(
            "stall", train_step=step, phase=phase, seconds=round(seconds, 3), message=message
        )
        self._on_alert(Alert("stall", message, step, (self._run.rank,), phase))
