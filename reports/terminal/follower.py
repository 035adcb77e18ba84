"""Looks at a run folder again and again, and judges from its heartbeat whether the job lives."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

from ...common.errors import InputError
from ...formats.events import StartEvent
from ...formats.progress import Alert, Progress
from ...formats.run_folder import RunFolder
from ...formats.stored import RankPace, Ranks, Stamp
from ..load.job_health import Condition, condition, process_is_alive
from ..load.run_record import (
    open_folder,
    read_file,
    read_progress,
    read_run,
    read_start,
    run_folders_in,
)

_PATIENCE_SECONDS = 5.0


@dataclass(frozen=True)
class Sight:
    """The job at one look."""

    location: str
    progress: Progress
    condition: Condition
    quiet_seconds: float  # since the last heartbeat
    idle_seconds: float | None  # since the last step, at that heartbeat
    start: StartEvent | None
    is_gone: bool  # its process is known to have ended
    ranks: list[RankPace]
    alerts: tuple[Alert, ...]


class Follower:
    def __init__(
        self,
        location: str,
        clock: Callable[[], float] = time.monotonic,
        wall_clock: Callable[[], float] = time.time,
    ) -> None:
        self._folder = _watched_folder(location)
        self._clock = clock
        self._progress, self._stamp = read_progress(self._folder)
        self._start = read_start(self._folder, self._stamp.run_id)
        self._began_looking = clock()
        # Until we have seen a heartbeat ourselves, there is only the job's own clock to go by.
        self._beat = clock() - max(wall_clock() - self._stamp.time, 0)
        self._verdict_of_others: tuple[Alert, ...] = ()

    def look(self, is_final: bool = False) -> Sight:
        """`is_final`: there will be no other look, so go by what can be known now."""
        asked = self._start
        alive = process_is_alive(asked)
        self._read()
        if self._start is not asked:
            alive = None  # Another run has taken over the folder.
        progress, stamp, now = self._progress, self._stamp, self._clock()
        quiet = now - self._beat
        found = condition(progress, stamp, alive, quiet)
        is_gone = alive is False
        patience = max(_PATIENCE_SECONDS, 2 * stamp.interval_seconds)
        if found == "dead" and not (is_gone or is_final or now - self._began_looking >= patience):
            found = "silent"  # The clock of the job's host may just be behind this one's.
        stepped = progress.last_step_time
        return Sight(
            self._folder.location,
            progress,
            found,
            quiet,
            None if stepped is None else max(stamp.time - stepped, 0),
            self._start,
            is_gone,
            self._ranks(stamp),
            progress.alerts + (self._others_verdict() if found != progress.state else ()),
        )

    def _read(self) -> None:
        # A new run moves the file aside for a moment, and a network disk has its hiccups.
        with suppress(OSError):
            self._folder.fs.invalidate_cache()
            progress, stamp = read_progress(self._folder)
            if stamp != self._stamp:
                self._beat, self._verdict_of_others = self._clock(), ()
            if stamp.run_id != self._stamp.run_id:
                self._start = None
            self._progress, self._stamp = progress, stamp
            self._start = self._start or read_start(self._folder, stamp.run_id)

    def _ranks(self, stamp: Stamp) -> list[RankPace]:
        with suppress(OSError, InputError):
            if (stored := read_file(self._folder, "ranks.json", Ranks)).run_id == stamp.run_id:
                return stored.ranks
        progress, host = self._progress, self._start.host if self._start else None
        own = RankPace(rank=0, host=host, phase=progress.phase, train_step=progress.train_step)
        own.step_seconds = progress.step_seconds
        return [own]

    def _others_verdict(self) -> tuple[Alert, ...]:
        """With rank 0 silent, only another rank's log can say what happened."""
        if not self._verdict_of_others:
            with suppress(OSError, InputError):
                verdicts = read_run(self._folder, self._stamp.run_id).of_kind("culprit")
                if verdicts and (culprit := verdicts[-1]).time > self._stamp.time:
                    alert = Alert("culprit", culprit.message, culprit.train_step or 0)
                    self._verdict_of_others = (alert,)
        return self._verdict_of_others


def _watched_folder(location: str) -> RunFolder:
    folder = open_folder(location)
    if not folder.exists(""):
        raise InputError(f"{location}: no such folder")
    for each in chain([folder], run_folders_in(folder)):
        if each.exists("progress.json"):
            return each
    raise InputError(f"{location}: has no progress.json, which a run with a TimeMonitor writes")
