"""A rank's end of its helper process, which watches the GIL and starts the worker process.

The helper is no child of the job, so `os.wait()` there behaves as without us. Neither process
imports from the working folder, and the helper removes our temporary folder if the job is killed.
"""

from __future__ import annotations

import ctypes
import json
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, ParamSpec, TypeVar

from ...common.forks import at_fork, fork_safe
from . import helper_process

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_PR_GET_CHILD_SUBREAPER = 37


class WorkerError(Exception):
    """The call raised, or the worker process died."""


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
        self._worker: tuple[int, IO[bytes], IO[bytes]] | None = None
        self._own_child: subprocess.Popen[bytes] | None = None
        self._scratch: str | None = None
        self._socket: socket.socket | None = None
        if os.name == "posix" and not getattr(sys, "frozen", False) and not _adopts_orphans():
            self._socket, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
            self._socket.setblocking(False)
            command = _command("watch", str(theirs.fileno()), str(os.getpid()))
            with theirs:
                # The shell ends at once. In a session of its own, the helper hears no Ctrl-C.
                subprocess.run(
                    ["/bin/sh", "-c", '"$@" &', "sh", *command],
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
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
        """A free name on the local disk."""
        if self._scratch is None or not os.path.isdir(self._scratch):  # /tmp gets cleaned.
            self._scratch = tempfile.mkdtemp(prefix="stepwatch-")
            self.tell("scratch", folder=self._scratch)
        return os.path.join(self._scratch, uuid.uuid4().hex)

    def call(
        self,
        function: Callable[_Parameters, _Result],
        *args: _Parameters.args,
        **kwargs: _Parameters.kwargs,
    ) -> _Result:
        """Run work that would hold the GIL, or take the job's memory, in the worker process."""
        result: _Result
        with self._calling:
            if not self._users:
                raise WorkerError("the run is over")
            scratch = os.path.dirname(self.scratch_path())
            try:
                _, requests, replies = self._worker or self._start_worker()
                pickle.dump((scratch, function, args, kwargs), requests)
                requests.flush()
                problem, result = pickle.load(replies)
            except (EOFError, OSError, ValueError, pickle.UnpicklingError):
                self._end_worker()
                raise WorkerError("its process ended") from None
        if problem:
            raise WorkerError(problem)
        return result

    def rest(self) -> None:
        """End the worker process, unless a call is under way. The next call starts another."""
        if self._calling.acquire(blocking=False):
            self._end_worker()
            self._calling.release()

    def release(self) -> None:
        with self._sharing:
            self._users -= 1
            if self._users or Helper._shared is not self:
                return
            Helper._shared = None
        self._end_worker()
        self.tell("end")
        if self._socket:
            self._socket.close()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _start_worker(self) -> tuple[int, IO[bytes], IO[bytes]]:
        (their_input, requests), (replies, their_output) = os.pipe(), os.pipe()
        try:
            if not self.tell("worker", their_input, their_output):
                self._own_child = helper_process.start_worker(
                    _command("serve"), their_input, their_output
                )
        finally:
            os.close(their_input)
            os.close(their_output)
        reader = os.fdopen(replies, "rb")
        writer = os.fdopen(requests, "wb")
        self._worker = pickle.load(reader), writer, reader
        return self._worker

    def _end_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            with suppress(OSError):
                os.kill(worker[0], getattr(signal, "SIGKILL", signal.SIGTERM))
            for pipe in worker[1:]:
                with suppress(OSError):
                    pipe.close()
        if self._own_child:
            self._own_child.wait()


def _command(*arguments: str) -> list[str]:
    """Python with the job's libraries, but with neither its working folder nor its script's."""
    script = getattr(sys.modules.get("__main__"), "__file__", None) or "."
    own: set[Any] = {os.getcwd(), os.path.dirname(os.path.abspath(script)), *sys.path[:1]}
    paths = [os.path.abspath(path) for path in sys.path if path not in own]
    paths = [path for path in paths if path not in own]
    home = os.path.dirname(sys.modules[__name__.partition(".")[0]].__path__[0])
    start = (
        "import json, sys; sys.path[:] = dict.fromkeys(sys.path + json.loads(sys.argv[1])); "
        f"from {helper_process.__name__} import main; main()"
    )
    return [sys.executable, "-I", "-S", "-c", start, json.dumps([*paths, home]), *arguments]


def _adopts_orphans() -> bool:
    """A container's first process does, and the helper would become its child after all."""
    adopts = ctypes.c_int(os.getpid() == 1)
    if sys.platform == "linux" and not adopts:
        ctypes.CDLL(None).prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(adopts), 0, 0, 0)
    return bool(adopts)


at_fork(after_in_child=lambda: setattr(Helper, "_shared", None))
