"""The watchdog: finds a stall on this rank, and sets the verdict and `on_stall` going."""

from __future__ import annotations

import atexit
import math
import os
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Literal

from ...common.guard import guarded, shielded
from ...common.log import warn
from ...common.ticker import Ticker
from ...formats.progress import Alert
from ...formats.stall_report import StallReport
from ..run.helper import Helper
from ..run.run import Run
from ..steps.phases import PROFILER
from ..steps.recorder import Recorder
from .abort import ABORT_STATUS, LONGEST_ABORT_SECONDS, end_job
from .alarm import Alarm
from .announcer import Announcer
from .board import Counters
from .exchange import STORE_SECONDS, Exchange
from .local_rank import ThisRank
from .processes import Process
from .sentinel import Beat
from .snapshot import Snapshot, without_answer
from .store_host import first_rank_hosts_store, snapshots_without_store
from .timer import Limits, Reading

OnStall = Literal["log", "abort"] | Callable[[StallReport], object]

_ABORT_WITHOUT_STORE_SECONDS = 4.0
_ABORT_UNBIDDEN_SECONDS = 15.0
_TELL_BUSY_SECONDS = 0.25
_WARY_TICK_SECONDS = 0.025


def check_on_stall(value: object) -> OnStall:
    if callable(value):
        return value
    if isinstance(value, str) and value in ("log", "abort"):
        return "log" if value == "log" else "abort"
    complaint = f"on_stall must be 'log', 'abort' or a callable, not {value!r}"
    raise ValueError(complaint) if isinstance(value, str) else TypeError(complaint)


