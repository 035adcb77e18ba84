"""Everything that a profiler callback has alive during one run."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from ...common.log import info
from ...common.ticker import Ticker
from ...formats.run_folder import ANSWER_SECONDS
from ...runtime.profiling.exchange import SummaryTransport
from ...runtime.profiling.exit_guard import ExitGuard
from ...runtime.profiling.listener import Listener
from ...runtime.profiling.requests import Inbox
from ...runtime.profiling.settings import Settings
from ...runtime.profiling.window_queue import Offer, WindowQueue
from ...runtime.profiling.windows import Windows
from ...runtime.profiling.writer import TraceWriter
from ...runtime.run.run import Run
from ...runtime.run.signals import Signals
from ..closing import close_run

_FAILED_FINISH_SECONDS = 60.0
_STORE_SECONDS = 20.0  # Reached only if the store's host is frozen.

# The folders of each run's profilers. Every rank has the same profilers in the same order.
_folders: weakref.WeakKeyDictionary[Signals, list[str]] = weakref.WeakKeyDictionary()


class ProfilerRun:
    """Made on the training thread."""

    def __init__(
        self,
        run: Run,
        settings: Settings,
        step: int,
        on_trace_ready: Callable[[str], object] | None,
        make_courier: Callable[[Run, str], SummaryTransport | None],
        still_running: Callable[[], bool] | None,
    ) -> None:
        self._run = run
        self.undo = ExitStack()
        """Closed as the run ends."""
        self._finish_seconds = settings.finish_seconds
        self._still_running = still_running or (lambda: True)
        self._ending = threading.Lock()
        self._ended = False

        earlier = _folders.setdefault(run.signals, [])
        name = f"profiler-{len(earlier)}"
        takes_triggers = run.rank == 0 and run.folder.location not in earlier
        earlier.append(run.folder.location)
        inbox = Inbox(run.folder, run.id) if takes_triggers else None

        self.queue = WindowQueue(replace(settings.schedule, origin=step))
        self._courier = make_courier(run, f"{name}/summaries")
        self._writer = TraceWriter(run, settings, on_trace_ready, self._courier)
        self.windows = Windows(run, self.queue, settings, self._writer)
        self._listener = Listener(
            run, f"{name}/windows", self.queue, inbox, settings.cooldown_seconds
        )
        self._exit_guard = ExitGuard(self.windows.stop, self._at_exit)
        self._ticker = Ticker(
            "triggers", self._listener.poll_seconds, self._tick, finish=self._listener.close
        )
        self.queue.await_decision = self._await_decision
        run.signals.on_section.append(self.windows.leave_out)
        self.undo.callback(run.signals.on_section.remove, self.windows.leave_out)
        if settings.on_slowdown:
            run.signals.on_slowdown.append(self._listener.on_slowdown)
        if inbox and run.folder.is_local:  # A trigger works from the first step on.
            run.folder.writer.submit(inbox.beat, ANSWER_SECONDS)
            run.folder.writer.wait(1.0)
        self._ticker.start()

    def end(self, failed: bool) -> None:
        self.windows.stop()
        if self.windows.is_open:  # This is not the training thread, and only that can stop it.
            self._still_running = lambda: False
            return
        with self._ending:
            self._finish(failed)

    def mark_step(self, done: int) -> None:
        self.queue.step = done
        windows = self.windows
        if windows.aftermath.is_watching:
            windows.aftermath.mark(done, self._run.signals.profiling)
        if done >= self.queue.due:
            windows.advance(done)

    def _at_exit(self) -> None:
        self.end(failed=True)
        self.windows.give_up()  # It is still open if a daemon thread trains.

    def _await_decision(self, offer: Offer) -> None:
        """Rare: training has reached proposed steps before this rank has heard the result."""
        with self._run.signals.busy("profiler start"):
            self._ticker.wake()
            offer.decided.wait(_STORE_SECONDS)

    def _tick(self) -> None:
        if self._still_running() and not self._exit_guard.thread_has_ended:
            self._listener.tick()
        elif self.windows.is_open:
            self._exit_guard.interrupt()
        elif self._ending.acquire(blocking=False):  # Whoever holds it is waiting for this thread.
            try:
                self.windows.stop()
                self._finish(failed=True)
            finally:
                self._ending.release()

    def _finish(self, failed: bool) -> None:
        if self._ended:
            return
        self._ended = True
        self.undo.close()
        seconds = self._finish_seconds
        seconds = min(seconds, _FAILED_FINISH_SECONDS if failed else threading.TIMEOUT_MAX)
        deadline = time.monotonic() + seconds
        with self._run.signals.busy("profiler analysis"):
            self._ticker.stop(min(_STORE_SECONDS, seconds / 2))
            if self._courier:
                self._courier.end_by(deadline, failed)
            self._writer.close(deadline)
            verdict = self._courier.close() if self._courier else []
            close_run(self._run)
        self._exit_guard.cancel()
        for line in verdict:
            info(line)
