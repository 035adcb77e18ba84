"""DistProfiler: a ScheduledProfiler whose windows are analysed across ranks."""

from .scheduled_profiler import ScheduledProfiler


class DistProfiler(ScheduledProfiler):
    """Records windows, and says which rank held the others up, what it cost and what to try.

    Takes ScheduledProfiler's arguments. The verdict goes to the log, and the results to
    `analysis.json` in the run folder.
    """

    _analyses = True