class StallWatch:
    """Watches one run on one rank. Make it, start it and close it on the training thread."""

    def __init__(
        self,
        run: Run,
        recorder: Recorder,
        *,
        stall_seconds: float = 30.0,
        stall_factor: float = 20.0,
        grace_seconds: float = 600.0,
        abort_seconds: float | None = None,
        on_stall: OnStall | None = "log",
        on_alert: Callable[[Alert], object] = lambda alert: None,
        still_running: Callable[[], bool] | None = None,
    ) -> None:
        self._run, self._recorder = run, recorder
        self._on_stall, self._on_alert, self._still_running = on_stall, on_alert, still_running
        abort_seconds = 10 * stall_seconds if abort_seconds is None else abort_seconds
        self._limits = Limits(stall_seconds, stall_factor, grace_seconds, abort_seconds)
        self._rank = ThisRank(run, recorder, self._limits)
        self._alarm = Alarm(run, on_alert)
        self._announcer = Announcer(run, on_alert, self._act_on)
        self._ticker = Ticker("watchdog", _WARY_TICK_SECONDS, self.check)
        self._exchange: Exchange | None = None
        self._sentinel: Helper | None = None
        self._watchdog_thread = os.getpid()
        self._judged: list[Snapshot] | None = None
        self._judged_at = 0.0
        self._has_spared = False
        self._hosted = self._aborting = self._closed = self._judged_alone = False
        self._verdicts_alone = 0
        self._deaf: list[Process] | None = None

    def start(self) -> None:
        run = self._run
        if run.has_store:
            self._hosted = first_rank_hosts_store()
            self._exchange = Exchange(
                self._rank,
                lambda: run.connect("stalls"),
                self._announcer.announce,
                rank=run.rank,
                world_size=run.world_size,
                poll_seconds=self._limits.poll_seconds,
                hosts_store=self._hosted and run.rank == 0,
            )
            self._exchange.start()
        if self._rank.process.dump_descriptor is not None:
            with shielded("starting the process that watches the GIL"):
                self._sentinel = Helper.share()
                self._beat(self._rank.reading.limit)
        self._recorder.before_pause = self._before_pause
        run.signals.on_busy.append(self._on_busy)
        atexit.register(self.close, "failed")
        self._ticker.start()

    def is_stalling(self) -> bool:
        """True from the alert until this rank moves on, also in a stall that another has raised."""
        if self._closed:
            return False
        position = self._recorder.position()
        return self._alarm.raised_at == position or self._is_in_anothers_stall(position.since)

    def close(self, state: str = "finished") -> None:
        if os.getpid() != self._rank.process.pid:  # A forked child, on its way out.
            return
        if self._aborting:
            # A peer's exit makes a collective raise here, and must not change our exit status.
            if threading.get_ident() == self._rank.process.training_thread:
                time.sleep(LONGEST_ABORT_SECONDS)
            return
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        if self._on_busy in self._run.signals.on_busy:
            self._run.signals.on_busy.remove(self._on_busy)
        self._ticker.stop()
        if self._sentinel:
            self._adopt_sentinels_alert(self._rank.reading)
            self._sentinel.tell("beat")
            self._sentinel.release()
        if state != "failed" or self._alarm.raised_at != self._recorder.position():
            self._alarm.clear(self._rank.reading.seconds)
        if self._exchange:
            self._rank.leave(state)
            self._exchange.close()
        self._announcer.close()

    def check(self) -> None:
        """One look at the rank, which the watchdog thread takes several times a second."""
        exchange = self._exchange
        heard = exchange.heard if exchange else Counters()
        before = self._rank.reading
        reading = self._rank.update(exchange.others_pulse if exchange else 0, heard.busy > 0)
        moved = reading.position != before.position
        if not moved and self._still_running and not self._still_running():
            self.close("failed")
            return
        self._feed_sentinel(before, reading)
        if moved:
            self._judged_alone, self._judged, self._has_spared = False, None, False
            self._alarm.clear(before.seconds)
        if self._is_in_anothers_stall(reading.position.since):
            self._rank.void_excuses()
        if (
            exchange
            and exchange.is_deadlocked
            and exchange.answered_since == reading.position.since
        ):
            self._rank.void_excuses(deadlocked=True)
        if self._rank.is_overdue():
            self._while_overdue(reading)
        elif reading.seconds > reading.slow_after and not self._rank.is_waiting():
            self._alarm.note_slow(reading, self._rank.line(), self._rank.work_seen())
        if self._judged and heard.stalled + self._rank.is_overdue():
            self._abort_if_due(self._judged, heard)
        if heard.abort or self._deaf is not None:
            self._abort((exchange.deaf if exchange else None) or self._deaf or [])

    def _is_in_anothers_stall(self, since: float) -> bool:
        exchange = self._exchange
        return bool(exchange and exchange.heard.stalled and exchange.answered_since == since)

    def _while_overdue(self, reading: Reading) -> None:
        exchange, is_new = self._exchange, self._alarm.raised_at is None
        rank = self._rank
        self._alarm.sound(reading, rank.is_waiting, rank.work_seen(), rank.times_out_in())
        if exchange and is_new:
            exchange.hurry()
        overdue_for = reading.seconds - self._alarm.raised_after
        unheard_for = time.monotonic() - exchange.heard_at if exchange else math.inf
        cut_off = not exchange or min(overdue_for, unheard_for) > STORE_SECONDS
        if cut_off and not self._judged_alone:
            self._judged_alone = True
            self._judge_alone(reading)
        patience = _ABORT_WITHOUT_STORE_SECONDS if exchange and cut_off else _ABORT_UNBIDDEN_SECONDS
        if self._on_stall != "abort" or overdue_for < self._limits.abort_seconds:
            return
        if (work := rank.work_seen()) and not self._has_spared:
            self._has_spared = True
            warn(f"no abort while rank {self._run.rank} shows work: {work}")
        is_spared = work or (
            exchange and not cut_off and exchange.heard.working + exchange.heard.busy
        )
        if overdue_for > self._limits.abort_seconds + patience and not is_spared:
            host = self._store_host() if cut_off else None
            self._abort([host.process] if host and host.process else [])

    def _judge_alone(self, reading: Reading) -> None:
        """With the store gone there is no election. The last rank is farthest from its host."""
        run, exchange = self._run, self._exchange
        if exchange and exchange.answered_since == reading.position.since:
            return
        if exchange and run.rank != (run.world_size - 1 if self._hosted else 0):
            return
        snapshots = snapshots_without_store(
            self._rank.snapshot(), run.world_size, self._store_host()
        )
        self._verdicts_alone += 1
        alone = f"rank{run.rank}-" if run.world_size > 1 else ""
        self._announcer.announce(snapshots, f"{alone}{self._verdicts_alone}")

    def _store_host(self) -> Snapshot | None:
        if not (self._exchange and self._hosted) or self._run.rank == 0:
            return None
        return self._exchange.first_rank or without_answer(0, None)  # It may freeze unheard.

    def _act_on(self, report: StallReport, snapshots: list[Snapshot]) -> None:
        """Runs on the rank that gave the verdict, once the evidence is written."""
        if callable(self._on_stall):
            with shielded("on_stall"):
                self._on_stall(report)
        elif self._on_stall == "abort":
            self._judged, self._judged_at = snapshots, self._recorder.clock()

    def _abort_if_due(self, snapshots: list[Snapshot], heard: Counters) -> None:
        is_due = self._recorder.clock() - self._judged_at >= self._limits.abort_seconds
        if is_due and not heard.working and not self._rank.work_seen():
            self._judged = None
            activities = [each.state.activity for each in snapshots]
            gone = (each for each in snapshots if each.state.activity in ("silent", "left"))
            deaf = [each.process for each in gone if each.process]
            if not self._exchange:
                self._deaf = deaf
            elif "unreachable" not in activities:
                listeners = len(activities) - len(deaf) - activities.count("unwatched")
                self._exchange.order_abort(listeners, deaf)

    def _abort(self, deaf: list[Process]) -> None:
        self._aborting = True
        run, position = self._run, self._rank.reading.position
        message = f"ending the job with exit status {ABORT_STATUS}, as on_stall='abort' asks"

        @shielded("sending the final state")
        def last_words() -> None:
            if run.rank == 0 or (deaf and run.rank == run.world_size - 1):  # Rank 0 may be deaf.
                warn(message)
            self._announcer.close()
            self._on_alert(Alert("abort", message, position.step, (), position.phase))
            run.events.close(2.0)

        if self._sentinel:
            self._sentinel.tell("beat")
        exchange = self._exchange
        end_job(run.rank, last_words, exchange if exchange and exchange.heard.abort else None, deaf)

    def _beat(self, limit: float) -> None:
        run, (phase, _, step) = self._run, self._recorder.position()
        # In a job of several ranks, the others give their verdict first and end this one.
        patience = self._limits.abort_seconds + _ABORT_UNBIDDEN_SECONDS * (run.world_size > 1)
        name = f"stalls/{run.id}-rank{run.rank}-gil.txt"
        beat = Beat(
            rank=run.rank,
            process=asdict(self._rank.process),
            watchdog_thread=self._watchdog_thread,
            place=f"in {phase} at step {step}",
            limit=limit,
            kill_after=patience if self._on_stall == "abort" else math.inf,
            work_seconds=self._limits.work_seconds,
            evidence_path=run.folder.path(name) if run.folder.is_local else "",
        )
        if self._sentinel:
            self._sentinel.tell("beat", **beat)

    def _feed_sentinel(self, before: Reading, reading: Reading) -> None:
        # The sentinel goes by the last limit that it heard, so it must not be left with a long one.
        wary = reading.limit > self._limits.shortest and reading.seconds < 1.0
        tick = self._limits.tick_seconds
        self._ticker.seconds = min(tick, _WARY_TICK_SECONDS) if wary else tick
        self._watchdog_thread = threading.get_native_id()
        self._beat(reading.limit)
        self._adopt_sentinels_alert(before)

    def _adopt_sentinels_alert(self, before: Reading) -> None:
        if self._sentinel and (alert := self._sentinel.heard()):
            self._rank.process.forget_dumps()
            seconds = self._recorder.clock() - before.position.since
            self._alarm.note_said_for_us(before.position, seconds, alert)

    @guarded
    def _before_pause(self) -> None:
        """Such a phase can hold the GIL, so the sentinel and the other ranks hear of it first."""
        phase, sections = self._recorder.phase_now, self._recorder.sections()
        self._beat(self._limits.of_phase(phase, None, sections)[1])
        if self._exchange:
            self._exchange.hurry(_TELL_BUSY_SECONDS if phase == PROFILER else 0.0)

    def _on_busy(self, reason: str | None) -> None:
        self._recorder.interrupt(reason)
