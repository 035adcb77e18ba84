"""What a monitored run knows beyond its own steps: signals, earlier attempts, rates and memory."""

import os
import posixpath
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...common.guard import guarded, shielded
from ...common.log import info
from ...formats.progress import State
from ...formats.stored import RankPace
from ...runtime.progress.goodput import job_line
from ...runtime.progress.job_watch import JobWatch
from ...runtime.progress.tracker import Tracker
from ...runtime.progress.usage_watch import UsageWatch
from ...runtime.pytorch.replicas import count_replicas
from ...runtime.run.finding import Finding
from ...runtime.run.output import Output
from ...runtime.run.run import Run
from ...runtime.run.signals import SignalWatch
from ..loop_events import RunSetup

_LAST_WRITES_SECONDS = 0.5


class WholeJob:
    """None of its methods raises."""

    def __init__(self, run: Run, output: Output, tracker: Tracker) -> None:
        self._run, self._output, self._tracker = run, output, tracker
        self._signals: SignalWatch | None = None
        self._usage: UsageWatch | None = None
        self._job: JobWatch | None = None
        self._has_crashed = False

    @guarded
    def start(self, setup: RunSetup, leads: bool, end: Callable[[], None]) -> None:
        """`end` concludes the run where a SIGTERM is about to end the process with no hook."""
        run, output, tracker = self._run, self._output, self._tracker

        def last_words() -> None:
            end()
            output.flush()

        with shielded("listening for signals"):
            self._signals = SignalWatch(run.helper, last_words)
        tracker.ranks_with_tokens = run.world_size
        with shielded("counting the model's replicas"):
            tracker.replicas = count_replicas(setup.model, run.world_size)
        if leads:
            self._usage = UsageWatch(
                run.link, run.host, tracker, output, self._report, setup.device
            )
        if leads and run.rank == 0 and tracker.trains:
            self._job = JobWatch(run.id, run.host, tracker, output)
            if setup.resumed_from:
                runs = posixpath.join(
                    os.path.dirname(os.path.abspath(setup.resumed_from)), "stepwatch"
                )
                self._job.resumed = replace(self._job.resumed, folder_of_runs=runs)

    def identity(self) -> dict[str, str]:
        """For the framework's checkpoint, and from there for `resume_from`."""
        return self._job.identity() if self._job else {}

    @guarded
    def resume_from(self, learned: dict[str, Any]) -> None:
        if self._job:
            self._job.resume_from(learned)

    @guarded
    def check_signals(self) -> None:
        """Call it with no lock held: after a SIGTERM, another thread concludes the run."""
        if self._signals:
            self._signals.check()

    @guarded
    def tick(self, now: float) -> None:
        if self._job:
            self._job.tick(now, self._signal)
        if self._usage:
            self._usage.tick(now, self._run.is_profiling)

    @guarded
    def on_finding(self, finding: Finding) -> None:
        self._has_crashed |= finding.kind == "crash"
        if self._job:
            self._job.on_finding(finding)

    def with_memory(self, rows: list[RankPace]) -> list[RankPace]:
        return self._usage.with_memory(rows) if self._usage else rows

    def was_signalled(self) -> bool:
        """Call it with no lock held, or between `ending` and `close`."""
        self.check_signals()
        return self._signal is not None

    def ending(self, state: State) -> State:
        """How the run really ends. The same thread must go on to `close`."""
        if self._signals:
            self._signals.closing_thread = threading.get_ident()
        self.check_signals()
        return self.after_a_signal(state)

    @guarded
    def conclude(self, state: State) -> None:
        if self._job:
            self._job.conclude(state, self._signal)

    def log_summary(self) -> None:
        if (goodput := self._tracker.goodput) and goodput.attempts > 1:
            info(job_line(goodput))

    @guarded
    def close(self) -> None:
        if self._signals:
            self._output.flush(_LAST_WRITES_SECONDS)  # From now on, SIGTERM ends us at once.
            self._signals.close()

    @property
    def _signal(self) -> str | None:
        return self._signals.signal if self._signals else None

    def after_a_signal(self, state: State) -> State:
        # torchrun ends the other ranks of one that has crashed with SIGTERM too.
        if self._has_crashed:
            return state if state == "finished" else "failed"
        if self._signal is None:
            return state
        return state if state == "finished" and self._tracker.is_complete() else "interrupted"

    def _report(self, finding: Finding) -> None:
        self._run.report(finding, self._output)
