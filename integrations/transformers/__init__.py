"""stepwatch for Hugging Face: `Trainer(..., callbacks=[TimeMonitor(), DistProfiler()])`.

A step is one of the Trainer's own: an optimizer step, with all the batches that it accumulates.
"""

from ._callbacks import DistProfiler, ScheduledProfiler, TimeMonitor

__all__ = ["DistProfiler", "ScheduledProfiler", "TimeMonitor"]
