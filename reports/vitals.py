"""Whether a job is alive. Its heartbeat is progress.json, which is rewritten even in a stall."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Literal

from ..runtime.progress import Progress
from .stored import Event, Stamp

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


def pid_namespace() -> int | None:
    """Containers can share a host's name without sharing its process ids."""
    with suppress(OSError):
        return os.stat("/proc/self/ns/pid").st_ino
    return None


def process_is_alive(start: Event | None) -> bool | None:
    """None where it cannot be known from here."""
    if start is None or start.host != socket.gethostname() or os.name != "posix":
        return None
    if start.pid_namespace not in (None, pid_namespace()):
        return None
    if start.pid is None or not 0 < start.pid < 2**31:
        return None
    try:
        os.kill(start.pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass  # It is another user's.
    return not _is_zombie(start.pid)


def _is_zombie(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].startswith(b" Z")
    return False
