"""Lightning calls this for every Trainer. With STEPWATCH=1 it adds a TimeMonitor."""

import os


def callbacks() -> list[object]:
    if os.environ.get("STEPWATCH", "").strip().lower() not in ("1", "true", "yes", "on"):
        return []
    from stepwatch.integrations.lightning._monitor import AutomaticTimeMonitor

    return [AutomaticTimeMonitor()]
