"""Progress, hangs, stragglers and communication of a training job, from two callbacks."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from stepwatch.formats.version import VERSION as _VERSION

if _TYPE_CHECKING:
    from stepwatch.analysis.analyze import analyze as analyze
    from stepwatch.common.errors import InputError as InputError
    from stepwatch.formats.analysis import Analysis as Analysis
    from stepwatch.formats.progress import Alert as Alert
    from stepwatch.formats.progress import Progress as Progress
    from stepwatch.formats.stall_report import StallReport as StallReport
    from stepwatch.integrations.lightning import DistProfiler as DistProfiler
    from stepwatch.integrations.lightning import ScheduledProfiler as ScheduledProfiler
    from stepwatch.integrations.lightning import TimeMonitor as TimeMonitor
    from stepwatch.reports.html import report as report
    from stepwatch.runtime.run.sections import section as section

__version__ = _VERSION

# Each name is loaded on first use, so that reading traces never pays for importing torch.
_HOMES = {
    "Alert": "formats.progress",
    "Analysis": "formats.analysis",
    "DistProfiler": "integrations.lightning",
    "InputError": "common.errors",
    "Progress": "formats.progress",
    "ScheduledProfiler": "integrations.lightning",
    "StallReport": "formats.stall_report",
    "TimeMonitor": "integrations.lightning",
    "analyze": "analysis.analyze",
    "report": "reports.html",
    "section": "runtime.run.sections",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'stepwatch' has no attribute {name!r}")
    return getattr(_import_module(f"stepwatch.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
