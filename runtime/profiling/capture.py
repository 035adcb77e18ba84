"""One use of torch.profiler, in the one order of calls that cannot crash the process.

Each window has a fresh profiler with no schedule and no handler. It is stopped once, on the thread
that started it, and is not touched again after another profiler has taken over.
"""

from __future__ import annotations

import os
import sys
import time
from typing import Any, Literal

from . import torch_state
from .groups import GlooWatch

_TAKEN_OVER = "another profiler ran during it"
_QUICK_SECONDS = 5.0


class NoTraceError(Exception):
    """Why a window gives no trace."""


class Capture:
    """Raises NoTraceError where the profiler is not ours to use. `release` is always safe."""

    def __init__(self, torch_options: dict[str, bool]) -> None:
        import torch

        if not torch_state.can_tell():
            raise NoTraceError(f"torch {torch.__version__} cannot tell if its profiler is free")
        if (
            torch_state.thread_is_recorded()
            or torch_state.is_claimed()
            or torch_state.another_is_unfinished(None, or_waiting=True)
        ):
            raise NoTraceError("another profiler is running, and a process can have only one")
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or each start and stop prints a line.
        activities = set(torch.profiler.supported_activities())
        if not torch.cuda.is_initialized():  # Stopping would create a CUDA context.
            activities.discard(torch.profiler.ProfilerActivity.CUDA)
        self._profiler = torch_state.new_profiler(activities=activities, **torch_options)
        self._marker: Any = None
        self.state: Literal["new", "warming", "recording", "closed", "over"] = "new"
        self.gloo: GlooWatch | None = None
        self.steps: list[int] = []
        """The steps that were recorded to their end."""
        self.step: int | None = None
        """The step whose marker was opened last."""

    def warm_up(self) -> None:
        self._profiler.prepare_trace()
        self.state = "warming"
        torch_state.claim(True)  # torch leaves it clear until it records.

    def start(self, step: int) -> None:
        self._check_still_ours()
        self.gloo = GlooWatch()
        self.state = "recording"
        _recording.add(self)
        self._profiler.start_trace()
        torch_state.claim(True)
        self.begin_step(step)

    def begin_step(self, step: int) -> None:
        import torch

        self.step = step
        self._marker = torch.profiler.record_function(f"ProfilerStep#{step}").__enter__()

    def end_step(self) -> None:
        if not torch_state.claim_is_ours():
            raise NoTraceError(_TAKEN_OVER)
        self._close_marker()
        if self.step is not None:
            self.steps.append(self.step)

    def close(self) -> bool:
        """Record nothing more. Return whether it is safe to stop now, with no gloo call open."""
        self._check_still_ours()
        self._close_marker()
        self.state = "closed"
        torch_state.pass_events(False)
        assert self.gloo is not None
        self.gloo.close()
        return self.gloo.wait_for_collectives(_QUICK_SECONDS) and not self.gloo.has_untracked_calls

    def stop(self, patience_seconds: float) -> None:
        self._check_still_ours()
        assert self.gloo is not None
        self.gloo.wait_for_collectives(patience_seconds)
        if self.gloo.has_untracked_calls:
            time.sleep(0.02)  # With no flight recorder, the workers' only chance to finish.
        self._end()
        self._profiler.stop_trace()

    def export(self, path: str) -> None:
        self._profiler.export_chrome_trace(path)

    def release(self) -> None:
        """Give the profiler up in whatever state it is, without a trace."""
        state = self.state
        if state not in ("new", "over"):
            ours = self._is_still_ours()
            # One that came and went on another thread has left this thread recording.
            left_on = (
                torch_state.thread_is_recorded()
                and not torch_state.is_claimed()
                and not torch_state.another_is_unfinished(self._profiler, or_waiting=False)
            )
            self._close_marker()
            self._end()
            if ours and state == "warming":
                self._profiler.start_trace()  # torch has no other way out of a warm-up.
            if left_on:
                self._profiler.prepare_trace()  # Stopping without a session would crash.
            if ours or left_on:
                self._profiler.stop_trace()
            elif torch_state.claim_is_ours():
                torch_state.claim(False)
        self._profiler.profiler = None  # The events are in a cycle, and can take gigabytes.

    def _check_still_ours(self) -> None:
        if not self._is_still_ours():
            raise NoTraceError(_TAKEN_OVER)

    def _is_still_ours(self) -> bool:
        return (
            torch_state.claim_is_ours()
            and torch_state.thread_is_recorded() == (self.state != "warming")
            and not torch_state.another_is_unfinished(self._profiler, or_waiting=False)
        )

    def _close_marker(self) -> None:
        marker, self._marker = self._marker, None
        if marker is not None:
            marker.__exit__(None, None, None)

    def _end(self) -> None:
        if self.state == "closed":
            torch_state.pass_events(True)
        self.state = "over"
        _recording.discard(self)


_recording: set[Capture] = set()


def _stop_recording_in_child() -> None:
    """A loader's worker that is forked inside a window would collect events all its life."""
    if _recording:
        _recording.clear()
        torch_state.pass_events(False)
        sys.setprofile(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_recording_in_child)
