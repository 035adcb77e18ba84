"""Watches a run's pace: stragglers between ranks, and slowdowns of the whole job."""

import math
import time
from collections.abc import Callable
from typing import cast

import numpy as np

from ...common.guard import shielded
from ...common.log import debug, warn
from ...common.ticker import Ticker
from ...formats.progress import Alert, AlertKind
from ..ranks.store import Store
from ..run.run import Run
from ..steps.phases import WAITING
from ..steps.recorder import Recorder, Step
from .detector import SHORT_WINDOW, Stragglers
from .exchange import KEPT_STEPS, Peers, Summary, publish
from .slowdown import Slowdowns
from .starvation import Starvation
from .step_table import COLUMNS, WHOLE, Table, table_of

_WARM_UP_STEPS = 2
_HEARTBEAT_SECONDS = 2.0
_STORE_WRITES_PER_SECOND = 400


class PaceWatch:
    """Takes steps from the monitor's thread. Only its own thread talks to the store."""

    def __init__(self, run: Run, recorder: Recorder, on_alert: Callable[[Alert], object]) -> None:
        self._run = run
        self._recorder = recorder
        self._on_alert = on_alert
        self._starvation: Starvation | None = None
        self._slowdowns = Slowdowns()
        self._stragglers = Stragglers()
        self._peers = Peers(run.world_size)
        self._recent: tuple[int, Table] = (0, np.empty((0, COLUMNS), np.float32))
        self._train_step = 0
        self._warm_up_left = _WARM_UP_STEPS
        self._store: Store | None = None
        self._published_count = self._checked_count = 0
        self._published_at = self._overview_at = -math.inf
        # However many ranks there are, the store sees the same number of writes.
        self._round_seconds = max(0.1, run.world_size / _STORE_WRITES_PER_SECOND)
        self._ticker = Ticker("pace", self._round_seconds, self.exchange)

    def start(self) -> None:
        """Call on the training thread."""
        self._starvation = Starvation(self._recorder.clock)
        if self._run.has_store:
            self._ticker.start()

    def add(self, steps: list[Step]) -> None:
        if not steps or not (self._run.has_store or self._run.rank == 0):
            return
        self._train_step = steps[-1].number
        starved_share = self._starvation.share() if self._starvation else 0.0
        warm_up = min(self._warm_up_left, len(steps))
        self._warm_up_left -= warm_up
        if warm_up == len(steps):
            return
        table = table_of(steps[warm_up:], starved_share)
        if self._run.has_store:
            count, recent = self._recent
            self._recent = (count + len(table), np.concatenate([recent, table])[-KEPT_STEPS:])
        else:  # Steps that were folded count one by one.
            table = table.repeat([step.batches for step in steps[warm_up:]], axis=0)
        if self._run.rank == 0 and not self._run.signals.profiling:
            self._judge_job(table)

    def close(self) -> None:
        if self._ticker.stop(wait_seconds=1.0):
            self._store = None

    def exchange(self) -> None:
        """One round: tell our steps, and on rank 0 compare everyone's."""
        now = self._recorder.clock()
        beat_is_due = now - self._published_at >= _HEARTBEAT_SECONDS
        if self._recent[0] == self._published_count == self._checked_count and not beat_is_due:
            return
        try:
            store = self._store = self._store or self._run.connect("pace")
            if store is None:
                return
            if self._recent[0] != self._published_count or beat_is_due:
                self._publish(store, now)
            if self._run.rank == 0:
                self._peers.read(store, now)
        except RuntimeError as error:  # The store has gone; the stall watch says so.
            debug(f"no more pace exchange: {error}")
            self._ticker.stop()
            return
        if self._run.rank == 0:
            self._judge_ranks(now)
            self._write_overview(now)
        else:
            self._checked_count = self._published_count

    def _publish(self, store: Store, now: float) -> None:
        count, recent = self._recent
        # Enough steps that rank 0 can miss several rounds and still have them all.
        covered = np.cumsum(recent[::-1, WHOLE]).searchsorted(1 + 4 * self._round_seconds)
        rows = recent[-max(int(covered), SHORT_WINDOW) :]
        at = self._recorder.position()
        summary = Summary(self._run.host, at.phase, now - at.since, at.step, count, rows.tobytes())
        publish(store, self._run.rank, summary)
        self._published_count, self._published_at = count, now

    def _judge_job(self, table: Table) -> None:
        for kind, phase, message in self._slowdowns.add(table):
            named = list(self._stragglers.named.values())
            if any(phase in (WAITING, straggler.phase) for straggler in named):
                continue  # Its STRAGGLER line has said it better.
            alert = Alert(cast(AlertKind, kind), message, self._train_step, phase=phase)
            self._raise(alert)

    def _judge_ranks(self, now: float) -> None:
        ranks, tables, count = self._peers.common_steps()
        if count == self._checked_count:
            return
        self._checked_count = count
        if found := self._stragglers.check(ranks, tables, count, now):
            worst, slow = found[0], [each.rank for each in found]
            message = worst.message(self._peers.host(worst.rank), slow[1:])
            alert = Alert("straggler", message, self._train_step, tuple(slow), worst.phase)
            self._raise(alert, culprit=worst.rank, cost_share=round(worst.cost_share, 4))

    def _raise(self, alert: Alert, **details: object) -> None:
        warn(alert.message)
        self._run.events.write(
            alert.kind,
            train_step=alert.train_step,
            phase=alert.phase,
            message=alert.message,
            **details,
        )
        self._on_alert(alert)
        if alert.kind != "data_bound":
            self._run.signals.slowdown(alert.kind)

    def _write_overview(self, now: float) -> None:
        folder = self._run.folder
        if now - self._overview_at < (_HEARTBEAT_SECONDS if folder.is_local else 15):
            return
        self._overview_at = now
        with shielded(f"writing to {folder.location}"):
            folder.claim("ranks.json")
            overview = {"run_id": self._run.id, "time": time.time()}
            folder.write_json("ranks.json", {**overview, "ranks": self._peers.overview(now)})
