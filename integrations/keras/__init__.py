"""stepwatch for Keras 3: `model.fit(x, y, callbacks=[TimeMonitor(), DistProfiler()])`."""

from ._callbacks import DistProfiler, ScheduledProfiler, TimeMonitor

__all__ = ["DistProfiler", "ScheduledProfiler", "TimeMonitor"]
