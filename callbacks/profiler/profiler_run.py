"""A profiler's part in one run."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from ...common.log import info, warn
from ...formats.events import CAUSES_OF_WAITING
from ...runtime.profiling.exit_guard import ExitGuard
from ...runtime.profiling.listener import Listener
from ...runtime.profiling.schedule import PlannedWindow
from ...runtime.profiling.settings import Settings
from ...runtime.profiling.window_queue import WindowQueue
from ...runtime.profiling.windows import Windows
from ...runtime.profiling.writer import TraceWriter
from ...runtime.run.finding import Finding
from ...runtime.run.requests import TRIGGERS, BookedWindow, Inbox
from ...runtime.run.run import Member, Run
from ...runtime.steps.phases import PROFILER
from ...runtime.steps.timeline import Section
from ..final_report import leave_run
from .summaries import SummaryCollector, SummaryTransport

_FAILED_FINISH_SECONDS = 60.0
_FAILED_GATHER_SECONDS = 10.0  # The others may be stuck in a collective until this rank exits.
_INBOX_SECONDS, _REMOTE_INBOX_SECONDS = 0.25, 5.0
_MOST_ADDED_RANKS = 8


class ProfilerRun(Member):
    """Made on the training thread."""

    tick_seconds = 0.25

    def __init__(
        self,
        run: Run,
        settings: Settings,
        step: int,
        on_trace_ready: Callable[[str], object] | None,
        analyses: bool,
    ) -> None:
        self.undo = ExitStack()
        """Closed as the run ends."""
        self._run, self._settings, self._pid = run, settings, os.getpid()
        self._output = output = run.output(settings.output_dir)
        self._ticking = threading.RLock()
        self._is_over = False
        self._next_look = 0.0
        # Every rank has the same profilers in the same order.
        earlier = [each._output for each in run.members if isinstance(each, ProfilerRun)]
        name, recorders = f"profiler-{len(earlier)}", settings.recorders(run.world_size)
        if not recorders and run.rank == 0:
            warn(f"nothing is recorded: a job of {run.world_size} ranks has none of `ranks`")
        self._summaries: SummaryTransport | None = None
        if analyses and run.rank == 0:
            self._summaries = SummaryCollector(run, f"{name}/summaries", output.folder, settings)
        elif analyses:
            self._summaries = SummaryTransport(run, f"{name}/summaries")
        deliver = self._summaries.deliver if self._summaries else None
        self._queue = WindowQueue(replace(settings.schedule, origin=step))
        self._writer = TraceWriter(run, output, settings, on_trace_ready, deliver)
        self.windows = Windows(run, self._queue, settings, self._writer)
        self._listener = Listener(run.link, name, self._queue, recorders, settings.cooldown_seconds)
        self._exit_guard = ExitGuard(self.windows.stop)
        self._inbox = (
            Inbox(output.folder, run.id, TRIGGERS)
            if run.rank == 0 and output not in earlier
            else None
        )
        if self._inbox and output.folder.is_local:  # A trigger works from the first step on.
            output.later(self._inbox.beat)
            output.flush(1.0)
        run.join(self)

    def mark_step(self, done: int) -> None:
        self._queue.step = done
        windows = self.windows
        if windows.aftermath.is_watching:
            windows.aftermath.mark(done, self._run.is_profiling)
        if done >= self._queue.due:
            windows.advance(done)

    def tick(self) -> None:
        if self._is_over or self._exit_guard.thread_has_ended:
            self.abandon(is_exiting=False)
        elif self._ticking.acquire(blocking=False):
            try:
                self._listen()
            finally:
                self._ticking.release()

    def on_section(self, section: Section, begins: bool) -> None:
        if section.name != PROFILER:
            self.windows.leave_out(begins)

    def on_finding(self, finding: Finding) -> None:
        if self._settings.on_slowdown and finding.kind in ("straggler", "slowdown"):
            self._listener.on_slowdown(finding.kind, finding.ranks[:_MOST_ADDED_RANKS])
        if finding.kind in CAUSES_OF_WAITING and isinstance(self._summaries, SummaryCollector):
            self._summaries.supersede_verdict()

    def abandon(self, is_exiting: bool) -> None:
        self.end(failed=True)
        if is_exiting:
            self.windows.give_up()  # It is still open if a daemon thread trains.
        elif self.windows.is_open:
            self._exit_guard.interrupt()

    def end(self, failed: bool) -> None:
        """From any thread. Only the training thread can stop an open window, so that is left."""
        if os.getpid() != self._pid:
            return
        self.windows.stop()
        if self.windows.is_open:
            self._is_over = True
            return
        with self._ticking:
            if self in self._run.members:
                self._finish(failed)

    def _listen(self) -> None:
        if self._inbox and time.monotonic() >= self._next_look:
            is_local = self._output.folder.is_local
            self._next_look = time.monotonic() + (
                _INBOX_SECONDS if is_local else _REMOTE_INBOX_SECONDS
            )
            self._output.later(self._look_for_requests)
        self._listener.tick()
        if self._summaries:
            self._summaries.tick(self._writer.worker)
        if not self.windows.is_open and self._writer.worker.wait(0):
            self._run.helper.rest()

    def _look_for_requests(self) -> None:
        if inbox := self._inbox:
            inbox.beat()
            for request in inbox.new_requests():
                self._listener.on_trigger(partial(self._answer, inbox, request))

    def _answer(self, inbox: Inbox, request: str, window: PlannedWindow) -> None:
        folder = self._output.folder.url(f"traces/{window.name(self._run.id)}")
        answer = BookedWindow(list(range(window.start, window.stop)), folder)
        self._output.later(partial(inbox.answer, request, answer))

    def _finish(self, failed: bool) -> None:
        self.undo.close()
        self._exit_guard.cancel()
        inbox, self._inbox, summaries = self._inbox, None, self._summaries
        if inbox:
            self._output.later(inbox.close)
        seconds = self._settings.finish_seconds
        seconds = min(seconds, _FAILED_FINISH_SECONDS) if failed else seconds
        if collector := summaries if isinstance(summaries, SummaryCollector) else None:
            collector.gather_until = time.monotonic() + seconds / 2  # The rest is for the analysis.
            if failed:
                collector.gather_seconds = min(collector.gather_seconds, _FAILED_GATHER_SECONDS)
        with self._run.section(Section(PROFILER)):
            if not self._has_drained(seconds, awaits_rank_0=not failed or collector is not None):
                warn(
                    f"rank {self._run.rank} leaves its last trace unfinished: finish_seconds is "
                    f"over; run `stepwatch analyze {self._output.folder.location}`"
                )
                self._writer.worker.cancel()
        for line in collector.verdict if collector else ():
            info(line)
        leave_run(self._run, self)

    def _has_drained(self, seconds: float, awaits_rank_0: bool) -> bool:
        deadline, worker = time.monotonic() + seconds, self._writer.worker
        while time.monotonic() < deadline:
            was_idle = worker.wait(0.02)
            if self._summaries:
                self._summaries.tick(worker)
            is_done = self._summaries is None or self._summaries.is_done or not awaits_rank_0
            if was_idle and is_done and worker.wait(0):
                return True
            time.sleep(0.01)
        return False
