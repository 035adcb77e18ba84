"""The same steps as the host saw, timed again by a device that runs behind the host."""

import math
from collections import deque
from collections.abc import Callable
from operator import mul
from typing import Any, NamedTuple

from ...common.guard import report_fault
from ..pytorch.cuda_timer import CudaTimer
from .phases import DATA, STEP_PHASES
from .timeline import WAIT_BEGINS, Label, Mark, Step, Timeline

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

    `untimed_steps` have ended, or begun, before the device was known.
    """

    def __init__(
        self, timer: CudaTimer, clock: Callable[[], float], untimed_steps: int, in_a_step: bool
    ) -> None:
        self.working, self.has_failed = True, False
        self.timeline = Timeline(0.0)
        self._timer, self._clock = timer, clock
        self._budget = _WaitBudget(clock)
        self._unread: deque[tuple[Label, Any, float]] = deque()
        self._marks: deque[Mark] = deque()
        self._notes: deque[_StepNotes] = deque()
        self._phase: str | None = None  # None outside a step.
        self._busy: set[str] = set()
        self._has_read_in_step = False
        self._awaits_whole_step, self._untimed_steps = in_a_step, untimed_steps + in_a_step
        self._host_steps: deque[Step] = deque()
        self._usual_waiting = _UsualWaiting()

    def stamp(self, label: Label) -> None:
        """For a phase, a section or the end of a step."""
        if self._awaits_whole_step:
            self._awaits_whole_step = not isinstance(label, int)
            return
        ended = self._phase
        if isinstance(label, str):
            self._phase = label if label in STEP_PHASES else None
        if not self.working or not (ended or self._phase or not isinstance(label, str)):
            return
        try:
            if self._timer.is_capturing():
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

    def retime(self, host_steps: list[Step], final: bool) -> list[Step]:
        """The steps that the device has finished. With `final`, the rest keep the host's times."""
        hosts, timed, ready = self._host_steps, self.timeline.steps, []
        hosts.extend(host_steps)
        self.timeline.read([self._marks.popleft() for _ in range(len(self._marks))])
        self.timeline.spans.clear()
        while self._untimed_steps and hosts:
            self._untimed_steps -= 1
            ready.append(self._usual_waiting.guess(hosts.popleft()))
        while timed and hosts and self._notes:
            ready.append(self._complete(timed.pop(0), hosts.popleft(), self._notes.popleft()))
        if final or not self.working:
            self.working = False
            timed.clear()
            ready.extend(map(self._usual_waiting.guess, hosts))
            hosts.clear()
        return ready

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

    def _read_finished(self) -> None:
        unread, read = self._unread, self._timer.read
        while unread and (seconds := read(unread[0][1])) is not None:
            self._marks.append((unread.popleft()[0], seconds))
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
