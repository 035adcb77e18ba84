"""Watches a process from its monitor's construction until its first run begins.

A quick start-up costs one sleeping thread. A longer one becomes a run of its own, without steps.
"""

import multiprocessing
import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace

from ...common.forks import at_fork
from ...common.frames import frames_of
from ...common.ticker import Ticker
from ...formats.events import EndEvent
from ...formats.progress import Alert, Progress, State
from ...formats.stall_report import START_UP
from ...runtime.crashes.exceptions import exception_of
from ...runtime.progress.sink_worker import Sink, SinkWorker, finish
from ...runtime.pytorch.flight_recorder import distributed
from ...runtime.pytorch.start_up_backend import StartUpBackend, place_at_start_up
from ...runtime.run.finding import Finding
from ...runtime.run.loop import Loop
from ...runtime.run.run import Member, Run, run_of_this_thread
from ...runtime.stalls.local_rank import ThisRank
from ...runtime.stalls.processes import this_process
from ...runtime.steps.recorder import Recorder
from .monitored_run import MonitorSettings
from .troubles import TroubleWatch

_LONGEST_LOOK_SECONDS = 15.0
_ALERTS_KEPT = 20
_LAUNCHERS = ("torch.multiprocessing.spawn", "multiprocessing.process")


class StartUp:
    """It ends by itself once its monitors have been thrown away, or train in other processes."""

    def __init__(self, settings: MonitorSettings, sinks: Sequence[Sink]) -> None:
        self.settings, self.sinks = settings, sinks
        self.monitors: weakref.WeakSet[object] = weakref.WeakSet()
        self.process, self.recorder = this_process(), Recorder()
        self.recorder.enter(START_UP)
        self.is_over = False
        self._run: _StartUpRun | None = None
        seconds = min(settings.limits.shortest / 2, _LONGEST_LOOK_SECONDS)
        self._ticker = Ticker("start-up", seconds, self._look, finish=self._close_run)

    def start(self) -> None:
        self._ticker.start()

    def end(self, failed: bool = False) -> None:
        """Unless it has `failed`, it does not wait for the other ranks, or for the store."""
        self.is_over = True
        if failed and self._run:
            self._run.close("failed")
        self._ticker.stop(0.0 if self._run else 1.0)

    def _look(self) -> None:
        # A launcher may have counted hosts, where the process group then counts their ranks.
        place = place_at_start_up()
        run = self._run if self._run and self._run.place == place else None
        if not self.monitors or self._waits_for_its_processes():
            self.end()
        elif not (run and run.is_linked):
            backend = StartUpBackend(*place)
            if run is None or backend.is_in_reach():
                self._close_run()
                self._run = _StartUpRun(self, backend)

    def _waits_for_its_processes(self) -> bool:
        """As the parent of `ddp_spawn` does, for the whole of training. A rank is no launcher."""
        return not distributed() and any(
            frame.f_code.co_name == "join" and frame.f_globals.get("__name__") in _LAUNCHERS
            for frame in frames_of(self.process.training_thread)
        )

    def _close_run(self) -> None:
        if self._run:
            self._run.close("finished")


class _StartUpRun(Member):
    def __init__(self, start_up: StartUp, backend: StartUpBackend) -> None:
        self._start_up, settings, recorder = start_up, start_up.settings, start_up.recorder
        self._run = run = Run(Loop(owner=self, framework="", stage=START_UP), None, backend)
        self._output = run.output(settings.output_dir)
        self.place, self.is_linked = (run.rank, run.world_size), run.link.has_store
        self._progress = Progress(phase=START_UP, stage=START_UP, run_id=run.id)
        self._sinks: list[SinkWorker] = []
        self._has_written, self._closing = False, threading.RLock()
        rank = ThisRank(backend, run.host, recorder, settings.limits, start_up.process)
        rank.count_from_the_start()
        self._troubles = TroubleWatch(run, self._output, rank, settings.on_stall)
        if settings.output_dir is not None:  # No one knows the default folder's name yet.
            self._troubles.take_requests()
        if self.is_linked:
            self._troubles.watch_for_crashes((), stand_in=self._serve_sinks)
        run.join(self)

    def tick(self) -> None:
        if not self._start_up.is_over:
            self._troubles.tick()
        self.tick_seconds = self._troubles.stalls.tick_seconds

    def on_finding(self, finding: Finding) -> None:
        run, alerts = self._run, self._progress.alerts
        if not self._has_written:
            self._has_written = True
            self._output.record(run.start_event())
        if finding.kind == "slow":
            return
        if run.rank == 0:
            self._serve_sinks()
        number = alerts[-1].number + 1 if alerts else 1
        alert = Alert(finding.kind, finding.message, 0, finding.ranks, START_UP, number)
        alerts = (*alerts, alert)[-_ALERTS_KEPT:]
        state: State = "running" if finding.kind == "recovered" else "stalled"
        self._progress = replace(self._progress, state=state, alerts=alerts)
        if finding.kind == "abort":
            self._troubles.take_leave()
            self._conclude("failed")
        elif finding.kind != "crash" or run.rank in finding.ranks:
            for sink in self._sinks:
                sink.send(self._progress)
        else:
            self._conclude("failed")

    def abandon(self, is_exiting: bool) -> None:
        self.close("failed" if exception_of(self._start_up.process.training_thread) else "finished")

    def close(self, state: State) -> None:
        with self._closing:
            if self in self._run.members:
                self._troubles.close(failed=state == "failed")
                self._conclude(state)
                self._run.leave(self, lambda output: None)

    def _serve_sinks(self) -> None:
        self._sinks = self._sinks or [SinkWorker(sink) for sink in self._start_up.sinks]

    def _conclude(self, state: State) -> None:
        if self._has_written:
            self._output.record(EndEvent(state=state))
        # The job goes on after a start-up that ends well, so the sinks hear of no success.
        finish(
            self._sinks, replace(self._progress, state=state if state == "failed" else "running")
        )


_present: list[StartUp] = []
_has_had_a_run = False


def is_one_of_several_ranks() -> bool:
    """A loader's spawned worker has its rank's environment, and runs the script's top again."""
    is_main = multiprocessing.current_process().name == "MainProcess" or distributed()
    return bool(is_main) and place_at_start_up()[1] > 1 and not _has_had_a_run


def begin_start_up(monitor: object, settings: MonitorSettings, sinks: Sequence[Sink]) -> None:
    """On the training thread. Of several monitors, the one that came last has its way."""
    if run_of_this_thread():
        return
    before = _present.pop() if _present else None
    if before and not before.is_over and monitor in before.monitors:
        _present.append(before)
        return
    start_up = StartUp(settings, sinks)
    start_up.monitors.add(monitor)
    if before and not before.is_over:
        before.end()
        start_up.monitors |= before.monitors
    _present.append(start_up)
    start_up.start()


def end_start_up(failed: bool = False) -> None:
    global _has_had_a_run
    _has_had_a_run = True
    while _present:
        _present.pop().end(failed)


at_fork(after_in_child=_present.clear)
