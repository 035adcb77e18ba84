"""Lightning calls this for every Trainer. With STEPWATCH=1 it adds a TimeMonitor."""

import json
import os


def callbacks() -> list[object]:
    if os.environ.get("STEPWATCH", "").strip().lower() in ("1", "true", "yes", "on"):
        from stepwatch.common.guard import shielded

        with shielded("adding a TimeMonitor for STEPWATCH=1"):
            from stepwatch.integrations.lightning._automatic import monitors_to_add

            return monitors_to_add(**json.loads(os.environ.get("STEPWATCH_OPTIONS", "{}")))
    return []
