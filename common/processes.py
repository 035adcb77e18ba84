"""Whether a process on this machine still runs, and what handles this one's signals."""

import ctypes
import os
import socket
from contextlib import suppress
from typing import Literal

import psutil

ProcessState = Literal["alive", "stopped", "dead"]

handler_in_c = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
"""A signal's handler as an address, also where a native library has set it. None by default."""


def pid_namespace() -> int | None:
    """Containers can share a host's name without sharing its process ids."""
    with suppress(OSError):
        return os.stat("/proc/self/ns/pid").st_ino
    return None


def is_alive(host: str | None, namespace: int | None, pid: int | None) -> bool | None:
    """Of a process that described itself so. None where that cannot be known from here."""
    if (host, namespace) != (socket.gethostname(), pid_namespace()) or not 0 < (pid or 0) < 2**31:
        return None
    return state_of(pid or 0) != "dead"


def state_of(pid: int) -> ProcessState:
    try:
        status = psutil.Process(pid).status()
    except psutil.AccessDenied:
        return "alive"
    except psutil.NoSuchProcess:
        return "dead"
    if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
        return "stopped"
    return "dead" if status in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD) else "alive"
