"""What a rank writes into a run folder as the run goes. No call here waits for the disk."""

import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from ...common.guard import shielded
from ...formats import run_folder
from ...formats.events import Event, PaceEvent

_MOST_UNWRITTEN = 10_000
_REMOTE_SECONDS = 30.0


class Output:
    def __init__(self, location: str, run_id: str, rank: int) -> None:
        self.folder = run_folder.RunFolder(location, run_id)
        self._log_name = f"events/{run_id}/rank-{rank}.jsonl"
        self._unwritten: deque[bytes] = deque(maxlen=_MOST_UNWRITTEN)
        self._newest: dict[str, Mapping[str, Any] | msgspec.Struct] = {}
        self._jobs: dict[Callable[[], object], None] = {}
        self._uploaded = b""
        self._next_upload = 0.0

    @property
    def heartbeat_seconds(self) -> float:
        return 1.0 if self.folder.is_local else 15.0

    def record(self, event: Event) -> None:
        """Add a line to this rank's event log."""
        self._unwritten.append(msgspec.json.encode(event) + b"\n")
        is_routine = isinstance(event, PaceEvent) and not self.folder.is_local
        if not is_routine or time.monotonic() > self._next_upload:
            self._next_upload = time.monotonic() + _REMOTE_SECONDS
            self.later(self._write_events)

    def keep_current(self, name: str, content: Mapping[str, Any] | msgspec.Struct) -> None:
        """Rewrite a JSON file. A slow disk skips to the newest content."""
        self._newest[name] = content
        self.later(self._write_newest)

    def later(self, job: Callable[[], object]) -> None:
        """Have the folder's thread do this, unless it is already waiting there."""
        self._jobs[job] = None
        self.folder.writer.submit(self._do_jobs, run_folder.ANSWER_SECONDS)

    def flush(self, seconds: float = 5.0) -> None:
        self.later(self._write_events)
        self.folder.writer.wait(seconds)

    def _do_jobs(self) -> None:
        for job in list(self._jobs):
            del self._jobs[job]
            with shielded(f"writing to {self.folder.location}"):
                job()

    def _write_newest(self) -> None:
        for name in list(self._newest):
            self.folder.claim(name)
            self.folder.write_json(name, self._newest.pop(name))

    def _write_events(self) -> None:
        lines = b"".join([self._unwritten.popleft() for _ in range(len(self._unwritten))])
        if lines and not self.folder.is_local:  # Object stores cannot append.
            self._uploaded += lines
            self.folder.write_bytes(self._log_name, self._uploaded)
        elif lines:
            path = self.folder.path(self._log_name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "ab", buffering=0) as file:
                whole = file.tell()
                if file.write(lines) != len(lines):
                    file.truncate(whole)  # Half a line would spoil the next one too.
                    raise OSError(f"no space left for {path}")
