"""One run of a monitor: its watches, its thread and all that it tells the outside."""

from __future__ import annotations

import atexit
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from ...common.forks import fork_safe
from ...common.guard import guarded, shielded
from ...common.log import info
from ...common.processes import pid_namespace
from ...common.ticker import Ticker
from ...formats.progress import Alert, Progress, State
from ...runtime.progress.sink_worker import PercentSink, ProgressFile, Sink, SinkWorker, finish
from ...runtime.progress.text import logger_figures, progress_line, summary_lines
from ...runtime.progress.tracker import Readings, Tracker
from ...runtime.run.run import Run
from ...runtime.stalls.watch import StallWatch
from ...runtime.steps import phases
from ...runtime.steps.recorder import Recorder
from ...runtime.stragglers.watch import PaceWatch
from ..closing import close_run

if TYPE_CHECKING:
    from .base import BaseMonitor

_TICK_SECONDS = 0.5
_TICK_SECONDS_WITH_PEERS = 0.1  # A straggler is named within 40 steps.
_SHORTEST_TICK_SECONDS = 0.01
_OLDEST_FIGURES_SECONDS = 1.0
_ALERTS_KEPT = 20
_open_runs: list[MonitoredRun] = []


class MonitoredRun:
    """Of two monitors on one run the first leads: it alone watches, logs and writes files."""

    def __init__(
        self,
        monitor: BaseMonitor,
        run: Run,
        recorder: Recorder,
        tracker: Tracker,
        still_running: Callable[[], bool] | None,
    ) -> None:
        self.recorder = recorder
        self.tracker = tracker
        self.undo = ExitStack()
        """Takes our hooks off the framework's objects when the run ends."""
        self.final: Readings | None = None
        self._monitor = monitor
        self._run = run
        self._pid = os.getpid()
        self._still_running = still_running
        self._leader = next((each for each in _open_runs if each._run.id == run.id), None)
        self._alerts: tuple[Alert, ...] = ()
        self._alerting = fork_safe(threading.Lock())
        self._stalls: StallWatch | None = None
        self._pace: PaceWatch | None = None
        self._sinks: list[SinkWorker] = []
        self._file: list[SinkWorker] = []
        self._lines: deque[Progress] = deque()
        self._sent = Progress()
        self._sent_at = self._filed_at = -math.inf
        self._logged_at = recorder.clock()
        self._was_profiling = False
        self._closing = threading.RLock()
        self._figures: dict[str, float] = {}
        self._figures_expire = -math.inf
        seconds = _TICK_SECONDS_WITH_PEERS if run.has_store else _TICK_SECONDS
        seconds = min(seconds, monitor.progress_seconds / 2, monitor.log_seconds / 2)
        self._ticker = Ticker("monitor", max(seconds, _SHORTEST_TICK_SECONDS), self.tick)

    @property
    def leads(self) -> bool:
        return self._leader is None

    @property
    def is_logging_rank(self) -> bool:
        return self.leads and self._run.rank == 0

    def start(self, stage: str, framework: str, platform_sinks: Iterable[Sink]) -> None:
        run, monitor = self._run, self._monitor
        _open_runs.append(self)
        run.signals.on_busy.append(self.recorder.interrupt)
        self.undo.callback(run.signals.on_busy.remove, self.recorder.interrupt)
        run.signals.recorders.append(self.recorder)
        self.undo.callback(run.signals.recorders.remove, self.recorder)
        if self.leads:
            place = {"rank": run.rank, "world_size": run.world_size, "host": run.host}
            place |= {"pid": self._pid, "pid_namespace": pid_namespace()}
            run.events.write("start", stage=stage, framework=framework, **place)
            self._start_watches()
        if run.rank == 0:
            sinks = [*monitor.sinks, *(platform_sinks if self.leads else ())]
            if monitor.update_progress_callback is not None:
                sinks.append(PercentSink(monitor.update_progress_callback))
            self._sinks = [SinkWorker(sink) for sink in sinks]
            self._file = [SinkWorker(ProgressFile(run.folder))] if self.leads else []
        self._ticker.start()

    def _start_watches(self) -> None:
        monitor = self._monitor
        with shielded("starting the watchdog"):
            self._stalls = StallWatch(
                self._run,
                self.recorder,
                stall_seconds=monitor.stall_seconds,
                stall_factor=monitor.stall_factor,
                grace_seconds=monitor.grace_seconds,
                abort_seconds=monitor.abort_seconds,
                on_stall=monitor.on_stall or "log",  # None in a copy that lost its callable.
                on_alert=self._on_alert,
                still_running=lambda: not self._is_abandoned(),
            )
            self._stalls.start()
        with shielded("starting to watch the pace"):
            self._pace = PaceWatch(self._run, self.recorder, self._on_alert)
            self._pace.start()

    def is_stalling(self) -> bool:
        stalls = (self._leader or self)._stalls
        return self.final is None and stalls is not None and stalls.is_stalling()

    def read(self) -> Readings:
        state: State = "stalled" if self.is_stalling() else "running"
        return self.final or self.tracker.read(state, (self._leader or self)._alerts)

    @guarded
    def figures(self) -> dict[str, float]:
        """The training thread asks, so those of the last moments are given again."""
        now = self.recorder.clock()
        if self.is_logging_rank and now >= self._figures_expire:
            progress = self.read().progress
            self._figures = logger_figures(progress, self.recorder.communication)
            self._figures_expire = now + min(progress.elapsed_seconds / 4, _OLDEST_FIGURES_SECONDS)
        return dict(self._figures)

    def send_first(self) -> None:
        """The training thread calls this once the plan is known, to say where the run begins."""
        if self._sinks:
            self._send(self.read().progress)

    def log_soon(self) -> None:
        if self.is_logging_rank:
            self._logged_at = self.recorder.clock()
            self._lines.append(self.read().progress)
            self._ticker.wake()

    def tick(self) -> None:
        if self._is_abandoned():
            self.close("failed", wait=False)
            return
        profiling = self._run.signals.profiling
        self.tracker.disturbed = profiling or self._was_profiling
        self._was_profiling = profiling
        self._pass_on_news()
        if self._run.rank != 0:
            return
        now, monitor = self.recorder.clock(), self._monitor
        if self.tracker.plans.plan is not None and now - self._logged_at >= monitor.log_seconds:
            self.log_soon()
        self._log_lines()
        has_news = (self._leader or self)._alerts is not self._sent.alerts
        has_news |= self.is_stalling() != (self._sent.state == "stalled")
        is_due = self._sent_at > -math.inf and now - self._sent_at >= monitor.progress_seconds
        if has_news or (is_due and self._sinks):
            self._send(self.read().progress)
        if self._file and (has_news or now - self._filed_at >= 1.0):
            self._filed_at = now
            self._file[0].send(self.read().progress)

    def close(self, state: State, wait: bool = True) -> None:
        """End the run, from any thread. Without `wait`, leave it to one that is already at it."""
        if os.getpid() != self._pid or not self._closing.acquire(blocking=wait):
            return
        try:
            if self not in _open_runs:
                return
            _open_runs.remove(self)
            if self._stalls:
                with shielded("stopping the watchdog"):
                    self._stalls.close(state)
            self._ticker.stop(wait_seconds=1.0)
            with shielded("removing our hooks"):
                self.undo.close()
            with shielded("reporting the end of the run"):
                self._conclude(state)
            if self._pace:
                self._pace.close()
            self._still_running = None
            close_run(self._run)
        finally:
            self._closing.release()

    def _conclude(self, state: State) -> None:
        if self.final is not None:
            return
        phase = self.recorder.position().phase
        self.recorder.enter(phases.ENDING)
        self._pass_on_news(final=True)
        reading = self.tracker.read(state, (self._leader or self)._alerts)
        progress = replace(reading.progress, phase=phase)
        self.final = reading._replace(progress=progress)
        if self.leads:
            self._summarise(state, progress)
        finish([*self._sinks, *self._file], progress)

    def _summarise(self, state: State, progress: Progress) -> None:
        phase_totals, wall = self.tracker.phase_totals, progress.elapsed_seconds
        productive = phase_totals.productive_seconds(self.tracker.trains)
        is_blind = (
            self.tracker.trains and self._run.world_size > 1 and not self.recorder.sees_waiting
        )
        productive = None if is_blind else productive
        share = min(productive / wall, 1.0) if wall and productive is not None else None
        totals, communication = phase_totals.totals(), self.recorder.communication
        if state == "failed" and (unfinished := self.recorder.unfinished_seconds):
            totals[phases.UNFINISHED] = unfinished
        self._run.events.write(
            "end",
            state=state,
            wall_seconds=wall,
            productive_share=share,
            phase_seconds=totals,
            sections=sorted(phase_totals.sections),
            communication=communication,
        )
        if self.is_logging_rank:
            self._lines.append(progress)
            self._log_lines()
            for line in summary_lines(
                f"{progress.stage} {state}",
                wall,
                share,
                totals,
                communication,
                phase_totals.sections,
            ):
                info(line)
            if is_blind:
                info("no productive share: without DDP, waiting cannot be told from work")

    def _is_abandoned(self) -> bool:
        still_running = self._still_running
        return still_running is not None and not still_running()

    def _pass_on_news(self, final: bool = False) -> None:
        steps, events = self.tracker.take_news(final)
        if self.is_logging_rank:
            for kind, fields in events:
                self._run.events.write(kind, **fields)
        if self._pace and not final:
            with shielded("watching the pace"):
                self._pace.add(steps)

    def _log_lines(self) -> None:
        while self._lines:
            statuses = [each.status() for each in self.recorder.sections() if each.status]
            info(progress_line(self._lines.popleft(), *statuses[-1:]))

    def _send(self, progress: Progress) -> None:
        self._sent, self._sent_at = progress, self.recorder.clock()
        for worker in self._sinks:
            worker.send(progress)

    def _on_alert(self, alert: Alert) -> None:
        with self._alerting:
            number = self._alerts[-1].number + 1 if self._alerts else 1
            self._alerts = (*self._alerts, replace(alert, number=number))[-_ALERTS_KEPT:]
        if alert.kind == "stall" and alert.phase in phases.STEP_PHASES:
            self.tracker.phase_totals.stalled_steps.add(alert.train_step)
        if alert.kind == "abort":  # The process is about to end, with no hook.
            for each in [each for each in _open_runs if self in (each, each._leader)]:
                each._conclude("failed")
        else:
            self._ticker.wake()


def close_abandoned_runs() -> None:
    """A new run must not join one whose `fit` has raised without a hook."""
    for each in list(_open_runs):
        if each._is_abandoned():
            each.close("failed")


@atexit.register
def _close_open_runs() -> None:
    for each in list(_open_runs):
        each.close("failed")
