"""One use of torch.profiler, in the one order of calls that cannot harm the process.

Each window has a fresh profiler with no schedule and no handler. It ends in one of two ways.
`stop` makes a trace, for which torch frees the events, so no call may be open then. `release` is
safe at any moment: it leaves the events to the calls that still need them.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch

from ...analysis.readers.kineto.names import AFTER_LAST_STEP, LEFT_OUT
from ...common.forks import at_fork
from ...common.guard import shielded
from ...common.polling import comes_true
from . import device, profiler_state
from .event_limit import EventLimit
from .forked_exit import protect_forked_children
from .groups import GlooWatch
from .open_calls import OpenCalls, end_annotations, live_annotations, too_many_are_open

_TAKEN_OVER = "another profiler ran during it"


class NoTraceError(Exception):
    """Why a window gives no trace."""


class Capture:
    """Raises NoTraceError where the profiler is not ours to use."""

    def __init__(self, torch_options: dict[str, bool], max_events: int) -> None:
        if not profiler_state.can_tell():
            raise NoTraceError(f"torch {torch.__version__} cannot tell if its profiler is free")
        if too_many_are_open():
            raise NoTraceError("calls that began in earlier windows are still open")
        self.state: Literal["new", "warming", "recording", "closed", "over"] = "new"
        self.on_cuda = device.is_in_use()
        self.gloo: GlooWatch | None = None
        self.limit = EventLimit(max_events, self._mute)
        self.steps: list[int] = []
        """The steps that were recorded to their end."""
        self.step: int | None = None
        """The step whose marker was opened last."""
        self._options = torch_options
        self._profiler: Any = None
        self._calls = OpenCalls()
        self._undo = ExitStack()
        self._marker: Any = None
        self._gap_marker: Any = None
        self._gap_depth = 0
        self._annotations: list[Any] | None = None
        self._lock = threading.RLock()  # The job can start a profiler on any thread.
        self._in_use = self._has_session = self._gave_way = self._muted = self._detached = False

    def warm_up(self) -> None:
        with self._using_torch():
            profiler_state.before_each_start(self._undo, self.give_way)
            if (
                profiler_state.thread_is_recorded()
                or profiler_state.is_claimed()
                or profiler_state.another_is_unfinished(None)
            ):
                raise NoTraceError("another profiler is running, and a process can have only one")
            protect_forked_children()
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or each start and stop prints a line.
            activities = set(torch.profiler.supported_activities())
            if not self.on_cuda:  # Stopping would create a CUDA context.
                activities.discard(torch.profiler.ProfilerActivity.CUDA)
            self._profiler = profiler_state.new_profiler(activities=activities, **self._options)
            self.state = "warming"
            _alive.add(self)
            self._open_session()

    def start(self, step: int) -> None:
        with self._using_torch():
            self._end_gap()
            self._open_session()
            end_annotations(live_annotations())  # An earlier profiler may have freed their events.
            self.gloo = GlooWatch()
            self.state = "recording"
            self._profiler.start_trace()
            profiler_state.mark_attached(True)
            self._calls.follow(True)
            self.limit.start()
        self.begin_step(step)

    def begin_step(self, step: int) -> None:
        self.step = step
        self._marker = _open_marker(f"ProfilerStep#{step}")

    def end_step(self) -> None:
        with self._using_torch():
            self._end_gap()  # What holds whole steps is training, whatever it is called.
            self._close_markers()
            if self.step is not None and not self._muted:
                self.steps.append(self.step)

    def leave_out(self, begins: bool) -> None:
        """Something that is no training begins or ends. These may nest."""
        with self._using_torch():
            if self.state == "closed" or self._muted:
                return
            if not begins:
                if self._gap_depth <= 1:
                    self._end_gap()
                else:
                    self._gap_depth -= 1
                return
            self._gap_depth += 1
            if self._gap_depth == 1 and self.state == "recording":
                self._gap_marker = _open_marker(LEFT_OUT)
                self._pass_events(False)
            elif self.state == "warming" and self.on_cuda and not device.is_capturing():
                self._close_session()  # CUPTI collects during a warm-up, and its buffers fill.

    def close(self) -> None:
        """Record nothing more. Calls that are open can still end."""
        with self._using_torch():
            self.limit.stop()
            if self.limit.is_far_exceeded or (self.limit.is_reached and not self.steps):
                raise NoTraceError(f"step {self.step} {self.limit.complaint}")
            if profiler_state.another_is_unfinished(self._profiler):  # It marks steps of its own.
                raise NoTraceError(_TAKEN_OVER)
            self._close_markers()
            self.state = "closed"
            if self.on_cuda:  # Kernels are recorded until the stop.
                profiler_state.pass_events(True)
                self._gap_marker = _open_marker(AFTER_LAST_STEP)
            self._pass_events(False)
            assert self.gloo is not None
            self.gloo.close()

    def calls_have_ended(self, seconds: float, ask_gloo: bool) -> bool:
        """`ask_gloo` sees through handles that the job keeps of finished collectives."""
        gloo = self.gloo if ask_gloo and not self.on_cuda else None
        return comes_true(
            lambda: self._calls.have_ended() or bool(gloo and gloo.all_have_ended()), seconds
        )

    def stop(self, device_seconds: float) -> None:
        """Only once the calls have ended."""
        if self.on_cuda and device.is_capturing():
            raise NoTraceError("it would end inside a CUDA graph capture")
        if self.on_cuda and not comes_true(device.has_caught_up, device_seconds):
            raise NoTraceError("collectives are still pending on the GPU")
        with self._using_torch():
            self._close_markers()
            end_annotations(live_annotations())
            profiler_state.stop(self._profiler)
            self.state, self._has_session = "over", False

    def export(self, path: str) -> None:
        with self._lock:
            self._profiler.profiler.kineto_results.save(path)

    def give_way(self) -> None:
        """From any thread: leave torch's profiler free for one that starts there next."""
        with shielded("giving way to another profiler"), self._lock:
            if not self._in_use:
                self._gave_way = True
                self._let_go()

    def release(self) -> None:
        """On the training thread, in any state. Waits for no call and no device."""
        self.limit.stop()
        with self._lock, self._undo:
            _alive.discard(self)
            self._let_go()
            self.state = "over"
            if self._profiler is not None:
                self._profiler.profiler = None  # The events are in a cycle, and can be large.

    def _let_go(self) -> None:
        if self._annotations is None and self.state in ("recording", "closed"):
            self._annotations = live_annotations()  # Later ones belong to the other profiler.
        if self.state != "new" and profiler_state.is_attached():
            self._close_markers()
            end_annotations(self._annotations or [])
            self._calls.follow(False)
            # A backward pass puts the thread's state back as it ends, so this can come twice.
            profiler_state.detach(again=self._detached)
            self._detached = True
            if self._options["with_stack"]:
                sys.setprofile(None)
        self._close_session()

    def _open_session(self) -> None:
        if not self._has_session:
            self._profiler.profiler = None  # Or torch warns that it drops the last one's events.
            self._profiler.prepare_trace()
            self._has_session = True
            profiler_state.claim(True)  # torch leaves it clear until it records.

    def _close_session(self) -> None:
        if self._has_session:
            self._has_session = False
            profiler_state.claim(False)
            profiler_state.end_session()

    def _end_gap(self) -> None:
        self._gap_depth = 0
        if self._gap_marker is not None:
            self._pass_events(not self._muted)
            _close_marker(self._gap_marker)
            self._gap_marker = None
        elif self.state == "warming" and not (self.on_cuda and device.is_capturing()):
            self._open_session()

    def _mute(self) -> None:
        """On the training thread, anywhere in a step that has too many events."""
        if self.state == "recording" and not (self._in_use or self._gave_way):
            self._muted = True
            self._pass_events(False)

    def _pass_events(self, enabled: bool) -> None:
        profiler_state.pass_events(enabled)
        self._calls.follow(enabled)

    def _close_markers(self) -> None:
        _close_marker(self._gap_marker)
        _close_marker(self._marker)
        self._marker = self._gap_marker = None

    @contextmanager
    def _using_torch(self) -> Iterator[None]:
        with self._lock:
            if self._gave_way:
                raise NoTraceError(_TAKEN_OVER)
            self._in_use = True
            try:
                yield
            finally:
                self._in_use = False


def _open_marker(name: str) -> Any:
    return torch.profiler.record_function(name).__enter__()


def _close_marker(marker: Any) -> None:
    if marker is not None:
        marker.__exit__(None, None, None)


_alive: set[Capture] = set()


def _stop_recording_in_child() -> None:
    """A loader's worker that is forked inside a window would collect events all its life."""
    while _alive:
        capture = _alive.pop()
        capture._lock = threading.RLock()
        if profiler_state.is_attached():
            profiler_state.pass_events(False)
            sys.setprofile(None)


at_fork(after_in_child=_stop_recording_in_child)
