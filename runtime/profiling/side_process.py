"""A process beside the job for work that would hold the GIL, or take the job's memory."""

from __future__ import annotations

import json
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_IDLE_SECONDS = 20.0
# Not multiprocessing: that runs the user's script again, and is barred in daemonic processes.
_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    f"from {__name__} import serve; serve()"
)

# A loader's worker that is forked while Popen runs would hold its pipes open, and so block it.
_spawning = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_spawning.acquire,
        after_in_parent=_spawning.release,
        after_in_child=_spawning.release,
    )


class SideProcessError(Exception):
    """The call raised, or the process died."""


class SideProcess:
    """Starts at the first call. One thread makes the calls, and any thread may `close` it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._last_used = 0.0
        self._closed = False

    def call(
        self,
        function: Callable[_Parameters, _Result],
        *args: _Parameters.args,
        **kwargs: _Parameters.kwargs,
    ) -> _Result:
        process = self._process or self._start()
        assert process.stdin and process.stdout
        result: _Result
        try:
            pickle.dump((function, args, kwargs), process.stdin)
            process.stdin.flush()
            problem, result = pickle.load(process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            self._end()
            raise SideProcessError(f"its process ended with status {process.wait()}") from None
        self._last_used = time.monotonic()
        if problem:
            raise SideProcessError(problem)
        return result

    def end_if_idle(self) -> None:
        if time.monotonic() - self._last_used > _IDLE_SECONDS:
            self._end()

    def close(self) -> None:
        with _spawning:
            self._closed = True
        self._end()

    def _start(self) -> subprocess.Popen[bytes]:
        with _spawning:
            if self._closed:
                raise SideProcessError("the run is over")
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, json.dumps([str(path) for path in sys.path])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C must not cost the window that it interrupts.
            )
            return self._process

    def _end(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            with suppress(OSError), process:  # Closes the pipes, and reaps it.
                pass


def serve() -> None:
    """The side process's whole life. It ends when the job does, as its input closes."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    reply: tuple[str | None, object]
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            function, args, kwargs = pickle.load(sys.stdin.buffer)
            try:
                reply = None, function(*args, **kwargs)
            except Exception as error:  # noqa: BLE001  (raised again in the caller)
                reply = f"{type(error).__name__}: {error}", None
            pickle.dump(reply, replies)
            replies.flush()
    os._exit(0)
