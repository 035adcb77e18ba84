"""In the helper process: notices that its rank has died with a run open, and gathers the facts.

It imports little until then, since every rank of a host runs one.
"""

import os
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypedDict

_FIRST_LOOK_SECONDS = 0.2  # A short run never pays for importing psutil.
_MEMORY_SECONDS = 1.0
_NEARLY_FULL = 0.7
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8


class Papers(TypedDict):
    """What a rank tells its helper as a run begins."""

    run_id: str
    rank: int
    world_size: int
    host: str
    training_thread: int
    folder: str
    notice: str
    sinks: str  # Pickled, in hex. Only a job of one process gives any.
    secrets: dict[str, str]  # The sinks' variables, which may be younger than the helper.


class Death(NamedTuple):
    papers: Papers
    shared: int  # The descriptors of the rank's BlackBox.
    last_stacks: int
    status: int | None  # As in Popen.returncode.
    memory: tuple[int, int] | None  # Used and allowed, shortly before.
    oom_killer_ran: bool
    was_to_end: bool  # It had been sent SIGTERM, or was frozen and so may have been aborted.
    hears_sigterm: bool = True  # Not in start-up, or where it trains outside its main thread.


class Coroner:
    def __init__(self, pid: int, death_bell: list[int]) -> None:
        self._pid = pid
        self._runs: dict[str, tuple[Papers, int, int]] = {}
        self._memory: tuple[int, int] | None = None
        self._next_look, self._oom_kills = (
            time.monotonic() + _FIRST_LOOK_SECONDS,
            _count_oom_kills(),
        )
        self.death_bell = death_bell
        """Becomes readable as the rank dies, where the system has such a thing."""

    def hear(self, descriptors: list[int], run: str, papers: Papers | None) -> None:
        if papers:
            self._runs[run] = papers, os.dup(descriptors[0]), os.dup(descriptors[1])
        elif run in self._runs:
            for descriptor in self._runs.pop(run)[1:]:
                os.close(descriptor)

    def tick(self) -> None:
        if self._runs and time.monotonic() >= self._next_look:
            from ...common.memory import memory_limit

            used, limit = self._memory = memory_limit(self._pid)
            self._oom_kills = _count_oom_kills()
            self._next_look = time.monotonic() + _MEMORY_SECONDS * (used < _NEARLY_FULL * limit)

    def examine(self, was_to_end: bool, hears_sigterm: bool) -> Death | None:
        """Call at once: the rank's parent takes its exit status away. The innermost run counts."""
        if not self._runs:
            return None
        status, run = self._exit_status(), next(reversed(self._runs.values()))
        oom_killer_ran = _count_oom_kills() > self._oom_kills
        return Death(*run, status, self._memory, oom_killer_ran, was_to_end, hears_sigterm)

    def _exit_status(self) -> int | None:
        import fcntl

        with suppress(OSError, IndexError):
            fields = Path(f"/proc/{self._pid}/stat").read_bytes().rpartition(b")")[2].split()
            if fields[0] in (b"Z", b"X"):
                return os.waitstatus_to_exitcode(int(fields[49]))
        with suppress(OSError, IndexError):  # From Linux 6.15 on, it outlives the process.
            asked = struct.pack("Q56x", _PIDFD_INFO_EXIT)
            known, status = struct.unpack(
                "Q52xi", fcntl.ioctl(self.death_bell[0], _PIDFD_GET_INFO, asked)
            )
            return os.waitstatus_to_exitcode(status) if known & _PIDFD_INFO_EXIT else None
        return None


def _count_oom_kills() -> int:
    with suppress(OSError, IndexError):
        return int(Path("/proc/vmstat").read_text().partition("oom_kill ")[2].split()[0])
    return 0
