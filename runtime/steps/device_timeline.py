"""The same steps and spans as the host saw, timed again by a device that runs behind the host."""

import math
from collections import deque
from collections.abc import Callable
from operator import mul
from threading import get_ident
from typing import Any, NamedTuple

from ...common.guard import report_fault
from ..pytorch.cuda_timer import CudaTimer
from .phases import DATA, STEP_PHASES
from .timeline import WAIT_BEGINS, WAIT_ENDS, Label, Mark, Span, Step, Timeline

_MOST_UNREAD = 20_000
_SECONDS_TO_TIME_A_WAIT = 15e-6  # The host's time for recording and reading two events.
_MOST_OF_A_STEP = 0.01
_LEAST_SHARE_TIMED = 1 / 16
_MEMORY = 0.9  # The weight that a running sum keeps at each step.
_GOLDEN = (math.sqrt(5) - 1) / 2


class _StepNotes(NamedTuple):
    waits_timed: bool
    busy: set[str]
    """The phases at whose end the device still had work."""


class DeviceTimeline:
    """The `stamp` methods run on the training thread, `retime` on another.

    It goes on from where the host's timeline stands, and gets the same marks. So each step and
    span of the host's has its twin here, in the same order.
    """

    def __init__(self, timer: CudaTimer, clock: Callable[[], float], host: Timeline) -> None:
        self.working, self.has_failed = True, False
        self.timeline = host.twin()
        self._timer, self._clock, self._thread = timer, clock, get_ident()
        self._origin = clock()
        self._budget = _WaitBudget(clock)
        self._unread: deque[tuple[Label, Any, float]] = deque()
        self._marks: deque[Mark] = deque()
        self._notes = deque(_StepNotes(False, set()) for _ in host.steps)
        self._phase = host.phase if host.phase in STEP_PHASES else None  # None outside a step.
        self._busy: set[str] = set()
        self._has_read_in_step = False
        self._host_steps: deque[Step] = deque()
        self._host_spans: deque[Span] = deque()
        self._usual_waiting = _UsualWaiting()
        self.stamp(WAIT_ENDS)  # It ends nothing, and starts the device's clock.

    def stamp(self, label: Label) -> None:
        """For a phase, a section or the end of a step."""
        if not self.working:
            return
        ended = self._phase
        if isinstance(label, str) and label is not WAIT_ENDS:
            self._phase = label if label in STEP_PHASES else None
        try:
            # The thread that ends a hung run must not call CUDA, which may never answer.
            if get_ident() != self._thread or self._timer.is_capturing():
                self._unread.append((label, None, self._clock()))
            else:
                self._stamp_and_read(label, ended)
            if isinstance(label, int):
                self._notes.append(_StepNotes(self._budget.end_step(), self._busy))
                self._busy, self._has_read_in_step = set(), False
        except Exception as error:  # noqa: BLE001
            self._give_up(error)

    def stamp_wait(self, sign: str) -> None:
        if self._phase is None or not self.working:
            return
        self._budget.waits += sign is WAIT_BEGINS
        try:
            if self._budget.times_this_step and not self._timer.is_capturing():
                self._unread.append((sign, self._timer.stamp(), self._clock()))
                if len(self._unread) > _MOST_UNREAD:
                    self._read_finished()
        except Exception as error:  # noqa: BLE001
            self._give_up(error)

    def behind_since(self) -> float | None:
        unread = list(self._unread)
        first = self._timer.first_unreached([stamp for _, stamp, _ in unread])
        return None if first is None else unread[first][2]

    def retime(
        self, host_steps: list[Step], host_spans: list[Span], final: bool
    ) -> tuple[list[Step], list[Span]]:
        """What the device has finished. With `final`, the rest keeps the host's times."""
        self._host_steps += host_steps
        self._host_spans += host_spans
        if final and self.working and get_ident() == self._thread:
            self._read_the_last()
        line, steps, spans = self.timeline, [], []
        line.read([self._marks.popleft() for _ in range(len(self._marks))], keep_stays=False)
        while line.steps and self._host_steps and self._notes:
            host = self._host_steps.popleft()
            steps.append(self._complete(line.steps.pop(0), host, self._notes.popleft()))
        while line.spans and self._host_spans:
            spans.append(self._host_spans.popleft()._replace(seconds=line.spans.pop(0).seconds))
        if final or not self.working:
            self.working = False
            steps += map(self._usual_waiting.guess, self._host_steps)
            spans += self._host_spans
            for rest in (line.steps, line.spans, self._host_steps, self._host_spans):
                rest.clear()
        return steps, spans

    def _stamp_and_read(self, label: Label, ended: str | None) -> None:
        is_busy = not self._timer.has_caught_up()
        if is_busy and ended:
            self._busy.add(ended)
        self._timer.follow_current_stream()
        self._unread.append((label, self._timer.stamp(), self._clock()))
        # Reading takes the host's time, which costs the job nothing while the device has work.
        is_overdue = isinstance(label, int) and not self._has_read_in_step
        if is_busy or is_overdue or not self._phase or len(self._unread) > _MOST_UNREAD:
            self._has_read_in_step = True
            self._read_finished()

    def _read_the_last(self) -> None:
        """No mark follows those that the device reached after the host had left the loop."""
        try:
            if not self._timer.is_capturing():
                self._read_finished()
        except Exception as error:  # noqa: BLE001
            self._give_up(error)

    def _read_finished(self) -> None:
        unread, read = self._unread, self._timer.read
        while unread and (seconds := read(unread[0][1])) is not None:
            self._marks.append((unread.popleft()[0], self._origin + seconds))
        if len(unread) > _MOST_UNREAD:
            raise RuntimeError(f"{len(unread)} events have not finished")

    def _complete(self, step: Step, host: Step, notes: _StepNotes) -> Step:
        if notes.waits_timed:
            self._usual_waiting.add(step)
        else:
            step = self._usual_waiting.guess(step)
        idle = sum(
            seconds - waited
            for phase, seconds, waited in zip(STEP_PHASES, step.phases, step.waited, strict=True)
            if phase == DATA or phase not in notes.busy
        )
        return step._replace(number=host.number, ended=host.ended, idle=idle)

    def _give_up(self, error: Exception) -> None:
        self.working, self.has_failed = False, True
        self._unread.clear()
        report_fault("timing on the device", error)


