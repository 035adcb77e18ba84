"""What the helper process and the worker process run. Both end when their rank does."""

from __future__ import annotations

import json
import os
import pickle
import select
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

from ..stalls.sentinel import Sentinel

_TICK_SECONDS = 0.2
# A scheduler sends these to every process of a job. The helper must outlive its rank to clean up.
_MEANT_FOR_THE_JOB = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def main() -> None:
    for name in filter(lambda name: hasattr(signal, name), _MEANT_FOR_THE_JOB):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    role, *numbers = sys.argv[2:]
    if role == "serve":
        _serve()
    else:
        # The worker ends first, since it writes into the folders.
        with ExitStack() as folders, ExitStack() as worker, suppress(ConnectionError):
            _watch(socket.socket(fileno=int(numbers[0])), int(numbers[1]), folders, worker)
    os._exit(0)


def start_worker(command: list[str], requests: int, replies: int) -> subprocess.Popen[bytes]:
    one_thread = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(command, stdin=requests, stdout=replies, env=one_thread)


def _watch(rank: socket.socket, pid: int, folders: ExitStack, worker: ExitStack) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps the workers.
    sentinel = Sentinel(rank.send)
    while True:
        if not select.select([rank], [], [], _TICK_SECONDS)[0]:
            from ...common.processes import is_running  # A short run never pays for this import.

            if not is_running(pid):
                return
            sentinel.tick()
            continue
        message, descriptors, _, _ = socket.recv_fds(rank, 1 << 16, 2)
        kind, fields = json.loads(message)
        if kind == "end":
            return
        if kind == "beat":
            sentinel.hear(fields or None)
        elif kind == "scratch":
            folders.callback(shutil.rmtree, fields["folder"], ignore_errors=True)
        elif kind == "worker":
            worker.close()
            worker.callback(start_worker([*sys.orig_argv[:-3], "serve"], *descriptors).kill)
        for descriptor in descriptors:
            os.close(descriptor)


def _serve() -> None:
    import tempfile

    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    reply: object = os.getpid()
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            pickle.dump(reply, replies)
            replies.flush()
            tempfile.tempdir, function, args, kwargs = pickle.load(sys.stdin.buffer)
            try:
                reply = None, function(*args, **kwargs)
            except Exception as error:  # noqa: BLE001  (raised again in the caller)
                reply = f"{type(error).__name__}: {error}", None
