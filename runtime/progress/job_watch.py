"""Rank 0's record of this attempt, joined to the earlier ones and kept in job.json."""

import math
import os
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import msgspec

from ...common.forks import fork_safe
from ...common.log import info
from ...common.processes import pid_namespace
from ...formats.job import JOB_FILE, LONGEST_CAUSE, Attempt, Ending, Job
from ...formats.progress import State
from ..run.finding import Finding
from ..run.output import Output
from . import earlier_attempts
from .earlier_attempts import Resumed
from .goodput import goodput_of
from .tracker import Tracker

_ATTEMPTS_FILED_A_SECOND = 20
_SEARCH_SECONDS_AT_THE_END, _IN_A_BUCKET = 1.0, 8
_ENDINGS: dict[State, Ending] = {
    "finished": "finished",
    "failed": "failed",
    "interrupted": "interrupted",
}


class JobWatch:
    _trained_in: ClassVar[int | None] = None  # The id of the process, once it has had a fit.
    _to_retry: ClassVar[str | None] = None  # The folder of the run that is about to be retried.

    def __init__(self, run_id: str, host: str, tracker: Tracker, output: Output) -> None:
        self.resumed = Resumed(run_folder=JobWatch._to_retry)
        self._tracker, self._output = tracker, output
        self._earlier: list[Attempt] | None = None
        self._filed_at = -math.inf
        self._filing = fork_safe(threading.RLock())
        self._fatal: Ending | None = None
        run_began = time.time() - tracker.read().progress.elapsed_seconds
        # What a notebook or an earlier fit did with this process is no start-up of this one.
        is_first = JobWatch._trained_in != os.getpid() and not hasattr(sys, "ps1")
        JobWatch._trained_in, JobWatch._to_retry = os.getpid(), None
        began = min(earlier_attempts.process_began(), run_began) if is_first else run_began
        self._before_the_run = run_began - began
        self._own = Attempt(
            run_id=run_id,
            folder=output.folder.location,
            began=round(began, 3),
            ended=round(run_began, 3),
            host=host,
            pid=os.getpid(),
            pid_namespace=pid_namespace(),
            launch=earlier_attempts.this_launch(),
            command=earlier_attempts.this_command(),
            scheduler_id=earlier_attempts.scheduler_id(),
        )

    def identity(self) -> dict[str, str]:
        """For the framework's checkpoint."""
        return {"run_id": self._own.run_id, "run_folder": self._own.folder}

    def resume_from(self, learned: Mapping[str, Any]) -> None:
        given = {name: learned.get(name) for name in self.identity()}
        if all(isinstance(value, str) for value in given.values()):
            self.resumed = replace(self.resumed, **given)

    def on_finding(self, finding: Finding) -> None:
        self._tracker.note_finding(finding)
        is_alert = finding.kind == "stall" and not self._own.cause  # A repeat names no culprit.
        if self._fatal is None and (is_alert or finding.kind in ("culprit", "recovered", "crash")):
            self._own.cause = finding.message[:LONGEST_CAUSE] * (finding.kind != "recovered")
        if self._fatal is None and finding.kind in ("crash", "abort"):
            self._fatal = "crashed" if finding.kind == "crash" else "aborted"
        self._filed_at = -math.inf

    def tick(self, now: float, signal: str | None) -> None:
        pause = len(self._earlier or ()) / _ATTEMPTS_FILED_A_SECOND
        is_due = now - self._filed_at >= max(self._output.heartbeat_seconds, pause)
        if self._tracker.plans.plan is not None and (is_due or signal != self._own.signal):
            self._filed_at, self._own.signal = now, signal
            self._update()

    def conclude(self, state: State, signal: str | None) -> None:
        """A run that ends as "running" is retried at once, by the next run of this process."""
        if self._tracker.plans.plan is None:
            return
        own = self._own
        own.signal = signal if state == "interrupted" else None
        own.ending = _ENDINGS.get(state, "retried")
        if own.ending in ("failed", "interrupted"):
            own.ending = self._fatal or own.ending
        JobWatch._to_retry = own.folder if own.ending == "retried" else None
        self._update()
        if self._earlier is None:
            folder = self._output.folder
            folder.writer.wait(
                _SEARCH_SECONDS_AT_THE_END * (1 if folder.is_local else _IN_A_BUCKET)
            )

    def _update(self) -> None:
        own, tracker = self._own, self._tracker
        progress = tracker.read().progress
        own.first_step, own.last_step = tracker.plans.start.step, progress.train_step
        own.total_steps = own.total_steps or progress.train_steps
        own.seconds = tracker.attempt_seconds(self._before_the_run)
        own.ended = round(own.began + sum(own.seconds.values()), 3)
        own.checkpoints, own.stalls = tracker.plans.checkpoints, tracker.attempt_time.stalls
        if not (self._fatal or tracker.attempt_time.is_stalled):
            own.cause = ""
        if self._earlier is None:
            self._output.later(self._search)
        else:
            self._file(self._earlier)

    def _search(self) -> None:
        if self._earlier is not None:
            return
        own = self._own
        found = earlier_attempts.find_earlier_attempts(own, self._output.folder, self.resumed)
        self._earlier = found
        self._file(found)
        if found:
            last = found[-1]
            info(
                f"attempt {len(found) + 1} of this job, from step {own.first_step}; "
                f"run {last.run_id} ended at step {last.last_step}: {last.ending}"
            )

    def _file(self, earlier: list[Attempt]) -> None:
        with self._filing:  # The search's thread must not file an older state last.
            attempts = [*earlier, msgspec.structs.replace(self._own)]
            goodput = self._tracker.goodput = goodput_of(attempts)
            job = Job(run_id=self._own.run_id, goodput=goodput, attempts=attempts)
            self._output.keep_current(JOB_FILE, job)
