"""The callbacks for a Lightning Trainer, of `lightning.pytorch` or of `pytorch_lightning`."""

from ._callbacks import DistProfiler, ScheduledProfiler, TimeMonitor

__all__ = ["DistProfiler", "ScheduledProfiler", "TimeMonitor"]
