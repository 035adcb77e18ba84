"""Rank 0's thread that waits for every rank's summary of a window, and has them analysed."""

from __future__ import annotations

import math
import time
from collections import defaultdict, deque
from typing import NamedTuple

from ...common.formatting import duration, rank_list
from ...common.guard import shielded
from ...common.log import info, warn, warn_once
from ...common.ticker import Ticker
from ...runtime.profiling.exchange import Delivery, OnAnalysed, Receiver
from ...runtime.profiling.settings import Settings
from ...runtime.run.run import Run
from .run_analysis import RunAnalysis

_IDLE_SECONDS = 5.0
_POLL_SECONDS = 0.05
_FAILED_GATHER_SECONDS = 10.0  # The others may be stuck in a collective until this rank exits.
_RECEIPT_SECONDS = 20.0
_MOST_OPEN = 256


class _Open(NamedTuple):
    own: Delivery
    on_analysed: OnAnalysed
    since: float


class SummaryCollector:
    """The SummaryTransport of rank 0. A window's wait starts when rank 0's own summary is ready."""

    def __init__(self, run: Run, name: str, settings: Settings) -> None:
        self._run = run
        self._name = name
        self._gather_seconds = settings.gather_seconds
        self._analysis = RunAnalysis(run.folder, settings.export_types)
        self._receiver: Receiver | None = None
        self._can_receive = run.has_store
        self._open: deque[_Open] = deque()
        self._arrived: defaultdict[int, list[Delivery]] = defaultdict(list)
        self._concluded = -1
        self._verdict: list[str] = []
        self._deadline = self._gather_deadline = math.inf
        self._ticker = Ticker("analysis", _IDLE_SECONDS, self._work, finish=self._finish)
        self._ticker.start()

    def open(self) -> None:
        """Rank 0 connects on its own thread."""

    def deliver(self, delivery: Delivery, on_analysed: OnAnalysed) -> None:
        self._open.append(_Open(delivery, on_analysed, time.monotonic()))
        self._ticker.wake()

    def collect_receipts(self, wait: bool) -> None:
        """Rank 0 needs none: its own thread calls `on_analysed`."""

    def end_by(self, deadline: float, failed: bool) -> None:
        self._deadline = deadline
        self._gather_deadline = (time.monotonic() + deadline) / 2  # The rest is for the analysis.
        if failed:
            self._gather_seconds = min(self._gather_seconds, _FAILED_GATHER_SECONDS)

    def close(self) -> list[str]:
        if not self._ticker.stop(max(self._deadline - time.monotonic(), 0.0)) and self._open:
            self._open.clear()
            warn(
                "finish_seconds is over before the analysis; "
                f"run `stepwatch analyze {self._run.folder.location}`"
            )
        self._analysis.close()
        return self._verdict

    def _work(self) -> None:
        while self._open:
            own, on_analysed, since = self._open[0]
            self._receive()
            deliveries = [own, *self._arrived[own.window.start]]
            overdue = time.monotonic() >= min(since + self._gather_seconds, self._gather_deadline)
            if len(self._open) > _MOST_OPEN:
                warn_once("windows come too fast to analyse them all; use a longer wait")
                summaries = []
            elif len(deliveries) < self._run.world_size and self._can_receive and not overdue:
                time.sleep(_POLL_SECONDS)
                continue
            else:
                self._name_the_missing(deliveries, time.monotonic() - since)
                summaries = [each.summary for each in deliveries if each.summary]
            self._conclude(deliveries, summaries, on_analysed)
            if self._open:
                self._open.popleft()
        if self._receiver:
            self._receive()  # Late summaries would stay in the store's memory.
        self._analysis.rest()

    def _finish(self) -> None:
        self._work()
        if self._receiver and self._can_receive:
            self._receiver.wait_for_last_receipts(_RECEIPT_SECONDS)
        self._receiver = None

    def _receive(self) -> None:
        if not self._can_receive:
            return
        self._can_receive = False  # Stays so if the store raises.
        with shielded("receiving the other ranks' summaries"):
            if self._receiver is None:
                store = self._run.connect(self._name)
                assert store is not None
                self._receiver = Receiver(store)
            for delivery in self._receiver.receive():
                if delivery.window.start > self._concluded:
                    self._arrived[delivery.window.start].append(delivery)
                else:
                    self._receiver.send_receipts([delivery], analysed=False)
            self._can_receive = True

    def _name_the_missing(self, deliveries: list[Delivery], waited: float) -> None:
        window = deliveries[0].window
        if silent := set(range(self._run.world_size)) - {each.rank for each in deliveries}:
            warn(
                f"{rank_list(silent)} delivered no summary of {window} within "
                f"{duration(waited)}; the rest are analysed"
            )
        if any(each.summary for each in deliveries):
            for problem in {each.problem for each in deliveries[1:] if each.problem}:
                ranks = rank_list(each.rank for each in deliveries if each.problem == problem)
                warn_once(f"no trace of {window} from {ranks}: {problem}", key=(ranks, problem))

    def _conclude(
        self, deliveries: list[Delivery], summaries: list[bytes], on_analysed: OnAnalysed
    ) -> None:
        self._concluded = deliveries[0].window.start
        del self._arrived[self._concluded]
        stored = False
        with shielded("analysing a profile window"):
            if summaries:
                self._verdict, stored = self._analysis.add(summaries)
                if self._deadline == math.inf:  # Else the end of the run is about to say it.
                    for line in self._verdict:
                        info(line)
            if stored and on_analysed and deliveries[0].summary:
                on_analysed()
        with shielded("receiving the other ranks' summaries"):
            if self._receiver and self._can_receive:
                self._receiver.send_receipts(deliveries, stored)
