"""stepwatch for Keras 3: `model.fit(x, y, callbacks=[TimeMonitor(), DistProfiler()])`."""

from ._monitor import TimeMonitor
from ._profiler import DistProfiler, ScheduledProfiler

__all__ = ["DistProfiler", "ScheduledProfiler", "TimeMonitor"]
