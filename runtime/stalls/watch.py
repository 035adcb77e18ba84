"""The watchdog: steps the stall machine, and does what its states ask for."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal

from msgspec.structs import asdict

from ...analysis.hangs.report import build_report, log_text
from ...analysis.hangs.snapshot import Snapshot
from ...analysis.hangs.verdict import StallVerdict, judge
from ...analysis.hangs.wording import CULPRIT
from ...common.guard import guarded, shielded
from ...common.polling import comes_true
from ...common.worker import Worker
from ...formats.stall_report import START_UP, RankState, StallReport
from ..run.finding import Finding
from ..run.output import Output
from ..run.run import Run
from ..steps.phases import PROFILER
from . import wording
from .abort import ABORT_STATUS, LONGEST_ABORT_SECONDS, end_job
from .judge import Judge
from .local_rank import ThisRank
from .machine import ABORTING, CUT_OFF, SLOW, STALLED, StallMachine
from .report_files import add_source, write_report
from .sentinel import Beat
from .timer import Reading
from .unheard import of_silent_rank, without_store

OnStall = Literal["log", "abort"] | Callable[[StallReport], object]

_RANKS_THAT_ALWAYS_SPEAK = 8
_WARY_TICK_SECONDS = 0.025
_PROMISE_SECONDS = 0.25
_SOURCE_SECONDS = 1.0
_LAST_WORDS_SECONDS = 8.0
_SENTINELS_DELAY_SECONDS = 15.0  # In a job of several ranks, the others give their verdict first.


def check_on_stall(value: object) -> OnStall:
    if callable(value):
        return value
    if isinstance(value, str) and value in ("log", "abort"):
        return "log" if value == "log" else "abort"
    complaint = f"on_stall must be 'log', 'abort' or a callable, not {value!r}"
    raise ValueError(complaint) if isinstance(value, str) else TypeError(complaint)


class StallWatch:
    """Made on the training thread. The run's thread calls `check`."""

    def __init__(self, run: Run, output: Output, rank: ThisRank, on_stall: OnStall | None) -> None:
        self.tick_seconds = _WARY_TICK_SECONDS
        recorder, limits = rank.recorder, rank.limits
        self._run, self._output, self._recorder = run, output, recorder
        self._limits, self._on_stall = limits, on_stall
        self._rank = rank
        clock = rank.running_seconds
        self._machine = StallMachine(
            rank, run.link, Judge(run.link, limits, clock, self._announce), clock
        )
        self._checking = threading.RLock()
        self._users_thread = Worker("on-stall")
        self._watchdog_thread = os.getpid()
        self._alarm: Reading | None = None  # The stay for which a STALL line was last due.
        self._said_slow: Reading | None = None
        self._is_aloud = self._is_open = True
        self._lone_verdicts, self._alarmed_at = 0, 0.0
        self._beat(rank.reading.limit)
        recorder.before_pause = self._before_pause

    def is_stalling(self) -> bool:
        """True from the alert until this rank moves on, also in a stall that another has raised."""
        has_stood = self._rank.reading.position == self._recorder.position()
        return self._is_open and has_stood and (self._machine.is_in_stall or bool(self._alarm))

    def check(self) -> None:
        with self._checking:
            if not self._is_open:
                return
            before, was = self._rank.reading, self._machine.state
            state, reading = self._machine.advance(), self._rank.reading
            self._adopt_sentinels_alert(before)
            self._watchdog_thread = threading.get_native_id()
            self._beat(reading.limit)
            # The sentinel goes by the last limit that it heard, so a long one must not linger.
            is_wary = reading.limit > self._limits.shortest and reading.seconds < 1.0
            is_wary |= state is STALLED or self._machine.ruling.is_open
            self.tick_seconds = min(self._limits.tick_seconds, _WARY_TICK_SECONDS if is_wary else 1)
            if state.is_stall or self._run.link.reads_eagerly or self._machine.ruling.is_open:
                self._run.link.hurry()
            if reading.position != before.position:
                self._recover()
            if state is SLOW:
                self._say_slow(reading)
            elif state.is_stall:
                self._say_stalled(reading)
            if (was, state) == (STALLED, CUT_OFF):
                self._judge_alone()
        if state is ABORTING:
            self._abort()

    def close(self, failed: bool) -> None:
        if self._machine.state is ABORTING:
            # A peer's exit makes a collective raise here, and must not change our exit status.
            time.sleep(LONGEST_ABORT_SECONDS)
        with self._checking:
            self._is_open, before = False, self._rank.reading
            self._run.helper.tell("beat", run=self._run.id, beat=None)
            last = self._rank.look()
            self._adopt_sentinels_alert(before)
            # An exception changes the phase on its way out, so only a further step counts.
            if not failed or self._rank.reading.position.step > before.position.step:
                self._recover()
            note = "its run failed" if failed else "its run ended"
            self._machine.leave(last, self._rank.farewell(note))
        self._users_thread.wait(5.0)

    def _say_slow(self, reading: Reading) -> None:
        rank, said = self._run.rank, self._said_slow
        is_due = (
            not said or said.position != reading.position or reading.seconds >= 2 * said.seconds
        )
        if is_due and (self._is_chosen or rank in self._machine.ruling.slow_ranks):
            self._said_slow = reading
            self._report(wording.slow(rank, reading, self._rank.line(), self._rank.work))

    def _say_stalled(self, reading: Reading) -> None:
        """It repeats each time the stall has doubled in length."""
        if self._alarm is None:
            self._is_aloud = self._is_chosen or not self._rank.may_be_waiting
        elif reading.seconds < 2 * self._alarm.seconds:
            return
        local = self._rank
        self._alarm, self._alarmed_at = reading, local.running_seconds()
        finding = wording.stall(self._run.rank, reading, local.work, local.times_out_in)
        self._report(finding, self._is_aloud)

    @property
    def _is_chosen(self) -> bool:
        """In a large job, a thousand lines from ranks that only wait would bury the verdict."""
        run = self._run
        return run.rank < _RANKS_THAT_ALWAYS_SPEAK or run.rank == run.world_size - 1

    def _recover(self) -> None:
        alarm, self._alarm = self._alarm, None
        if alarm:
            whole = replace(
                alarm, seconds=alarm.seconds + self._rank.running_seconds() - self._alarmed_at
            )
            finding = wording.recovered(self._run.rank, self._run.world_size, whole)
            self._report(finding, self._is_aloud)

    def _adopt_sentinels_alert(self, before: Reading) -> None:
        """The helper process has logged it while this process could not run."""
        if (alert := self._run.helper.heard()) and self._alarm is None:
            self._rank.process.forget_dumps()
            self._alarm = replace(before, seconds=self._recorder.clock() - before.position.since)
            self._is_aloud, self._alarmed_at = True, self._rank.running_seconds()
            self._report(wording.about_stay("stall", "", alert, self._run.rank, self._alarm), False)

    def _judge_alone(self) -> None:
        """Without the store there is no leader. The last rank is farthest from the store's host."""
        run = self._run
        speaker = run.world_size - 1 if run.backend.first_rank_hosts_store else 0
        # Without any store, no other rank can show this one's stack.
        is_unheard = not (run.link.has_store or run.backend.awaits_store_host)
        speaks = run.rank == speaker or is_unheard
        if speaks or not (run.link.is_linked or self._rank.may_be_waiting):
            own = self._rank.snapshot(with_dump=True)
            snapshots = without_store(own, run.world_size, self._store_host())
            self._lone_verdicts += 1
            self._announce(judge(snapshots), snapshots, f"rank{run.rank}-{self._lone_verdicts}")

    def _store_host(self) -> Snapshot | None:
        run, last_heard = self._run, self._machine.ruling.first_rank
        if run.backend.awaits_store_host and not run.link.has_store:
            note = "it has not reached init_process_group, or MASTER_ADDR does not lead to it"
            return Snapshot(RankState(0, "silent", note=note))
        if run.rank == 0 or not (run.backend.first_rank_hosts_store and run.link.is_linked):
            return None
        return (
            last_heard.snapshot(0) if last_heard else of_silent_rank(RankState(0, "silent"), None)
        )

    def _announce(self, verdict: StallVerdict, snapshots: list[Snapshot], name: str) -> None:
        run, folder, on_stall = self._run, self._output.folder, self._on_stall
        bare = report = build_report(run.id, verdict, snapshots)
        with suppress(TimeoutError):  # The disk may be what hangs.
            report = folder.writer.call(lambda: add_source(bare), _SOURCE_SECONDS)
        stem = f"stalls/{run.id}-{name}"
        finding = Finding(
            kind="culprit",
            prefix=CULPRIT,
            evidence=report.message.removeprefix(CULPRIT),
            advice=report.advice,
            details=f"{log_text(report)}\n  Every rank's stacks: {folder.url(stem)}.txt",
            train_step=report.train_step or 0,
            ranks=report.culprits,
            phase=next((culprit.phase for culprit in verdict.culprits), None),
            figures={"report": f"{stem}.json"},
        )
        self._report(finding, run.link.has_store or self._is_aloud)
        self._output.later(lambda: write_report(folder, stem, report))
        if callable(on_stall):
            self._users_thread.submit(self._output.flush)
            self._users_thread.submit(partial(shielded("on_stall")(on_stall), report))

    def _abort(self) -> None:
        run, machine = self._run, self._machine
        unresponsive = machine.ruling.unresponsive
        if not machine.ruling.aborts and self._store_host() and machine.ruling.first_rank:
            unresponsive = (machine.ruling.first_rank.process,)

        def all_are_ready() -> bool:
            machine.advance()
            return machine.ruling.all_are_ready or not machine.ruling.aborts

        def last_words() -> None:
            run.helper.tell("beat", run=run.id, beat=None)
            evidence = f"ending the job with exit status {ABORT_STATUS}, as on_stall='abort' asks"
            finding = wording.about_stay("abort", "", evidence, run.rank, self._rank.reading)
            is_last = run.rank == run.world_size - 1 and not machine.ruling.aborts
            self._report(replace(finding, ranks=()), run.link.is_leading or is_last)
            self._output.flush()
            # A launcher kills every rank once one has exited, so none goes before all are ready.
            machine.is_ready_to_exit = True
            comes_true(all_are_ready, _LAST_WORDS_SECONDS + 2 * run.link.round_seconds)
            run.link.flush(1.0)
            if run.link.has_store and run.backend.first_rank_hosts_store and run.rank == 0:
                time.sleep(2 * run.link.round_seconds)  # The store ends with this process.

        end_job(run.rank, last_words, unresponsive)

    def _report(self, finding: Finding, aloud: bool = True) -> None:
        self._run.report(finding, self._output, aloud)

    def _beat(self, limit: float) -> None:
        run, folder, process = self._run, self._output.folder, self._rank.process
        if process.dump_descriptor is None:
            return
        phase, _, step = self._recorder.position()
        delay = self._limits.abort_seconds + _SENTINELS_DELAY_SECONDS * (run.world_size > 1)
        name = f"stalls/{run.id}-rank{run.rank}-gil.txt"
        beat = Beat(
            rank=run.rank,
            process=asdict(process),
            watchdog_thread=self._watchdog_thread,
            place=f"in {phase} at step {step}",
            limit=math.inf if phase == START_UP else limit,  # It stalls only if others wait.
            kill_after=delay if self._limits.aborts else math.inf,
            work_seconds=self._limits.work_seconds,
            evidence_path=folder.path(name) if folder.is_local else "",
        )
        run.helper.tell("beat", run=run.id, beat=beat)

    @guarded
    def _before_pause(self) -> None:
        """Such a phase can hold the GIL, so the sentinel and the other ranks hear of it first."""
        if self._is_open:
            phase = self._recorder.phase_now
            _, limit = self._limits.of_phase(phase, None, self._recorder.sections())
            self._beat(limit)
            self._machine.promise(limit)
            if phase == PROFILER:
                self._run.link.flush(_PROMISE_SECONDS)
