"""The monitor and the profilers, free of any training framework."""

from .monitor.time_monitor import TimeMonitor
from .profiler.dist_profiler import DistProfiler
from .profiler.scheduled_profiler import ScheduledProfiler

__all__ = ["DistProfiler", "ScheduledProfiler", "TimeMonitor"]
