"""The monitor and the profilers, free of any training framework."""

from .dist_profiler import DistProfiler
from .scheduled_profiler import ScheduledProfiler
from .time_monitor import TimeMonitor

__all__ = ["DistProfiler", "ScheduledProfiler", "TimeMonitor"]
