"""The files in a run folder through which a command asks rank 0 of a running job for something.

Each request has a file of its own, so none can overwrite another.
"""

import os
import socket
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec

from ...common.errors import InputError
from ...common.processes import is_alive, pid_namespace
from ...formats.run_folder import RunFolder
from ...formats.stall_report import StallReport
from ...formats.stored import decode

_HEARTBEAT = "listening.json"
_REQUEST, _ANSWER = ".request.json", ".answer.json"
_HEARTBEAT_SECONDS = 10.0
_SILENCE_SECONDS = 120.0  # Leaves room for the clocks of two hosts to differ.

_Content = TypeVar("_Content")


@dataclass(frozen=True)
class Subject(Generic[_Content]):
    folder: str
    noun: str
    listener: str
    answer: type[_Content]

    @property
    def heartbeat(self) -> str:
        return f"{self.folder}/{_HEARTBEAT}"


class BookedWindow(msgspec.Struct):
    steps: list[int]
    folder: str


TRIGGERS = Subject("triggers", "trigger", "ScheduledProfiler or DistProfiler", BookedWindow)
STACKS = Subject("stacks", "request", "TimeMonitor", StallReport)


class _Heartbeat(msgspec.Struct):
    run_id: str
    time: float
    host: str
    pid_namespace: int | None
    pid: int


class Inbox:
    """The job's side."""

    def __init__(self, folder: RunFolder, run_id: str, subject: Subject[Any]) -> None:
        self._folder, self._subject = folder, subject
        self._run_id = run_id
        self._next_beat = 0.0
        self._taken: set[str] = set()

    def beat(self) -> None:
        if time.monotonic() >= self._next_beat:
            self._next_beat = time.monotonic() + _HEARTBEAT_SECONDS
            process = socket.gethostname(), pid_namespace(), os.getpid()
            beat = _Heartbeat(self._run_id, time.time(), *process)
            self._folder.write_json(self._subject.heartbeat, beat)

    def new_requests(self) -> list[str]:
        waiting = [
            name.removesuffix(_REQUEST)
            for name in self._folder.names(self._subject.folder)
            if name.startswith(self._run_id) and name.endswith(_REQUEST)
        ]
        new = [name for name in waiting if name not in self._taken]
        self._taken = set(waiting)
        return new

    def answer(self, request: str, answer: Mapping[str, Any] | msgspec.Struct) -> None:
        stem = f"{self._subject.folder}/{request}"
        self._folder.write_json(stem + _ANSWER, answer)
        self._folder.remove(stem + _REQUEST)

    def close(self) -> None:
        with suppress(OSError):
            if self._next_beat:
                self._folder.remove(self._subject.heartbeat)
                self._folder.remove_if_empty(self._subject.folder)


def ask(folder: RunFolder, subject: Subject[_Content], wait_seconds: float) -> _Content:
    """Ask the job that writes to `folder`. Raises InputError if it won't answer."""
    run_id = _listening_run(folder, subject)
    request = f"{subject.folder}/{run_id}-{time.time_ns()}-{uuid.uuid4().hex[:8]}"
    deadline = time.monotonic() + wait_seconds
    folder.write_json(request + _REQUEST, {"time": time.time()})
    try:
        while True:
            listening = folder.exists(subject.heartbeat)  # First: a job answers before it leaves.
            if answer := _read(folder, request + _ANSWER, subject.answer):
                return answer
            if not listening:
                cause = f"the run ended before it took the {subject.noun}"
                raise InputError(f"{folder.location}: {cause}")
            if time.monotonic() > deadline:
                raise InputError(
                    f"{folder.location}: the job did not answer within {wait_seconds:g} s; "
                    "it or one of its ranks may be frozen"
                )
            time.sleep(0.1 if folder.is_local else 1.0)
    finally:
        folder.remove(request + _REQUEST)
        folder.remove(request + _ANSWER)


def _listening_run(folder: RunFolder, subject: Subject[Any]) -> str:
    beat = _read(folder, subject.heartbeat, _Heartbeat)
    if beat is None and not folder.exists(""):
        cause = "no such folder"
    elif beat is None:
        cause = f"not the folder of a running job with a {subject.listener}"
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
