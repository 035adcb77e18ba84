"""A rank's end of its helper process, which watches the GIL and starts the side process.

The helper is no child of the job, so `os.wait()` there behaves as without us. It removes our
temporary folder if the job is killed.
"""

from __future__ import annotations

import ctypes
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from ...common.forks import at_fork, fork_safe
from ...common.side_process import SideProcess, SideProcessError, python_command
from .helper_process import in_folder, watch

_Result = TypeVar("_Result")

_PR_GET_CHILD_SUBREAPER = 37
_IDLE_SECONDS = 1.0
# A scheduler signals every process of a job, also one whose Python is only just starting.
_IN_THE_BACKGROUND = 'trap "" HUP TERM USR1 USR2; "$@" &'


class Helper:
    """Get it from `share` on the training thread, and `release` it when the run is over."""

    _shared: Helper | None = None
    _sharing = fork_safe(threading.RLock())

    @classmethod
    def share(cls) -> Helper:
        with cls._sharing:
            helper = cls._shared = cls._shared or cls()
            helper._users += 1
            return helper

    def __init__(self) -> None:
        self._users = 0
        self._calling = fork_safe(threading.Lock())
        self._called_at = 0.0
        self._side = SideProcess(partial(self.tell, "side"))
        self._scratch: str | None = None
        self._socket: socket.socket | None = None
        if os.name == "posix" and not getattr(sys, "frozen", False) and not _adopts_orphans():
            self._socket, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
            self._socket.setblocking(False)
            with theirs, _death_bell() as bell, suppress(OSError):
                command = python_command(watch, theirs.fileno(), bell, os.getpid())
                # The shell ends at once. In a session of its own, the helper hears no Ctrl-C.
                subprocess.run(
                    ["/bin/sh", "-c", _IN_THE_BACKGROUND, "sh", *command],
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno(), *bell],
                    cwd="/",
                    start_new_session=True,
                    check=False,
                )

    def tell(self, kind: str, *descriptors: int, **fields: object) -> bool:
        """Never blocks. False where there is no helper process, or it does not listen."""
        if self._socket is not None:
            with suppress(OSError):
                message = json.dumps([kind, fields]).encode()
                return bool(socket.send_fds(self._socket, [message], descriptors))
        return False

    def heard(self) -> str | None:
        """What the helper has said since the last call."""
        with suppress(OSError):
            return self._socket.recv(4096).decode() if self._socket else None
        return None

    def scratch_path(self) -> str:
        """A free name on the local disk, which keeps a pause short wherever the run folder is."""
        if self._scratch is None or not os.path.isdir(self._scratch):  # /tmp gets cleaned.
            self._scratch = tempfile.mkdtemp(prefix="stepwatch-")
            self.tell("scratch", folder=self._scratch)
        return os.path.join(self._scratch, uuid.uuid4().hex)

    def call(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        """Run work that would hold the GIL, or take the job's memory, in the side process."""
        with self._calling:
            if not self._users:
                raise SideProcessError("the run is over")
            scratch = os.path.dirname(self.scratch_path())
            try:
                return self._side.call(in_folder, scratch, function, *arguments)
            finally:
                self._called_at = time.monotonic()

    def rest(self) -> None:
        """End the side process if it is idle. The next call starts another."""
        if time.monotonic() - self._called_at > _IDLE_SECONDS and self._calling.acquire(False):
            self._side.end()
            self._calling.release()

    def release(self) -> None:
        with self._sharing:
            self._users -= 1
            if self._users or Helper._shared is not self:
                return
            Helper._shared = None
        self._side.end()
        self.tell("end")
        if self._socket:
            self._socket.close()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)


@contextmanager
def _death_bell() -> Iterator[list[int]]:
    """Opened here, since a rank can be gone, with its exit status, before its helper is up."""
    bell: list[int] = []
    with suppress(AttributeError, OSError):
        bell.append(os.pidfd_open(os.getpid()))
    try:
        yield bell
    finally:
        for descriptor in bell:
            os.close(descriptor)


def _adopts_orphans() -> bool:
    """A container's first process does, and the helper would become its child after all."""
    adopts = ctypes.c_int(os.getpid() == 1)
    if sys.platform == "linux" and not adopts:
        ctypes.CDLL(None).prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(adopts), 0, 0, 0)
    return bool(adopts)


at_fork(after_in_child=lambda: setattr(Helper, "_shared", None))
