"""One rank's events, a JSON object per line, written by the run folder's thread."""

import os
import time
from collections import deque

import msgspec

from ...common.guard import shielded
from ...formats.run_folder import ANSWER_SECONDS, RunFolder
from ...formats.version import FORMAT

_MOST_UNWRITTEN = 10_000
_REMOTE_SECONDS = 30.0


class EventLog:
    """`write` only queues, so a slow or full disk holds up neither training nor an alert."""

    def __init__(self, folder: RunFolder, name: str) -> None:
        self._folder = folder
        self._name = name
        self._unwritten: deque[bytes] = deque(maxlen=_MOST_UNWRITTEN)
        self._uploaded = b""
        self._next_upload = 0.0

    def write(self, kind: str, **fields: object) -> None:
        event = {"format": FORMAT, "time": round(time.time(), 3), "kind": kind, **fields}
        self._unwritten.append(msgspec.json.encode(event) + b"\n")
        if kind != "pace" or self._folder.is_local or time.monotonic() > self._next_upload:
            self._next_upload = time.monotonic() + _REMOTE_SECONDS
            self._folder.writer.submit(self._flush, ANSWER_SECONDS)

    def close(self, wait_seconds: float = 5.0) -> None:
        """Write what is queued."""
        self._folder.writer.submit(self._flush, ANSWER_SECONDS)
        self._folder.writer.wait(wait_seconds)

    def _flush(self) -> None:
        lines = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
        if not lines:
            return
        with shielded(f"writing to {self._folder.location}"):
            if self._folder.is_local:
                self._append(b"".join(lines))
            else:  # Object stores cannot append.
                self._uploaded += b"".join(lines)
                self._folder.write_bytes(self._name, self._uploaded)

    def _append(self, lines: bytes) -> None:
        path = self._folder.path(self._name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "ab", buffering=0) as file:
            whole = file.tell()
            if file.write(lines) != len(lines):
                file.truncate(whole)  # Half a line would spoil the next one too.
                raise OSError(f"no space left for {path}")
