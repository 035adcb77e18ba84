"""stepwatch for hand-written loops and Lightning Fabric.

with track(TimeMonitor(), DistProfiler(), model=model, epochs=3) as run:
    for epoch in range(3):
        for batch in run.train(loader):
            ...
"""

from ...callbacks.monitor.time_monitor import TimeMonitor
from ...callbacks.profiler.dist_profiler import DistProfiler
from ...callbacks.profiler.scheduled_profiler import ScheduledProfiler
from ._run import TrackedRun, track

__all__ = ["DistProfiler", "ScheduledProfiler", "TimeMonitor", "TrackedRun", "track"]
