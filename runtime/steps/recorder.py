"""The training thread's only work: noting what begins when. Other threads make sense of it."""

import math
import statistics
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from ...common.forks import fork_safe
from ...formats.events import Communication
from .device_timeline import CudaTimer, DeviceTimeline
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
    """One run's marks. `enter`, `end_step`, `begin_wait` and `end_wait` never raise or block.

    They are replaced by `use_device`, so look them up after it.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.may_fold = False
        """Whether very short steps may be read many at a time. Not if ranks compare theirs."""
        self.sees_waiting = False
        """Whether the wait for the other ranks' gradients is marked, as it is under DDP."""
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
        note = self._marks.extend

        def enter(phase: str) -> None:
            note((phase, clock()))

        def end_step(batches: int = 1) -> None:
            note((batches, clock()))

        self.enter = enter
        self.end_step = end_step

    def use_device(self, device: Any) -> None:
        """Time the parts of a step on this device. Call it before the first step."""
        if not str(device).startswith("cuda"):  # The host's clock times any other.
            return
        torch = sys.modules["torch"]
        self._device = DeviceTimeline(CudaTimer(torch.device(device), torch.cuda))
        note, clock, stamp = self._marks.extend, self.clock, self._device.stamp

        def enter(phase: str) -> None:
            note((phase, clock()))
            stamp(phase, True)

        def end_step(batches: int = 1) -> None:
            note((batches, clock()))
            stamp(batches, False)

        self.enter = enter
        self.end_step = end_step

    def begin_wait(self) -> None:
        """The rank now waits for others, until `end_wait` or the next mark. Its phase stays."""
        self._sign(WAIT_BEGINS)

    def end_wait(self) -> None:
        self._sign(WAIT_ENDS)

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
            self._read().steps_done = steps_done

    @property
    def phase_now(self) -> str:
        """`position().phase` for the training thread, which as a rule needs no lock for it."""
        with suppress(IndexError):
            label = self._marks[-2]
            if isinstance(label, str) and label not in _SIGNS and not self._open_sections:
                return label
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

    def note_sign_of_life(self) -> None:
        """The position counts from now, though the phase goes on."""
        self._alive_at = self.clock()

    def usual_seconds(self, phase: str) -> float | None:
        """The median of the recent stays in a phase, so that one hang does not become usual."""
        with self._reading:
            stays = self._read().stays.get(phase)
            return statistics.median_high(stays) if stays else None

    def drain(self, final: bool = False) -> tuple[list[Step], list[Span]]:
        """What has ended since the last call. A device's steps come late, unless `final`."""
        with self._reading:
            line = self._read()
            steps, spans, line.steps, line.spans = line.steps, line.spans, [], []
            return (self._device.retime(steps, final) if self._device else steps), spans

    def _sign(self, sign: Label) -> None:
        self._marks.extend((sign, self.clock()))
        if self._device:
            self._device.stamp(sign, False)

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
