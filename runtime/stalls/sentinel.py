"""Speaks up, from the helper process, when a call holds a rank's GIL and so stops its watchdog.

Like the watchdog it counts only time in which the rank could run, so stopping and continuing a
job raises nothing. It imports little until it has cause, since every rank of a host runs one.
"""

from __future__ import annotations

import math
import os
import select
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypedDict

if TYPE_CHECKING:
    from .processes import Process
    from .work import WorkWatch

_LEAST_SILENCE_SECONDS = 1.5
_LONGEST_TICK_SECONDS = 0.4


class Beat(TypedDict):
    """What the watchdog sends at each look."""

    rank: int
    process: dict[str, Any]
    watchdog_thread: int
    place: str
    limit: float
    kill_after: float  # from the alert; infinite for never
    work_seconds: float
    evidence_path: str


class Sentinel:
    def __init__(self, tell_rank: Callable[[bytes], object]) -> None:
        self._tell_rank = tell_rank
        self._beats: dict[str, Beat] = {}
        self._listen_anew()

    def hear(self, run: str, beat: Beat | None) -> None:
        """None ends the watch over that run. Of nested runs, the innermost counts."""
        if beat:
            self._beats[run] = beat
        else:
            self._beats.pop(run, None)
        self._listen_anew()

    def _listen_anew(self) -> None:
        self._beat = next(reversed(self._beats.values()), None)
        self._ticked_at, self._heard_at = time.monotonic(), time.time()
        self._silence, self._alerted_after = 0.0, math.inf
        self._work: WorkWatch | None = None
        self._has_spared = self.has_found_it_frozen = False

    def tick(self) -> None:
        """Call several times a second while no beat comes."""
        beat, before, self._ticked_at = self._beat, self._ticked_at, time.monotonic()
        if beat is None:
            return
        self._silence += min(self._ticked_at - before, _LONGEST_TICK_SECONDS)
        if self._silence < _LEAST_SILENCE_SECONDS / 2:
            return
        from .processes import Process
        from .work import WorkWatch

        rank = Process(**beat["process"])
        if (state := rank.state()) != "alive":
            was_frozen = self.has_found_it_frozen
            self._listen_anew()
            self.has_found_it_frozen = was_frozen or state == "stopped"
        elif self._alerted_after < math.inf:
            self._work = self._work or WorkWatch(rank.pid, rank.native_thread, self._heard_at)
            self._work.look(())
            self._end_if_idle(beat, rank, self._work)
        elif self._silence > max(beat["limit"], _LEAST_SILENCE_SECONDS):
            self._alert(beat, rank)

    def _alert(self, beat: Beat, rank: Process) -> None:
        from .work import is_in_debugger

        # The signal goes to the watchdog's thread, so that it interrupts no call of the job's.
        dump = rank.dump_stacks(beat["watchdog_thread"])
        if is_in_debugger(rank.dumped_stack()):  # Some debuggers suspend every thread.
            self._listen_anew()
            return
        self._alerted_after, self.has_found_it_frozen = self._silence, True
        alert = f"STALL on rank {beat['rank']}: {self._silence:.1f} s in a call that holds the GIL"
        alert += f", last heard {beat['place']}"
        self._tell_rank(alert.encode())
        threads = [each for each in dump.split("\n\n") if not _is_our_thread(each)]
        threads.sort(key=lambda each: f"{rank.training_thread:x}" not in each.partition("\n")[0])
        lines = [alert, *(f"  {line}" for each in threads for line in each.splitlines())]
        _say("\n".join(lines))
        _keep("\n".join(lines), beat["evidence_path"])

    def _end_if_idle(self, beat: Beat, rank: Process, work: WorkWatch) -> None:
        if self._silence - self._alerted_after < max(beat["kill_after"], _LEAST_SILENCE_SECONDS):
            return
        if not (seen := work.seen_within(beat["work_seconds"])):
            _say(f"ending rank {beat['rank']} with SIGKILL, as on_stall='abort' asks")
            rank.kill()
            self._beat = None
        elif not self._has_spared:
            self._has_spared = True
            _say(f"no abort while rank {beat['rank']} shows work: {seen}")


def _is_our_thread(stack: str) -> bool:
    """The frame that a thread's `run` calls is the fourth from the end."""
    ours = sys.modules["stepwatch"].__path__[0]
    return "threading.py" in stack and ours in "".join(stack.splitlines()[-4:-3])


def _say(text: str) -> None:
    with suppress(OSError):
        for line in f"stepwatch: {text}\n".splitlines(keepends=True):
            if select.select([], [2], [], 0)[1]:
                os.write(2, line.encode(errors="replace"))


def _keep(evidence: str, path: str) -> None:
    from ...common.guard import shielded
    from ...formats.run_folder import RunFolder

    if path:
        with shielded(f"writing {path}"):
            folder = RunFolder(os.path.dirname(path), run_id="")
            folder.write_bytes(os.path.basename(path), f"{evidence}\n".encode(errors="replace"))
