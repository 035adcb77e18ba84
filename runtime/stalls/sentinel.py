"""A rank's end of its sentinel process: no thread can run while a call holds the GIL."""

from __future__ import annotations

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from .processes import DUMP_SIGNAL, Process, forget_dumps
from .timer import Reading

_SCRIPT = str(Path(__file__).with_name("sentinel_process.py"))


def can_have_sentinel(process: Process) -> bool:
    is_python = bool(sys.executable) and not getattr(sys, "frozen", False)
    return is_python and process.dump_descriptor is not None


class Sentinel:
    """`kill_after` is the time from its alert to its killing this process; infinite for never."""

    def __init__(self, process: Process, rank: int, kill_after: float, evidence_path: str) -> None:
        assert process.dump_descriptor is not None
        settings = (process.pid, process.dump_descriptor, DUMP_SIGNAL, process.training_thread)
        self.watchdog_thread = process.pid
        self._least_limit = 0.0
        # Both ends stay open here, so a write can never raise SIGPIPE.
        beats, alerts = os.pipe(), os.pipe()
        self._ends = [os.fdopen(end, mode, 0) for end, mode in _modes(beats) + _modes(alerts)]
        self._beats, self._alerts = self._ends[1], self._ends[2]
        os.set_blocking(beats[1], False)
        os.set_blocking(alerts[0], False)
        arguments = map(str, (*settings, rank, kill_after, evidence_path))
        self._child = subprocess.Popen(
            [sys.executable, "-I", "-S", _SCRIPT, *arguments],
            stdin=beats[0],
            stdout=alerts[1],
            pass_fds=[process.dump_descriptor],
        )

    def beat(self, reading: Reading) -> None:
        phase, _, step = reading.position
        limit = max(reading.limit, self._least_limit)
        with suppress(ValueError):  # Closed meanwhile.
            self._beats.write(
                f"{limit} {self.watchdog_thread} in {phase} at step {step}\n".encode()
            )

    def hold(self, least_limit: float, reading: Reading) -> None:
        """Until the next call, allow at least this long."""
        self._least_limit = least_limit
        self.beat(reading)

    def take_alert(self) -> str | None:
        """What the sentinel has said since the last call, while this process could not run."""
        said = self._alerts.read(4096)
        if not said:
            return None
        forget_dumps()
        return str(said.decode().splitlines()[-1])

    def close(self) -> None:
        self._child.kill()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(5)
        for end in self._ends:
            end.close()


def _modes(pipe: tuple[int, int]) -> list[tuple[int, str]]:
    return [(pipe[0], "rb"), (pipe[1], "wb")]
