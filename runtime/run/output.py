"""What a rank writes into a run folder as the run goes. No call here waits for the disk."""

import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from ...common.guard import shielded
from ...formats import run_folder
from ...formats.events import Event, PaceEvent, PauseEvent, UsageEvent

FLUSH_SECONDS = 5.0
_MOST_UNWRITTEN = 10_000
_REMOTE_SECONDS = 30.0
_PART_BYTES = 32_768
_PAUSES_BEFORE_RETRIES = (0.05, 0.25)


class Output:
    """What a write fails to store is kept, and goes with the next one.

    Where a file cannot be appended to, the log is stored in parts. A second writer of one rank's
    log, such as its helper, gives a `first_part` that the rank itself never reaches.
    """

    def __init__(self, location: str, run_id: str, rank: int, first_part: int = 0) -> None:
        self.folder = run_folder.RunFolder(location, run_id)
        self._log_stem = f"events/{run_id}/rank-{rank}"
        self._unwritten: deque[bytes] = deque(maxlen=_MOST_UNWRITTEN)
        self._newest: dict[str, Mapping[str, Any] | msgspec.Struct] = {}
        self._written: dict[str, object] = {}
        self._jobs: dict[Callable[[], object], None] = {}
        self._appends = self.folder.is_local
        self._part, self._in_part = first_part, b""
        self._next_upload = 0.0

    @property
    def heartbeat_seconds(self) -> float:
        return 1.0 if self.folder.is_local else 15.0

    def record(self, event: Event) -> None:
        """Add a line to this rank's event log."""
        self._unwritten.append(msgspec.json.encode(event) + b"\n")
        is_routine = isinstance(event, PaceEvent | PauseEvent | UsageEvent)
        if not is_routine or time.monotonic() > self._next_upload:
            self.later(self._write_events)

    def keep_current(self, name: str, content: Mapping[str, Any] | msgspec.Struct) -> None:
        """Rewrite a JSON file. A slow disk skips to the newest content."""
        self._newest[name] = content
        self.later(self._write_newest)
        if self._unwritten and (self._appends or time.monotonic() > self._next_upload):
            self.later(self._write_events)

    def later(self, job: Callable[[], object]) -> None:
        """Have the folder's thread do this, unless it is already waiting there."""
        self._jobs[job] = None
        self.folder.writer.submit(self._do_jobs, run_folder.ANSWER_SECONDS)

    def flush(self, seconds: float | None = None) -> None:
        self.later(self._write_the_rest)
        self.folder.writer.wait(FLUSH_SECONDS if seconds is None else seconds)

    def _do_jobs(self) -> None:
        for job in list(self._jobs):
            del self._jobs[job]
            with self._shielded():
                job()

    def _shielded(self) -> Any:
        return shielded(f"writing to {self.folder.location}")

    def _write_the_rest(self) -> None:
        """No later write will carry what fails now."""
        for pause in (0.0, *_PAUSES_BEFORE_RETRIES):
            if self._unwritten or self._outdated():
                time.sleep(pause)
                self._write_newest()
                with self._shielded():
                    self._write_events()

    def _outdated(self) -> list[str]:
        newest = self._newest.copy()
        return [name for name in newest if self._written.get(name) is not newest[name]]

    def _write_newest(self) -> None:
        for name in self._outdated():
            with self._shielded():
                self.folder.claim(name)
                content = self._newest[name]
                self.folder.write_json(name, content)
                self._written[name] = content

    def _write_events(self) -> None:
        lines = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
        try:
            if lines and not (self._appends and self._append(b"".join(lines))):
                self._upload(b"".join(lines))
        except Exception:
            self._unwritten.extendleft(reversed(lines))
            raise

    def _append(self, lines: bytes) -> bool:
        """False on a mounted bucket, which takes only whole files."""
        path = self.folder.path(f"{self._log_stem}.jsonl")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            with open(path, "ab", buffering=0) as file:
                whole = file.tell()
                if file.write(lines) != len(lines):
                    file.truncate(whole)  # Half a line would spoil the next one too.
                    raise OSError(f"no space left for {path}")
        except OSError as error:
            if error.errno not in run_folder.UNSUPPORTED:
                raise
            self._appends, self._part = False, self._part or int(os.path.exists(path))
        # Routine events go with the next heartbeat, which spares a write for each step.
        self._next_upload = time.monotonic() + 2 * self.heartbeat_seconds
        return self._appends

    def _upload(self, lines: bytes) -> None:
        part = f".{self._part:06}" if self._part else ""
        self.folder.write_bytes(f"{self._log_stem}{part}.jsonl", self._in_part + lines)
        self._in_part += lines
        self._next_upload = time.monotonic() + _REMOTE_SECONDS
        if len(self._in_part) > _PART_BYTES or self.folder.is_local:  # A mount may not overwrite.
            self._part, self._in_part = self._part + 1, b""
