"""Looks at a run folder again and again, and judges from its heartbeat whether the job lives."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import cast

from ...common.errors import InputError
from ...common.polling import comes_true
from ...formats.event_logs import first_crash, logs_of, read_troubles
from ...formats.events import FindingEvent, StartEvent
from ...formats.job import JOB_FILE, Job
from ...formats.progress import Alert, AlertKind, Progress, State
from ...formats.run_folder import RunFolder
from ...formats.stored import NewerFormatError, RankPace, Ranks, Stamp
from ..load.job_health import Condition, condition, process_is_alive
from ..load.run_record import (
    open_folder,
    read_file,
    read_progress,
    read_start,
    run_folders_in,
)

_PATIENCE_SECONDS = 5.0
_WRITING_SECONDS = 1.5
_LAST_WORDS_SECONDS = 4.0  # A helper process needs a moment to tell why its rank has died.
_PAUSE_PER_SECOND_OF_READING = 10
_OVER = ("finished", "failed", "interrupted", "dead")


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
    is_last: bool  # no later look can tell more


class Follower:
    def __init__(
        self,
        location: str,
        clock: Callable[[], float] = time.monotonic,
        wall_clock: Callable[[], float] = time.time,
    ) -> None:
        self._location, self._folder = location, _watched_folder(location)
        self._clock = clock
        comes_true(self._whole_progress, _WRITING_SECONDS)
        self._progress, self._stamp = self._whole_progress() or read_progress(self._folder)
        self._start = read_start(self._folder, self._stamp.run_id)
        self._began_looking = clock()
        # Until we have seen a heartbeat ourselves, there is only the job's own clock to go by.
        self._beat = clock() - max(wall_clock() - self._stamp.time, 0)
        self._troubles: list[FindingEvent] = []
        self._next_search = -math.inf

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
        idle = None if stepped is None else max(stamp.time - stepped, 0)
        # A job that takes steps has lost no rank, and reading the logs of thousands is costly.
        longest_pause = max(_PATIENCE_SECONDS, 2 * (progress.step_seconds or 0))
        is_moving = found == "running" and idle is not None and idle < longest_pause
        if found in _OVER or is_final or (now >= self._next_search and not is_moving):
            self._search_the_logs()
        crash = None if found == "finished" else first_crash(self._troubles)
        if crash or (found == "dead" and self._was_signalled()):
            ending: State = "failed" if crash else "interrupted"
            found, progress = ending, replace(progress, state=ending, eta_seconds=None)
        is_explained = found == "finished" or crash is not None or quiet > _LAST_WORDS_SECONDS
        return Sight(
            self._folder.location,
            progress,
            found,
            quiet,
            idle,
            self._start,
            is_gone,
            self._ranks(stamp),
            progress.alerts + self._unheard_by_rank_0(),
            is_final or (found in _OVER and is_explained),
        )

    def _read(self) -> None:
        with suppress(OSError, InputError):
            if self._clock() - self._beat > _PATIENCE_SECONDS + self._stamp.interval_seconds:
                self._folder = _watched_folder(self._location)  # A retry has its own folder.
        with suppress(OSError):  # A network disk has its hiccups.
            progress, stamp = self._whole_progress() or (self._progress, self._stamp)
            if stamp != self._stamp:
                self._beat = self._clock()
            if stamp.run_id != self._stamp.run_id:
                self._start, self._troubles = None, []
            self._progress, self._stamp = progress, stamp
            self._start = self._start or read_start(self._folder, stamp.run_id)

    def _whole_progress(self) -> tuple[Progress, Stamp] | None:
        """None while it is half written, as it can be on a mounted bucket or in a synced copy."""
        try:
            return read_progress(self._folder)
        except NewerFormatError:
            raise
        except InputError:
            return None

    def _ranks(self, stamp: Stamp) -> list[RankPace]:
        with suppress(OSError, InputError):
            if (stored := read_file(self._folder, "ranks.json", Ranks)).run_id == stamp.run_id:
                return stored.ranks
        progress, host = self._progress, self._start.host if self._start else None
        own = RankPace(rank=0, host=host, phase=progress.phase, train_step=progress.train_step)
        own.step_seconds, own.phase_seconds = progress.step_seconds, progress.in_phase_seconds
        return [own]

    def _was_signalled(self) -> bool:
        with suppress(OSError, InputError):
            job = read_file(self._folder, JOB_FILE, Job)
            return job.run_id == self._stamp.run_id and job.signal is not None
        return False

    def _search_the_logs(self) -> None:
        began = self._clock()
        with suppress(OSError, InputError):
            self._troubles = read_troubles(self._folder, logs_of(self._folder, self._stamp.run_id))
        pause = _PAUSE_PER_SECOND_OF_READING * (self._clock() - began)
        self._next_search = began + max(pause, self._stamp.interval_seconds)

    def _unheard_by_rank_0(self) -> tuple[Alert, ...]:
        troubles, known = self._troubles, {alert.message for alert in self._progress.alerts}
        verdicts = [e for e in troubles if e.kind == "culprit" and e.time > self._stamp.time]
        return tuple(
            Alert(cast(AlertKind, event.kind), event.message, event.train_step or 0, event.ranks)
            for event in (*verdicts[-1:], first_crash(troubles))
            if event and event.message not in known
        )


def _watched_folder(location: str) -> RunFolder:
    folder = open_folder(location)
    if not folder.exists(""):
        raise InputError(f"{location}: no such folder")
    for each in chain([folder], run_folders_in(folder)):
        if each.exists("progress.json"):
            return each
    raise InputError(f"{location}: has no progress.json, which a run with a TimeMonitor writes")