class _WaitBudget:
    """Where a step has so many waits that timing them would slow it, picks the steps to time."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.times_this_step = True
        self.waits = 0.0
        self._clock, self._last_end = clock, clock()
        self._seconds, self._steps = 0.0, 0

    def end_step(self) -> bool:
        """Return whether its waits were timed."""
        was_timed, now = self.times_this_step, self._clock()
        self._seconds += now - self._last_end
        self._last_end, self._steps = now, self._steps + 1
        # Every rank draws the same lot, and no cycle of the job, such as accumulation, shares it.
        lot = self._steps * _GOLDEN % 1
        cost = self.waits * _SECONDS_TO_TIME_A_WAIT
        is_affordable = lot * cost <= self._seconds * _MOST_OF_A_STEP
        self.times_this_step = is_affordable or lot < _LEAST_SHARE_TIMED
        self._seconds *= _MEMORY
        self.waits *= _MEMORY
        return was_timed


class _UsualWaiting:
    """The share of each phase that was waiting, in the recent steps whose waits were timed."""

    def __init__(self) -> None:
        self._sums = [(0.0, 0.0)] * len(STEP_PHASES)

    def add(self, step: Step) -> None:
        self._sums = [
            (waited * _MEMORY + more_waited, seconds * _MEMORY + more)
            for (waited, seconds), more_waited, more in zip(
                self._sums, step.waited, step.phases, strict=True
            )
        ]

    def guess(self, step: Step) -> Step:
        shares = (waited / seconds if seconds else 0.0 for waited, seconds in self._sums)
        return step._replace(waited=tuple(map(mul, step.phases, shares)), is_estimate=True)
