"""Summaries travel to rank 0 over the link, so ranks need no disk in common, and are analysed."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec

from ...common.formatting import duration, rank_list
from ...common.guard import shielded
from ...common.log import info, warn, warn_once
from ...common.worker import Worker
from ...formats.run_folder import RunFolder
from ...reports.export.analysis_files import store_analysis
from ...runtime.profiling.schedule import PlannedWindow
from ...runtime.profiling.settings import Settings
from ...runtime.ranks.link import Topic
from ...runtime.run.run import Run
from .run_analysis import extend

_STORE_SECONDS = 20.0
_MOST_OPEN = 256
_MOST_ANNOUNCED = 32


class _Delivery(msgspec.Struct):
    """One rank's part of a window: its summary, or why it has none."""

    window_start: int
    rank: int
    summary: bytes | None
    problem: str | None


class _Open(NamedTuple):
    window: PlannedWindow
    own: _Delivery
    since: float


class SummaryTransport:
    """Every rank's end. Rank 0 announces, for each recent window, whose summaries it has stored."""

    def __init__(self, run: Run, name: str) -> None:
        self._run = run
        self._topic = Topic(name, type(None), dict[int, list[int]])
        self._on_stored: dict[int, Callable[[], None]] = {}

    @property
    def is_done(self) -> bool:
        link = self._run.link
        can_hear = link.is_linked and not link.is_cut_off and link.store_silence < _STORE_SECONDS
        return not (self._on_stored and can_hear)

    def deliver(
        self,
        window: PlannedWindow,
        outcome: bytes | str | None,
        on_stored: Callable[[], None] | None,
    ) -> None:
        """`outcome` is a summary, the reason for none, or None if this rank was not to record."""
        summary, problem = (outcome, None) if isinstance(outcome, bytes) else (None, outcome)
        if on_stored and summary:
            self._on_stored[window.start] = on_stored
        self._pass_on(window, _Delivery(window.start, self._run.rank, summary, problem))

    def tick(self, worker: Worker) -> None:
        stored = self._run.link.announced(self._topic) or {}
        for start in stored.keys() & self._on_stored.copy():
            on_stored = self._on_stored.pop(start)
            if self._run.rank in stored[start]:
                worker.submit(on_stored)

    def _pass_on(self, window: PlannedWindow, delivery: _Delivery) -> None:
        if (delivery.summary or delivery.problem) and self._run.link.has_store:
            self._run.link.send(self._topic, msgspec.msgpack.encode(delivery))


class SummaryCollector(SummaryTransport):
    """Rank 0's end. A window's wait starts when rank 0's own part is ready."""

    def __init__(self, run: Run, name: str, folder: RunFolder, settings: Settings) -> None:
        super().__init__(run, name)
        self.verdict: list[str] = []
        self.gather_seconds, self.gather_until = settings.gather_seconds, math.inf
        self._folder, self._export_types = folder, settings.export_types
        self._keeps_traces = settings.keep_traces
        self._recorders = settings.recorders(run.world_size)
        self._open: deque[_Open] = deque()
        self._arrived: defaultdict[int, list[_Delivery]] = defaultdict(list)
        self._stored: dict[int, list[int]] = {}
        self._analysis_so_far: bytes | None = None
        self._began, self._concluded = time.monotonic(), -1

    @property
    def is_done(self) -> bool:
        return not self._open and super().is_done

    def tick(self, worker: Worker) -> None:
        link = self._run.link
        for parcel in link.parcels(self._topic):
            delivery = msgspec.msgpack.decode(parcel, type=_Delivery)
            if delivery.window_start > self._concluded:
                self._arrived[delivery.window_start].append(delivery)
        while self._open and self._is_ready(*self._open[0]):
            window, own, _ = self._open[0]
            deliveries, self._concluded = [own, *self._arrived.pop(window.start, [])], window.start
            worker.submit(partial(self._conclude, window, deliveries))
            self._open.popleft()
        super().tick(worker)

    def _pass_on(self, window: PlannedWindow, delivery: _Delivery) -> None:
        self._open.append(_Open(window, delivery, time.monotonic()))
        self._run.wake()

    def _is_ready(self, window: PlannedWindow, own: _Delivery, since: float) -> bool:
        link, now = self._run.link, time.monotonic()
        come = {each.rank for each in (own, *self._arrived[window.start])}
        missing = {*self._recorders, *window.also_ranks} - come
        # A rank that has not joined the run by now runs none, and is not waited for.
        has_settled = now - self._began > link.silent_after
        awaited = missing & set(link.roster) if has_settled or not link.has_store else missing
        is_overdue = now >= min(since + self.gather_seconds, self.gather_until)
        if missing and link.is_cut_off and self.gather_until < math.inf:
            warn(
                f"the process group was destroyed before {rank_list(missing)} could deliver a "
                f"summary of {window}; for all ranks, run "
                f"`stepwatch analyze {self._folder.location}`"
            )
            return True
        if awaited and link.is_linked and not is_overdue and len(self._open) < _MOST_OPEN:
            return False
        if awaited:
            warn(
                f"{rank_list(awaited)} delivered no summary of {window} within "
                f"{duration(now - since)}; the rest are analysed"
            )
        return True

    def _conclude(self, window: PlannedWindow, deliveries: list[_Delivery]) -> None:
        summaries = {each.rank: each.summary for each in deliveries if each.summary}
        for problem in {each.problem for each in deliveries[1:] if each.problem and summaries}:
            ranks = rank_list(each.rank for each in deliveries if each.problem == problem)
            warn_once(f"no trace of {window} from {ranks}: {problem}", key=(ranks, problem))
        self._stored = dict(list(self._stored.items())[-_MOST_ANNOUNCED:]) | {window.start: []}
        with shielded("analysing a profile window"):
            if summaries and self._analyse(list(summaries.values())):
                self._stored[window.start] = list(summaries)
        if not self._keeps_traces:
            self._run.link.announce(self._topic, self._stored)

    def supersede_verdict(self) -> None:
        """Later steps have shown more than the last window, so the end does not repeat it."""
        if self.gather_until == math.inf:
            self.verdict = []

    def _analyse(self, summaries: list[bytes]) -> bool:
        """Return whether the run folder now has the result."""
        given = self._analysis_so_far, summaries, self._export_types
        verdict, files = self._run.helper.call(extend, *given)
        self.verdict, self._analysis_so_far = verdict, files["analysis.json"]
        for line in verdict if self.gather_until == math.inf else ():  # Else the end says it.
            info(line)
        with shielded(f"writing to {self._folder.location}"):
            store_analysis(files, self._folder)
            return True
        return False
