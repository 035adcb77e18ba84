"""A monitor's part in one run: its watches, and all that it tells the outside."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import msgspec

from ...common.guard import guarded, shielded
from ...common.log import info, warn_once
from ...formats.events import EndEvent
from ...formats.progress import Alert, Progress, State
from ...formats.stored import Ranks
from ...runtime.progress.sink_worker import Sink, SinkWorker, finish
from ...runtime.progress.text import logger_figures, progress_line, summary_lines
from ...runtime.progress.tracker import Readings, Tracker
from ...runtime.pytorch.replicas import expects_uneven_inputs
from ...runtime.run.finding import Finding
from ...runtime.run.run import Member, Run
from ...runtime.stalls.local_rank import ThisRank
from ...runtime.stalls.timer import Limits
from ...runtime.stalls.watch import OnStall
from ...runtime.steps import phases
from ...runtime.steps.productive import productive_share
from ...runtime.steps.recorder import Recorder
from ...runtime.steps.timeline import Section
from ..final_report import leave_run
from ..loop_events import RunSetup
from .pace import RunPace
from .troubles import TroubleWatch
from .whole_job import WholeJob

_TICK_SECONDS = 0.5
_HURRIED_TICK_SECONDS = 0.1  # Each turn of the exchange of step times waits for a tick.
_SHORTEST_TICK_SECONDS = 0.01
_OLDEST_FIGURES_SECONDS = 2.0
_ALERTS_KEPT = 20
_RANKS_FILE_SECONDS = 2.0
_RANKS_FILED_A_SECOND = 500


@dataclass(frozen=True, kw_only=True)
class MonitorSettings:
    limits: Limits
    on_stall: OnStall | None
    progress_seconds: float
    log_seconds: float
    output_dir: str | None


class MonitoredRun(Member):
    """Of two monitors on one run the first leads: it alone watches, logs and writes files."""

    def __init__(
        self, run: Run, settings: MonitorSettings, recorder: Recorder, tracker: Tracker
    ) -> None:
        self.recorder, self.tracker = recorder, tracker
        self.undo = ExitStack()
        """Takes our hooks off the framework's objects when the run ends."""
        self.final: Readings | None = None
        self._run, self._settings, self._pid = run, settings, os.getpid()
        self._output = run.output(settings.output_dir)
        self._heartbeat_seconds = self._output.heartbeat_seconds
        self.job = WholeJob(run, self._output, tracker)
        self._leader = next((each for each in run.members if isinstance(each, MonitoredRun)), self)
        self.leads = self._leader is self
        self.is_logging_rank = self.leads and run.rank == 0
        self._alerts: tuple[Alert, ...] = ()
        self._troubles: TroubleWatch | None = None
        self.pace = RunPace(run, self._output, recorder, tracker)
        self._sinks: list[SinkWorker] = []
        self._lines: deque[Progress] = deque()
        self._sent = Progress()
        self._sent_at = self._filed_at = self._ranks_filed_at = self._figures_expire = -math.inf
        self._logged_at = recorder.clock()
        self._was_profiling = False
        self._joins_later = False
        self._has_named_folder = False
        self._closing = threading.RLock()
        self._figures: dict[str, float] = {}
        seconds = min(_TICK_SECONDS, settings.progress_seconds / 2, settings.log_seconds / 2)
        self.tick_seconds = self._own_tick_seconds = max(seconds, _SHORTEST_TICK_SECONDS)

    def start(self, sinks: Sequence[Sink], setup: RunSetup) -> None:
        run, settings = self._run, self._settings

        def serve_sinks() -> None:
            self._sinks = [SinkWorker(sink) for sink in sinks]

        self._joins_later = expects_uneven_inputs(setup.model)
        if self.leads:
            self._output.record(run.start_event())
            with shielded("starting the watchdog"):
                rank = ThisRank(run.backend, run.host, self.recorder, settings.limits)
                self._troubles = TroubleWatch(run, self._output, rank, settings.on_stall)
                self._troubles.watch_for_crashes(sinks, stand_in=serve_sinks)
                self._troubles.take_requests()
                run.backend.say_what_is_off()
        if run.rank == 0:
            serve_sinks()
        self.job.start(setup, self.leads, self._conclude_before_dying)
        run.join(self)

    def is_stalling(self) -> bool:
        troubles = self._leader._troubles
        return self.final is None and troubles is not None and troubles.stalls.is_stalling()

    def read(self) -> Readings:
        state: State = "stalled" if self.is_stalling() else "running"
        return self.final or self.tracker.read(state, self._alerts)

    @guarded
    def figures(self) -> dict[str, float]:
        """The training thread asks, so those of the last moments are given again."""
        now = self.recorder.clock()
        if self.is_logging_rank and now >= self._figures_expire:
            self._keep_figures(self.read().progress, now)
        return dict(self._figures)

    def _keep_figures(self, progress: Progress, now: float) -> None:
        self._figures = logger_figures(progress, self.recorder.communication)
        age = min(progress.elapsed_seconds / 4, _OLDEST_FIGURES_SECONDS)
        # Where steps are long, each one's figures are its own.
        self._figures_expire = now + age * ((progress.step_seconds or age) < age / 2)

    def send_first(self) -> None:
        """The training thread calls this once the plan is known, to say where the run begins."""
        self.job.check_signals()  # The framework has set its handlers by now.
        if self._sinks:
            self._send(self.read().progress)

    def log_soon(self) -> None:
        if self.is_logging_rank:
            self._logged_at = self.recorder.clock()
            self._lines.append(self.read().progress)
            self._run.wake()

    def tick(self) -> None:
        self.job.check_signals()
        if self._troubles:
            self._troubles.tick()
        if self._closing.acquire(blocking=False):
            try:
                if self.final is None:
                    self._follow_steps()
                    self.job.tick(self.recorder.clock())
                    if self._run.rank == 0:
                        self._tell_progress()
            finally:
                self._closing.release()
        self.tick_seconds = min(
            self._own_tick_seconds,
            self._troubles.stalls.tick_seconds if self._troubles else math.inf,
            _HURRIED_TICK_SECONDS if self._run.link.is_hurried else math.inf,
        )

    def on_section(self, section: Section, begins: bool) -> None:
        (self.recorder.begin_section if begins else self.recorder.end_section)(section)

    def on_finding(self, finding: Finding) -> None:
        if finding.kind == "slow":
            return  # It pages no one.
        self.job.on_finding(finding)
        number = self._alerts[-1].number + 1 if self._alerts else 1
        said = finding.message, finding.train_step, finding.ranks, finding.phase
        self._alerts = (*self._alerts, Alert(finding.kind, *said, number))[-_ALERTS_KEPT:]
        if finding.kind == "stall" and finding.phase in phases.STEP_PHASES:
            self.tracker.phase_totals.stalled_steps.add(finding.train_step)
        self.pace.watch.note_finding(finding)
        if finding.kind == "abort":  # The process is about to end, with no hook.
            if self._troubles:
                self._troubles.take_leave()
            self._conclude("failed")
        elif finding.kind == "crash" and self._run.rank != 0 and self._sinks:
            self._send(self.read().progress)

    def abandon(self, is_exiting: bool) -> None:
        self.close("failed")

    def close(self, state: State) -> None:
        """End this monitor's part, from any thread."""
        if os.getpid() != self._pid:  # A forked child is on its way out.
            return
        if self.final and threading.current_thread().daemon:
            return  # Garbage collection can end a `with` on a thread that the closer awaits.
        state = self.job.ending(state)
        with self._closing:
            if self not in self._run.members:
                return
            if troubles := self._troubles:
                is_interrupted = state == "interrupted"
                if state == "failed" and troubles.was_stopped_on_purpose():
                    state = "interrupted"
                troubles.close(
                    state not in ("finished", "running"),
                    lambda: is_interrupted or self.job.was_signalled(),
                )
                state = self.job.after_a_signal(state)
                if state == "finished" and self._may_have_deserted():
                    state = "failed" if troubles.has_deserted(self.tracker.train_step) else state
            with shielded("removing our hooks"):
                self.undo.close()
            with shielded("reporting the end of the run"):
                self._conclude(state)
            self.job.close()
            leave_run(self._run, self)

    def _may_have_deserted(self) -> bool:
        is_heard = self._run.rank == 0 and self._run.link.has_store
        is_short = self.tracker.trains and not self.tracker.is_complete()
        return is_heard and is_short and not self._joins_later

    def _conclude_before_dying(self) -> None:
        with self._closing:
            if self._troubles:
                self._troubles.take_leave(failed=True, is_terminated=lambda: True)
            self._conclude(self.job.after_a_signal("failed"))

    def _follow_steps(self, final: bool = False) -> None:
        is_profiling = self._run.is_profiling
        self.tracker.disturbed = is_profiling or self._was_profiling
        self._was_profiling = is_profiling
        steps, events = self.tracker.take_news(final)
        for event in events if self.is_logging_rank else ():
            self._output.record(event)
        self.pace.follow(steps, is_profiling, final)

    def _tell_progress(self) -> None:
        now, settings, run = self.recorder.clock(), self._settings, self._run
        if self.tracker.plans.plan is not None and now - self._logged_at >= settings.log_seconds:
            self.log_soon()
            self._log_lines()
            self._say_where_the_folder_is()
        self._log_lines()
        has_news = self._alerts is not self._sent.alerts
        has_news |= self.is_stalling() != (self._sent.state == "stalled")
        is_due = self._sent_at > -math.inf and now - self._sent_at >= settings.progress_seconds
        if has_news or (is_due and self._sinks):
            self._send(self.read().progress)
        if self.leads and (has_news or now - self._filed_at >= self._heartbeat_seconds):
            self._filed_at = now
            self._file(progress := self.read().progress)
            self._keep_figures(progress, now)  # Then the training thread need not work them out.
        pause = max(
            _RANKS_FILE_SECONDS, self._heartbeat_seconds, run.world_size / _RANKS_FILED_A_SECOND
        )
        if self.leads and run.link.has_store and now - self._ranks_filed_at >= pause:
            ranks = self.job.with_memory(self.pace.watch.overview())
            self._ranks_filed_at = now - pause / 2 * (len(ranks) < run.world_size)
            self._output.keep_current(
                "ranks.json", Ranks(run_id=run.id, time=time.time(), ranks=ranks)
            )

    def _say_where_the_folder_is(self) -> None:
        """The last line says so too, but a long run is watched before that, and may be killed."""
        if self.is_logging_rank and not self._has_named_folder:
            self._has_named_folder = True
            info(f"run folder: {self._output.folder.location} (for `stepwatch watch` and `stacks`)")

    def _file(self, progress: Progress) -> None:
        """The age of this file tells a reader whether the job is alive."""
        beat = {"time": round(time.time(), 3), "interval_seconds": self._heartbeat_seconds}
        self._output.keep_current("progress.json", msgspec.to_builtins(progress) | beat)

    def _conclude(self, state: State) -> None:
        if self.final is not None:
            return
        phase = self.recorder.position().phase
        for section in self.recorder.sections()[:1]:
            self.recorder.end_section(section)
        self.recorder.enter(phases.ENDING)
        self._follow_steps(final=True)
        self.job.conclude(state)
        readings = self.tracker.read(state, self._alerts)
        progress = replace(readings.progress, phase=phase)
        self.final = readings._replace(progress=progress)
        if self.leads:
            self._summarise(state, progress)
        finish(self._sinks, progress)

    def _summarise(self, state: State, progress: Progress) -> None:
        phase_totals, trains = self.tracker.phase_totals, self.tracker.trains
        wall, world_size = progress.elapsed_seconds, self._run.world_size
        productive = productive_share(phase_totals, self.recorder, trains, world_size, wall)
        end = EndEvent(
            state="retried" if state == "running" else state,
            wall_seconds=wall,
            productive_share=productive.share,
            phase_seconds=phase_totals.totals(),
            sections=sorted(phase_totals.sections),
            communication=self.recorder.communication,
            losses=self.pace.losses,
        )
        if unfinished := self.recorder.unfinished_seconds:
            last = phases.ENDING if state == "finished" else phases.UNFINISHED
            end.phase_seconds[last] = end.phase_seconds.get(last, 0.0) + unfinished
        self._output.record(end)
        if self.is_logging_rank:
            self._file(progress)
            self._lines.append(progress)
            self._log_lines()
            figures = end.productive_share, end.phase_seconds, end.communication, end.sections
            for line in summary_lines(f"{progress.stage} {end.state}", wall, *figures):
                info(line)
            if productive.why_unknown:
                info(productive.why_unknown)
            self.job.log_summary()

    def _log_lines(self) -> None:
        if self.is_logging_rank and (notice := self.tracker.plans.overrun_notice()):
            warn_once(notice, key="outlived plan")
        while self._lines:
            statuses = [each.status() for each in self.recorder.sections() if each.status]
            info(progress_line(self._lines.popleft(), *statuses[-1:]))

    def _send(self, progress: Progress) -> None:
        self._sent, self._sent_at = progress, self.recorder.clock()
        for sink in self._sinks:
            sink.send(progress)
