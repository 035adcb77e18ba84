"""A Python process beside this one, for work that would hold the GIL or take much memory.

It is not multiprocessing, whose spawn runs the user's script again and whose fork is unsafe
beside threads. It imports nothing from the working folder or the script's.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import IO, ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# A terminal or a scheduler sends these to every process of a job, but they are meant for the job.
_IGNORED_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


class SideProcessError(Exception):
    """The call raised, or the process died."""


class SideProcess:
    """Starts at the first call, and again after `end`. One thread at a time makes the calls.

    `launch` may have another process start it on these two pipes, and says whether it did.
    """

    def __init__(
        self, launch: Callable[[int, int], bool] = lambda requests, replies: False
    ) -> None:
        self._launch = launch
        self._running: tuple[int, IO[bytes], IO[bytes]] | None = None
        self._child: subprocess.Popen[bytes] | None = None

    def call(
        self,
        function: Callable[_Parameters, _Result],
        *args: _Parameters.args,
        **kwargs: _Parameters.kwargs,
    ) -> _Result:
        result: _Result
        try:
            _, requests, replies = self._running or self._start()
            pickle.dump((function, args, kwargs), requests)
            requests.flush()
            problem, result = pickle.load(replies)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            self.end()
            raise SideProcessError("its process ended") from None
        if problem:
            raise SideProcessError(problem)
        return result

    def end(self) -> None:
        """From any thread. A call that is under way raises."""
        running, self._running = self._running, None
        if running:
            with suppress(OSError):
                os.kill(running[0], getattr(signal, "SIGKILL", signal.SIGTERM))
            for pipe in running[1:]:
                with suppress(OSError):
                    pipe.close()
        if child := self._child:
            child.kill()
            child.wait()

    def _start(self) -> tuple[int, IO[bytes], IO[bytes]]:
        (their_input, requests), (replies, their_output) = os.pipe(), os.pipe()
        writer, reader = os.fdopen(requests, "wb"), os.fdopen(replies, "rb")
        try:
            if not self._launch(their_input, their_output):
                self._child = start_serving(their_input, their_output)
        finally:
            os.close(their_input)
            os.close(their_output)
        self._running = pickle.load(reader), writer, reader
        return self._running


def python_command(function: Callable[..., None], *arguments: object) -> list[str]:
    """The command for a Python with our libraries that calls `function(*arguments)`."""
    script = getattr(sys.modules.get("__main__"), "__file__", None) or "."
    users = {os.getcwd(), os.path.dirname(os.path.abspath(script))}
    paths = [path for path in map(os.path.abspath, sys.path) if path not in users]
    home = os.path.dirname(sys.modules[__name__.partition(".")[0]].__path__[0])
    start = (
        "import json, sys; paths, arguments = json.loads(sys.argv[1]); sys.path += paths; "
        f"from {__name__} import ignore_signals; ignore_signals(); "
        f"from {function.__module__} import {function.__name__} as main; main(*arguments)"
    )
    given = json.dumps([list(dict.fromkeys([*paths, home])), arguments])
    return [sys.executable, "-I", "-S", "-c", start, given]


def ignore_signals() -> None:
    for name in _IGNORED_SIGNALS:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)


def start_serving(requests: int, replies: int) -> subprocess.Popen[bytes]:
    one_thread = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(python_command(serve), stdin=requests, stdout=replies, env=one_thread)


def serve() -> None:
    """The side process's whole life. It ends when its input closes."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    reply: object = os.getpid()
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            pickle.dump(reply, replies)
            replies.flush()
            function, args, kwargs = pickle.load(sys.stdin.buffer)
            try:
                reply = None, function(*args, **kwargs)
            except Exception as error:  # noqa: BLE001  (raised again in the caller)
                reply = f"{type(error).__name__}: {error}", None
    os._exit(0)
