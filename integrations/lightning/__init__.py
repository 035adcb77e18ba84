"""The callbacks for a Lightning Trainer, of `lightning.pytorch` or of `pytorch_lightning`."""

from ._monitor import TimeMonitor
from ._profiler import DistProfiler, ScheduledProfiler

__all__ = ["DistProfiler", "ScheduledProfiler", "TimeMonitor"]
