"""The files in a run's `triggers/` through which `stepwatch trigger` talks to rank 0.

Each request has a file of its own, so none can overwrite another.
"""

import os
import socket
import time
import uuid
from contextlib import suppress
from typing import TypeVar

import msgspec

from ...common.errors import InputError
from ...common.processes import is_alive, pid_namespace
from ...formats.run_folder import RunFolder
from ...formats.stored import decode

_FOLDER = "triggers"
_HEARTBEAT = f"{_FOLDER}/listening.json"
_REQUEST, _ANSWER = ".request.json", ".answer.json"
_HEARTBEAT_SECONDS = 10.0
_SILENCE_SECONDS = 120.0  # Leaves room for the clocks of two hosts to differ.

_Content = TypeVar("_Content")


class Answer(msgspec.Struct):
    steps: list[int]
    folder: str


class _Heartbeat(msgspec.Struct):
    run_id: str
    time: float
    host: str
    pid_namespace: int | None
    pid: int


class Inbox:
    """The job's side."""

    def __init__(self, folder: RunFolder, run_id: str) -> None:
        self._folder = folder
        self._run_id = run_id
        self._next_beat = 0.0
        self._taken: set[str] = set()

    def beat(self) -> None:
        if time.monotonic() >= self._next_beat:
            self._next_beat = time.monotonic() + _HEARTBEAT_SECONDS
            process = socket.gethostname(), pid_namespace(), os.getpid()
            beat = _Heartbeat(self._run_id, time.time(), *process)
            self._folder.write_json(_HEARTBEAT, beat)

    def new_requests(self) -> list[str]:
        waiting = [
            name.removesuffix(_REQUEST)
            for name in self._folder.names(_FOLDER)
            if name.startswith(self._run_id) and name.endswith(_REQUEST)
        ]
        new = [name for name in waiting if name not in self._taken]
        self._taken = set(waiting)
        return new

    def answer(self, request: str, answer: Answer) -> None:
        self._folder.write_json(f"{_FOLDER}/{request}{_ANSWER}", answer)
        self._folder.remove(f"{_FOLDER}/{request}{_REQUEST}")

    def close(self) -> None:
        with suppress(OSError):
            self._folder.remove(_HEARTBEAT)
            self._folder.remove_if_empty(_FOLDER)


def request_window(folder: RunFolder, wait_seconds: float) -> Answer:
    """Ask the job that writes to `folder` for one window. Raises InputError if it won't."""
    request = f"{_FOLDER}/{_listening_run(folder)}-{time.time_ns()}-{uuid.uuid4().hex[:8]}"
    deadline = time.monotonic() + wait_seconds
    folder.write_json(request + _REQUEST, {"time": time.time()})
    try:
        while True:
            listening = folder.exists(_HEARTBEAT)  # First: a job answers before it leaves.
            if answer := _read(folder, request + _ANSWER, Answer):
                return answer
            if not listening:
                raise InputError(f"{folder.location}: the run ended before it took the trigger")
            if time.monotonic() > deadline:
                raise InputError(
                    f"{folder.location}: the job did not answer within {wait_seconds:g} s; "
                    "it or one of its ranks may be frozen"
                )
            time.sleep(0.1 if folder.is_local else 1.0)
    finally:
        folder.remove(request + _REQUEST)
        folder.remove(request + _ANSWER)


def _listening_run(folder: RunFolder) -> str:
    beat = _read(folder, _HEARTBEAT, _Heartbeat)
    if beat is None and not folder.exists(""):
        cause = "no such folder"
    elif beat is None:
        cause = "not the folder of a running job with a ScheduledProfiler or DistProfiler"
    elif is_alive(beat.host, beat.pid_namespace, beat.pid) is False:
        cause = f"the job is not running: its process {beat.pid} is gone"
    elif (silence := time.time() - beat.time) > _SILENCE_SECONDS:
        cause = f"the job is not running: it has been silent for {silence:.0f} s"
    else:
        return beat.run_id
    raise InputError(f"{folder.location}: {cause}")


def _read(folder: RunFolder, name: str, kind: type[_Content]) -> _Content | None:
    try:
        return decode(folder.read_bytes(name), kind, folder.url(name))
    except (FileNotFoundError, NotADirectoryError):
        return None
