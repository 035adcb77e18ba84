"""stepwatch for MindSpore: `model.train(epochs, dataset, callbacks=[TimeMonitor()])`."""

from ._monitor import TimeMonitor

__all__ = ["TimeMonitor"]
