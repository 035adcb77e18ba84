"""Whether a job is alive. Its heartbeat is progress.json, which is rewritten even in a stall."""

from __future__ import annotations

from typing import Literal

from ...common.processes import is_alive
from ...formats.progress import Progress
from ...formats.stored import Event, Stamp

Condition = Literal["running", "stalled", "finished", "failed", "frozen", "silent", "dead"]

SILENT_SECONDS = 20.0
DEAD_SECONDS = 120.0


def condition(progress: Progress, stamp: Stamp, alive: bool | None, quiet: float) -> Condition:
    """`quiet` is the seconds since the last heartbeat.

    Ask `alive` before reading `progress`, or a job that ends well in between will seem killed.
    """
    if progress.ended:
        return progress.state
    if alive is False:
        return "dead"
    if quiet < max(SILENT_SECONDS, 3 * stamp.interval_seconds):
        return progress.state
    if alive:
        return "frozen"
    return "silent" if quiet < max(DEAD_SECONDS, 6 * stamp.interval_seconds) else "dead"


def process_is_alive(start: Event | None) -> bool | None:
    """None where it cannot be known from here."""
    return None if start is None else is_alive(start.host, start.pid_namespace, start.pid)
