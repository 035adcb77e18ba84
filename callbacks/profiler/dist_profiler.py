"""DistProfiler: a ScheduledProfiler whose windows are analysed across ranks."""

from __future__ import annotations

from functools import partial

from ...runtime.profiling.exchange import Sender, SummaryTransport
from ...runtime.run.run import Run
from .scheduled_profiler import ScheduledProfiler
from .summary_collector import SummaryCollector


class DistProfiler(ScheduledProfiler):
    """Records windows, and says which rank held the others up, what it cost and what to try.

    Takes ScheduledProfiler's arguments. The verdict goes to the log, and the results to
    `analysis.json` in the run folder.
    """

    _analyses = True

    def _make_courier(self, run: Run, name: str) -> SummaryTransport:
        if run.rank == 0:
            return SummaryCollector(run, name, self._settings)
        return Sender(partial(run.connect, name))
