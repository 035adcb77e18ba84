"""Hands progress to sinks, each on a thread of its own, so that none holds up anything else."""

import threading
import time
from collections.abc import Callable, Sequence

from ...common.log import warn
from ...common.ticker import leave_python_traces
from ...formats.progress import Progress
from .sink_errors import SinkError

Sink = Callable[[Progress], object]

FINAL_WAIT_SECONDS = 4.5  # Leaves room within the 5 s that are promised.
_FINAL_ATTEMPTS = 3
_FINAL_RETRY_SECONDS = 0.2
_LONGEST_FINAL_RETRY_SECONDS = 0.5
_FIRST_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 15.0


class PercentSink:
    """Calls `callback(percent)` whenever the percentage is known and has moved."""

    needs_its_process = True

    def __init__(self, callback: Callable[[float], object]) -> None:
        self._callback = callback
        self._last: float | None = None

    def __call__(self, progress: Progress) -> None:
        if progress.percent is not None and progress.percent != self._last:
            self._callback(progress.percent)
            self._last = progress.percent


class SinkWorker:
    """Serves one sink: the first update, then always the newest, and the last one.

    A sink may have `open()`, called here on the creating thread, and `min_seconds` between calls.
    """

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        # Never the repr, which may hold a token.
        name = f"sink {getattr(sink, '__qualname__', type(sink).__name__)}"
        self._name = "update_progress_callback" if isinstance(sink, PercentSink) else name
        self._newest = Progress()
        self._changed = threading.Condition()
        self._deadline: float | None = None
        self._has_warned = False
        self._retry_at: float | None = None  # After a failure that may pass.
        self._thread: threading.Thread | None = None
        if callable(open_sink := getattr(sink, "open", None)):
            self._attempt(open_sink)

    def send(self, progress: Progress, deadline: float | None = None) -> None:
        """Offer an update. One with a `deadline` is the last, and is retried until then."""
        with self._changed:
            if self._deadline is not None:
                return
            self._newest, self._deadline = progress, deadline
            self._changed.notify()
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._serve, args=(progress,), name="stepwatch-sink", daemon=True
                )
                self._thread.start()

    def wait(self, deadline: float) -> None:
        if self._thread is not None:
            self._thread.join(max(deadline - time.monotonic(), 0.0))
            if self._thread.is_alive():
                self._warn("is still busy; the run ends without waiting for its final update")

    def _serve(self, progress: Progress) -> None:
        pause = _FIRST_RETRY_SECONDS
        while self._deadline is None or progress is not self._newest:
            delivered = self._attempt(self._sink, progress)
            with self._changed:
                if delivered:
                    pause = _FIRST_RETRY_SECONDS
                    self._wait_for_news(progress)
                else:
                    leave_python_traces()
                    self._changed.wait_for(lambda: self._deadline is not None, self._wait(pause))
                    pause = min(pause * 2, _LONGEST_RETRY_SECONDS)
                progress = self._newest
        self._deliver_the_last(progress, self._deadline)

    def _deliver_the_last(self, progress: Progress, deadline: float) -> None:
        """A failure that may pass is retried until the deadline, and any other a few times."""
        attempts, wait = 0, self._wait(0.0)
        while attempts < _FINAL_ATTEMPTS or self._retry_at is not None:
            if wait and time.monotonic() + wait > deadline:
                break
            time.sleep(wait)
            if self._attempt(self._sink, progress):
                return
            attempts += 1
            wait = self._wait(min(_FINAL_RETRY_SECONDS * attempts, _LONGEST_FINAL_RETRY_SECONDS))
        if self._retry_at is not None:
            warn(f"{self._name} did not take the run's final update in time")

    def _wait(self, least: float) -> float:
        """No call comes sooner than the target has asked for."""
        return max(least, (self._retry_at or 0.0) - time.monotonic())

    def _wait_for_news(self, sent: Progress) -> None:
        def is_urgent() -> bool:
            leave_python_traces()  # Each sleep follows a call of this.
            newest = self._newest
            has_news = newest.state != sent.state or newest.alerts != sent.alerts
            return has_news or self._deadline is not None

        self._changed.wait_for(is_urgent, getattr(self._sink, "min_seconds", 0.0))
        self._changed.wait_for(lambda: self._newest is not sent or self._deadline is not None)

    def _attempt(self, call: Callable[..., object], *arguments: Progress) -> bool:
        self._retry_at = None
        try:
            call(*arguments)
        except (Exception, SystemExit) as error:  # noqa: BLE001
            if isinstance(error, SinkError) and error.retry_after is not None:
                self._retry_at = time.monotonic() + error.retry_after
            self._warn(f"failed ({type(error).__name__}: {error}); it will be tried again")
            return False
        return True

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"{self._name} {problem}")


def finish(workers: Sequence[SinkWorker], progress: Progress) -> None:
    """Send the last update to all, and wait for them together for a bounded time."""
    deadline = time.monotonic() + FINAL_WAIT_SECONDS
    for worker in workers:
        worker.send(progress, deadline)
    for worker in workers:
        worker.wait(deadline)
