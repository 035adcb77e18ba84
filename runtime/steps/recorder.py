"""The training thread's only work: noting what begins when. Other threads make sense of it."""

import math
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ...common.forks import fork_safe
from ...formats.events import Communication
from ..pytorch.captures import Captures
from ..pytorch.cuda_timer import CudaTimer
from .device_timeline import DeviceTimeline
from .folding import fold
from .timeline import WAIT_BEGINS, WAIT_ENDS, Label, Section, SectionEnd, Span, Step, Timeline

__all__ = ["Position", "Recorder", "Span", "Step"]

_SIGNS = (WAIT_BEGINS, WAIT_ENDS)


class Position(NamedTuple):
    """`step` is the step in progress, from 1; between steps, the last one that ended."""

    phase: str
    since: float
    step: int


class Recorder:
    """One run's marks. `enter`, `end_step`, `begin_wait` and `end_wait` never raise or block."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.steps_ended: Any = [0]
        """A plain count, which can be put into memory that outlives a crash."""
        self.may_fold = False
        """Whether very short steps may be read many at a time. Not if ranks compare theirs."""
        self.sees_waiting = False
        """Whether the steps' `waited` is all of their waiting. True from the first that waits."""
        self.why_waiting_is_unseen: str | None = "the ranks do not talk through torch.distributed"
        self.device_type: str | None = None
        self.cuda_timer: CudaTimer | None = None
        self.captures = Captures()
        self.communication: Communication | None = None
        """The newest figures of DDP's reducer."""
        # Labels and times in turn. Kept as pairs, they would keep the garbage collector busy.
        self._marks: list[Any] = []
        self._timeline = Timeline(clock())
        self._device: DeviceTimeline | None = None
        self._reading = fork_safe(threading.RLock())
        self._open_sections = 0
        self._alive_at = -math.inf
        self.before_pause: Callable[[], None] = lambda: None
        """Called on the training thread as a phase begins that may hold the GIL for long."""
        self.note = note = self._marks.extend
        """Takes a label and its time, for the host alone."""

        def enter(phase: str) -> None:
            note((phase, clock()))
            if self._device:
                self._device.stamp(phase)

        def end_step(batches: int = 1, then: str | None = None) -> None:
            now = clock()
            note((batches, now, then, now) if then else (batches, now))
            self.steps_ended[0] += batches
            if self._device:
                self._device.stamp(batches)
                if then:
                    self._device.stamp(then)

        def begin_wait() -> None:
            """The rank waits for others, until `end_wait` or the next mark. Its phase stays."""
            if self._device:
                self._device.stamp_wait(WAIT_BEGINS)
            else:
                note((WAIT_BEGINS, clock()))

        def end_wait() -> None:
            if self._device:
                self._device.stamp_wait(WAIT_ENDS)
            else:
                note((WAIT_ENDS, clock()))

        self.enter, self.end_step = enter, end_step
        self.begin_wait, self.end_wait = begin_wait, end_wait

    def marker(self, phase: str) -> Callable[..., None]:
        """`enter(phase)` as a hook that takes any arguments, and costs a single call."""
        note, clock = self.note, self.clock

        def mark(*_: object) -> None:
            note((phase, clock()))
            if self._device:
                self._device.stamp(phase)

        return mark

    def use_device(self, device: Any) -> None:
        """Time all that follows on this device."""
        self.device_type = str(device).partition(":")[0]
        if self.device_type != "cuda":  # The host's clock times any other.
            return
        self.cuda_timer = CudaTimer(device, self.captures)
        with self._reading:
            self._device = DeviceTimeline(self.cuda_timer, self.clock, self._read())

    def infer_forward(self) -> None:
        """The model's calls are marked. Where a compiled loss hides them, backward tells."""
        self._timeline.infers_forward = True
        if self._device:
            self._device.timeline.infers_forward = True

    def see_waiting(self) -> None:
        """All waits for other ranks are marked from now on."""
        self.why_waiting_is_unseen = None

    def lose_sight_of_waiting(self, why: str) -> None:
        self.why_waiting_is_unseen, self.sees_waiting = why, False

    def begin_section(self, section: Section) -> None:
        self._open_sections += 1
        self._sign(section)
        self.before_pause()

    def end_section(self, section: Section) -> None:
        self._sign(SectionEnd(section))
        self._open_sections -= 1

    def sections(self) -> list[Section]:
        """Those that are open, outermost first."""
        with self._reading:
            return list(self._read().sections)

    def resume_from(self, steps_done: int) -> None:
        """Number the steps that follow from `steps_done` + 1."""
        with self._reading:
            self._read().steps_done = self.steps_ended[0] = steps_done

    @property
    def phase_now(self) -> str:
        """`position().phase` for the training thread, which as a rule needs no lock for it."""
        for mark in () if self._open_sections else reversed(self._marks):
            if mark.__class__ is str and mark not in _SIGNS:
                return mark
        return self.position().phase

    @property
    def steps_done(self) -> int:
        with self._reading:
            return self._read().steps_done

    @property
    def unfinished_seconds(self) -> float:
        with self._reading:
            return self._read().unfinished_seconds

    def position(self) -> Position:
        with self._reading:
            line = self._read()
            return Position(line.phase, max(line.since, self._alive_at), line.step)

    def history(self) -> list[Position]:
        """Oldest first, on the host: each recent step, with phase "", and each other stay."""
        with self._reading:
            return [Position(*turn) for turn in self._read().turns]

    def device_behind_since(self) -> float | None:
        """When the oldest mark was made that the device has not reached. Any thread may ask."""
        return self._device.behind_since() if self._device else None

    def note_sign_of_life(self) -> None:
        """The position counts from now, though the phase goes on."""
        self._alive_at = self.clock()

    def usual_seconds(self, phase: str) -> float | None:
        """The median of the recent stays in a phase, so that one hang does not become usual."""
        with self._reading:
            stays = self._read().stays.get(phase)
            return statistics.median_high(stays) if stays else None

    def drain(self, final: bool = False) -> tuple[list[Step], list[Span]]:
        """What has ended since the last call. What a device times comes late, unless `final`."""
        with self._reading:
            line = self._read()
            steps, spans, line.steps, line.spans = line.steps, line.spans, [], []
            if device := self._device:
                if device.has_failed:
                    self.lose_sight_of_waiting("timing on the device failed")
                (steps, spans), line = device.retime(steps, spans, final), device.timeline
            if line.has_waited and self.why_waiting_is_unseen is None:
                self.sees_waiting = True
            return steps, spans

    def _sign(self, sign: Label) -> None:
        self._marks.extend((sign, self.clock()))
        if self._device:
            self._device.stamp(sign)

    def _read(self) -> Timeline:
        count = len(self._marks)
        labels, times = self._marks[:count:2], self._marks[1:count:2]
        del self._marks[:count]
        if self.may_fold and not self._device:
            for piece, is_folded in fold(labels, times):
                self._timeline.read(piece, keep_stays=not is_folded)
        else:
            self._timeline.read(zip(labels, times, strict=True))
        return self._timeline
