"""One rank's events, a JSON object per line, written from a thread of their own."""

import os
import time
from collections import deque

import msgspec

from .background import Ticker
from .guard import shielded
from .run_folder import RunFolder
from .version import FORMAT

_MOST_UNWRITTEN = 10_000
_LOCAL_SECONDS = 1.0
_REMOTE_SECONDS = 30.0


class EventLog:
    """`write` only queues, so a slow or full disk holds up neither training nor an alert."""

    def __init__(self, folder: RunFolder, name: str) -> None:
        self._folder = folder
        self._name = name
        self._unwritten: deque[bytes] = deque(maxlen=_MOST_UNWRITTEN)
        self._uploaded = b""
        seconds = _LOCAL_SECONDS if folder.is_local else _REMOTE_SECONDS
        self._ticker = Ticker("events", seconds, self._flush, finish=self._flush)
        self._ticker.start()

    def write(self, kind: str, **fields: object) -> None:
        event = {"format": FORMAT, "time": round(time.time(), 3), "kind": kind, **fields}
        self._unwritten.append(msgspec.json.encode(event) + b"\n")
        if kind != "pace":
            self._ticker.wake()

    def close(self, wait_seconds: float = 5.0) -> None:
        """Write what is queued. Later events are dropped."""
        self._ticker.stop(wait_seconds)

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
