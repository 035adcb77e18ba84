"""Takes the training thread through each window: warm up, record, close, export."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ...common.guard import shielded
from ...common.log import info, warn, warn_once
from ..pytorch import device
from ..pytorch.capture import Capture, NoTraceError
from ..pytorch.groups import describe_groups
from ..run.run import Run
from ..steps.phases import PROFILER
from ..steps.timeline import Section
from .aftermath import Aftermath
from .schedule import PlannedWindow, step_range
from .settings import Settings
from .window_queue import WindowQueue
from .writer import Export, TraceWriter

# How long a trace waits for calls that are open as its window ends. On CUDA kernels go on being
# collected meanwhile.
_LINGER_STEPS, _LINGER_STEPS_ON_CUDA = 50, 2
_WORKERS_SECONDS = 0.05  # gloo's workers let go of a call just after its caller has moved on.
_DEVICE_SECONDS = 10.0  # The host can be several steps ahead of a GPU.
_LAST_WAIT_SECONDS = 2.0  # As the run ends, perhaps because a peer has died.
_STILL_OPEN = "a send, receive or collective that began in it is still open"
_DISTURBED_STEPS = 2  # The pause lands in the next step, on this rank or through a slower one.


def _kept(capture: Capture) -> str:
    return step_range(capture.steps[0], capture.steps[-1])


class Windows:
    """Every window that begins ends in exactly one call to the writer: `add` or `add_nothing`."""

    def __init__(
        self, run: Run, queue: WindowQueue, settings: Settings, writer: TraceWriter
    ) -> None:
        self.aftermath = Aftermath(run.rank, device.is_in_use())
        self._run = run
        self._queue = queue
        self._settings = settings
        self._writer = writer
        self._is_a_recorder = run.rank in settings.recorders(run.world_size)
        self._thread = threading.get_ident()
        self._step: int | None = None
        self._next: PlannedWindow | None = None  # Begun, while the one before it still lingers.
        self._window: PlannedWindow | None = None
        self._capture: Capture | None = None
        self._closed_at = 0
        self._partial = False
        self._pause_seconds = 0.0
        self._calm_from: int | None = None
        self._stopped = False
        self._any_begun = self._any_recorded = False

    @property
    def is_open(self) -> bool:
        return self._capture is not None

    def advance(self, step: int) -> None:
        """The boundary before `step`."""
        if step == self._step or self._stopped:
            return
        if threading.get_ident() != self._thread:
            warn_once("the profiler ignores steps from a thread that did not begin the run")
            return
        self._step = step
        if device.is_capturing():  # The steps inside a capture count as one.
            return
        with self._or_give_up():
            self._continue(step)
        self._next = self._next or (None if self._is_running() else self._queue.take(step))
        with self._or_give_up():
            self._stop_lingering(step)
        with self._or_give_up():
            self._begin(step)
        self._tell_pace_checks(step)

    def leave_out(self, begins: bool) -> None:
        """A validation, a checkpoint or a section begins or ends."""
        if self._capture and threading.get_ident() == self._thread:
            with self._or_give_up():
                self._capture.leave_out(begins)

    def give_up(self) -> None:
        """From any thread: Python is exiting, and crashes if the profiler's session is open."""
        if capture := self._capture:
            capture.give_way()

    def stop(self) -> None:
        """The run is over: keep what an open window has. Does nothing on another thread."""
        if self._stopped or (self.is_open and threading.get_ident() != self._thread):
            return
        self._stopped = True
        unreached = self._next or self._queue.upcoming()
        if self._capture and self._window:
            with self._or_give_up():
                self._keep_part(self._capture, self._window)
        elif self._window:
            self._writer.add_nothing(self._window, None)
        elif unreached and (unreached.reason != "schedule" or not self._any_begun):
            self._explain(unreached)
        self._run.is_profiling = False

    def _is_running(self) -> bool:
        return self._capture.state != "closed" if self._capture else self._window is not None

    def _continue(self, step: int) -> None:
        capture, window = self._capture, self._window
        if capture is None and window and step >= window.stop:  # Only other ranks recorded it.
            self._window = None
            self._writer.add_nothing(window, None)
        if capture is None or window is None or capture.state != "recording":
            return
        capture.end_step()
        if step < window.stop and not capture.limit.is_reached:
            capture.begin_step(step)
            return
        self._closed_at = step
        self._partial = step < window.stop or capture.step not in capture.steps
        with self._pause():
            capture.close()
        if self._partial:
            warn_once(
                f"the profile of {window} ends early on rank {self._run.rank}: step {capture.step} "
                f"{capture.limit.complaint}; keeping {_kept(capture)}, as partial",
                key="max_events",
            )

    def _stop_lingering(self, step: int) -> None:
        capture, window = self._capture, self._window
        if capture is None or window is None or capture.state != "closed":
            return
        needed = self._next if self._next and step >= self._next.start else None
        lingered = step - self._closed_at
        with self._pause():
            seconds = _WORKERS_SECONDS if needed or not lingered else 0.0
            can_stop = capture.calls_have_ended(seconds, ask_gloo=bool(needed or lingered))
        if can_stop:
            self._export(capture, window)
        elif needed and not lingered:
            self._next = None
            self._skip(needed, "calls of the window before are still open; use wait=1 or more")
        elif needed or lingered >= (_LINGER_STEPS_ON_CUDA if capture.on_cuda else _LINGER_STEPS):
            raise NoTraceError(_STILL_OPEN)

    def _begin(self, step: int) -> None:
        if self._next and self._window is None:
            self._window, self._next = self._next, None
            self._any_begun, self._pause_seconds = True, 0.0
            if not (self._is_a_recorder or self._run.rank in self._window.also_ranks):
                return
            if self._writer.is_behind:
                raise NoTraceError("earlier traces are still being written; use a longer wait")
            with self._run.section(Section(PROFILER)):
                self._capture = Capture(self._settings.torch_options, self._settings.max_events)
                self._capture.warm_up()
            self.aftermath.window_began()
        capture, window = self._capture, self._window
        if capture and window and capture.state == "warming" and step >= window.start:
            with self._run.section(Section(PROFILER)):
                capture.start(step)

    def _keep_part(self, capture: Capture, window: PlannedWindow) -> None:
        if not capture.steps:
            if window.reason != "schedule" or not self._any_recorded:
                self._explain(window)
            self._writer.add_nothing(window, "its run ended first")
            self._forget()
            return
        cut_short = capture.state == "recording"
        with self._pause():
            if cut_short:
                self._partial = True
                capture.close()
            if not capture.calls_have_ended(_LAST_WAIT_SECONDS, ask_gloo=True):
                raise NoTraceError(_STILL_OPEN)
        self._export(capture, window, _LAST_WAIT_SECONDS)
        if cut_short and self._run.rank == 0:
            kept = _kept(capture)
            info(f"the run ended inside the profile of {window}: keeping {kept}, as partial")

    def _export(
        self, capture: Capture, window: PlannedWindow, seconds: float = _DEVICE_SECONDS
    ) -> None:
        with self._pause():
            capture.stop(seconds)
            path = f"{self._run.helper.scratch_path()}.json"
            capture.export(path)
        if not os.path.exists(path):  # torch only logs that.
            place = os.path.dirname(path)
            raise NoTraceError(f"torch could not write to {place}; is that disk full or read-only?")
        assert capture.gloo is not None
        with self._pause():
            groups, calls, steps = describe_groups(), capture.gloo.calls(), capture.steps
            unfinished = None if capture.step in steps else capture.step
            capture.release()
        export = Export(
            path, window, steps, unfinished, self._partial, groups, calls, self._pause_seconds
        )
        self._any_recorded = True
        self._writer.add(export)
        # Only now, since another thread may end the run as soon as no window is open.
        self._capture = self._window = None

    def _explain(self, window: PlannedWindow) -> None:
        if self._run.rank == 0:
            hint = "; lower skip_first, wait or warmup" if window.reason == "schedule" else ""
            warn(f"no trace of {window}: the run ended at step {self._queue.step}{hint}")

    def _skip(self, window: PlannedWindow, reason: str) -> None:
        warn_once(f"no trace of {window} on rank {self._run.rank}: {reason}", key=reason)
        self._writer.add_nothing(window, reason)

    def _forget(self) -> None:
        capture, self._capture, self._window = self._capture, None, None
        if capture:
            capture.release()

    def _tell_pace_checks(self, step: int) -> None:
        if self._window or self._next:
            self._calm_from = step + 1 + _DISTURBED_STEPS
            self._run.is_profiling = True
        elif self._calm_from is None or step >= self._calm_from:
            if self._calm_from is not None:
                self._calm_from, self._run.is_profiling = None, False
            self._queue.rest()

    @contextmanager
    def _pause(self) -> Iterator[None]:
        began = time.perf_counter()
        with self._run.section(Section(PROFILER)):
            yield
        self._pause_seconds += time.perf_counter() - began

    @contextmanager
    def _or_give_up(self) -> Iterator[None]:
        """A failure in the block costs the open window, and no later one."""
        reason: str | None = "the profiler failed"
        with shielded("profiling"):
            try:
                yield
                reason = None
            except NoTraceError as error:
                reason = str(error)
        if reason and (window := self._window):
            self._skip(window, reason)
            with shielded("profiling"):
                self._forget()
