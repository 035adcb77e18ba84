"""Progress, hangs, stragglers and communication of a training job, from two callbacks."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from stepwatch.runtime.version import VERSION as _VERSION

if _TYPE_CHECKING:
    from stepwatch.analysis.analyze import analyze
    from stepwatch.analysis.errors import InputError
    from stepwatch.analysis.results import Analysis
    from stepwatch.integrations.lightning import DistProfiler, ScheduledProfiler, TimeMonitor
    from stepwatch.reports.page import report
    from stepwatch.runtime.progress import Alert, Progress
    from stepwatch.runtime.sections import section
    from stepwatch.runtime.stalls.report import StallReport

__version__ = _VERSION
__all__ = [
    "Alert",
    "Analysis",
    "DistProfiler",
    "InputError",
    "Progress",
    "ScheduledProfiler",
    "StallReport",
    "TimeMonitor",
    "analyze",
    "report",
    "section",
]

# Loaded on first use, so that reading traces never pays for importing torch.
_HOMES = {
    "Alert": "runtime.progress",
    "Analysis": "analysis.results",
    "DistProfiler": "integrations.lightning",
    "InputError": "analysis.errors",
    "Progress": "runtime.progress",
    "ScheduledProfiler": "integrations.lightning",
    "StallReport": "runtime.stalls.report",
    "TimeMonitor": "integrations.lightning",
    "analyze": "analysis.analyze",
    "report": "reports.page",
    "section": "runtime.sections",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'stepwatch' has no attribute {name!r}")
    return getattr(_import_module(f"stepwatch.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
