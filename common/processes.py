"""Whether a process on this machine still runs."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil

ProcessState = Literal["alive", "stopped", "dead"]


def pid_namespace() -> int | None:
    """Containers can share a host's name without sharing its process ids."""
    with suppress(OSError):
        return os.stat("/proc/self/ns/pid").st_ino
    return None


def is_alive(host: str | None, namespace: int | None, pid: int | None) -> bool | None:
    """Of a process that described itself so. None where that cannot be known from here."""
    # On Windows, any signal ends the process.
    if os.name != "posix" or (host, namespace) != (socket.gethostname(), pid_namespace()):
        return None
    if pid is None or not 0 < pid < 2**31:
        return None
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass  # It is another user's.
    return stat_fields(pid)[:1] != ["Z"]


def state_of(pid: int) -> ProcessState:
    """Linux only."""
    letter = next(iter(stat_fields(pid)), "X")
    return "dead" if letter in "ZX" else "stopped" if letter in "Tt" else "alive"


def stat_fields(pid: int) -> list[str]:
    """The fields of /proc/PID/stat that follow the process's name."""
    try:
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return []


def is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
