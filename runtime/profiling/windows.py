"""Takes the training thread through each window: warm up, record, close, export."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ..guard import shielded
from ..log import info, warn, warn_once
from ..run import Run
from .agenda import Agenda
from .capture import Capture, NoTraceError
from .groups import describe_groups
from .schedule import Window, step_range
from .writer import Export, TraceWriter

_LINGER_STEPS = 2  # For gloo calls that are still open when the window ends.
_PATIENCE_SECONDS = 10.0
_AFTERMATH_STEPS = 2  # The pause lands in the next step, on this rank or through a slower one.


class Windows:
    """Every window that begins ends in exactly one call to the writer: `add` or `add_nothing`."""

    def __init__(
        self, run: Run, agenda: Agenda, torch_options: dict[str, bool], writer: TraceWriter
    ) -> None:
        self._run = run
        self._agenda = agenda
        self._torch_options = torch_options
        self._writer = writer
        self._thread = threading.get_ident()
        self._step: int | None = None
        self._next: Window | None = None  # Begun, while the one before it still lingers.
        self._window: Window | None = None
        self._capture: Capture | None = None
        self._closed_at = 0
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
        with self._or_give_up():
            self._continue(step)
        self._next = self._next or (None if self._is_running() else self._agenda.take(step))
        with self._or_give_up():
            self._stop_lingering(step)
        with self._or_give_up():
            self._begin(step)
        self._tell_pace_checks(step)

    def stop(self) -> None:
        """The run is over: keep what an open window has. Does nothing on another thread."""
        if self._stopped or (self.is_open and threading.get_ident() != self._thread):
            return
        self._stopped = True
        unreached = self._next or self._agenda.upcoming()
        if self._capture and self._window:
            with self._or_give_up():
                self._keep_part(self._capture, self._window)
        elif unreached and (unreached.reason != "schedule" or not self._any_begun):
            self._explain(unreached)
        self._run.signals.profiling = False

    def _is_running(self) -> bool:
        return self._capture is not None and self._capture.state != "closed"

    def _continue(self, step: int) -> None:
        capture, window = self._capture, self._window
        if capture is None or window is None or capture.state != "recording":
            return
        capture.end_step()
        if step < window.stop:
            capture.begin_step(step)
            return
        self._closed_at = step
        with self._pause():
            can_stop = capture.close()
        if can_stop:
            self._export(capture, window)

    def _stop_lingering(self, step: int) -> None:
        capture, window = self._capture, self._window
        if capture is None or window is None or capture.state != "closed":
            return
        needed = self._next if self._next and step >= self._next.start else None
        if step >= self._closed_at + (1 if needed else _LINGER_STEPS):
            self._export(capture, window)
        elif needed:
            self._next = None
            self._skip(needed, "gloo calls of the window before may be open; use wait=2 or more")

    def _begin(self, step: int) -> None:
        if self._next and self._window is None:
            self._window, self._next = self._next, None
            self._any_begun, self._pause_seconds = True, 0.0
            if self._writer.is_behind:
                raise NoTraceError("earlier traces are still being written; use a longer wait")
            with self._run.signals.busy("profiler start"):
                self._capture = Capture(self._torch_options)
                self._capture.warm_up()
        capture, window = self._capture, self._window
        if capture and window and capture.state == "warming" and step >= window.start:
            with self._run.signals.busy("profiler start"):
                capture.start(step)

    def _keep_part(self, capture: Capture, window: Window) -> None:
        if capture.state == "recording":
            with self._pause():
                capture.close()
        if capture.steps:
            self._export(capture, window)
            return
        if capture.state == "closed":
            with self._pause():
                capture.stop(_PATIENCE_SECONDS)
        self._forget()
        if window.reason != "schedule" or not self._any_recorded:
            self._explain(window)
        self._writer.add_nothing(window, "its run ended first")

    def _export(self, capture: Capture, window: Window) -> None:
        with self._pause():
            capture.stop(_PATIENCE_SECONDS)
            path = self._writer.scratch_path()
            capture.export(path)
        if not os.path.exists(path):  # torch only logs that.
            place = os.path.dirname(path)
            raise NoTraceError(f"torch could not write to {place}; is that disk full or read-only?")
        assert capture.gloo is not None
        partial = self._agenda.step < window.stop
        if partial and self._run.rank == 0:
            recorded = step_range(capture.steps[0], capture.steps[-1])
            info(f"the run ended inside the profile of {window}: keeping {recorded}, as partial")
        with self._pause():
            groups, calls, steps = describe_groups(), capture.gloo.calls(), capture.steps
            unfinished = None if capture.step in steps else capture.step
            self._forget()
        export = Export(
            path, window, steps, unfinished, partial, groups, calls, self._pause_seconds
        )
        self._any_recorded = True
        self._writer.add(export)

    def _explain(self, window: Window) -> None:
        if self._run.rank == 0:
            hint = "; lower skip_first, wait or warmup" if window.reason == "schedule" else ""
            warn(f"no trace of {window}: the run ended at step {self._agenda.step}{hint}")

    def _skip(self, window: Window, reason: str) -> None:
        warn_once(f"no trace of {window} on rank {self._run.rank}: {reason}", key=reason)
        self._writer.add_nothing(window, reason)

    def _forget(self) -> None:
        capture, self._capture, self._window = self._capture, None, None
        if capture:
            capture.release()

    def _tell_pace_checks(self, step: int) -> None:
        if self.is_open or self._next:
            self._calm_from = step + 1 + _AFTERMATH_STEPS
            self._run.signals.profiling = True
        elif self._calm_from is None or step >= self._calm_from:
            if self._calm_from is not None:
                self._calm_from, self._run.signals.profiling = None, False
            self._agenda.rest()

    @contextmanager
    def _pause(self) -> Iterator[None]:
        began = time.perf_counter()
        with self._run.signals.busy("profiler export"):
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
