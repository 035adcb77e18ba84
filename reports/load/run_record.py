"""Everything that a run folder says about one run, also while it runs or after it was killed."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from typing import TypeVar

from ...common.errors import InputError
from ...common.locations import Location
from ...formats.analysis import Analysis
from ...formats.event_logs import first_crash, logs_of, read_troubles
from ...formats.events import EndEvent, Event, FindingEvent, FindingKind, StartEvent
from ...formats.job import JOB_FILE, Attempt, Job
from ...formats.progress import Progress
from ...formats.run_folder import RunFolder
from ...formats.stall_report import StallReport
from ...formats.stored import NewerFormatError, RankPace, Ranks, Stamp, decode, decode_events
from .job_health import Condition, condition, process_is_alive

MOST_STALL_REPORTS = 10
_MOST_LOGS_OF_AN_EARLIER_RUN = 32
_MOST_DUMPS = 2
_MOST_DUMP_LINES = 200
_HEAD_BYTES = 4_096
_Event = TypeVar("_Event", bound=Event)
_Content = TypeVar("_Content")
_RUN_ID = re.compile(r"\d{8}-\d{6}-\w+")


@dataclass
class RunRecord:
    folder: RunFolder
    run_id: str
    other_runs: list[str] = field(default_factory=list)
    read_at: float = field(default_factory=time.time)
    was_alive: bool | None = None  # rank 0's process, just before the files were read
    events: list[Event] = field(default_factory=list)  # by time
    progress: Progress | None = None
    stamp: Stamp | None = None
    ranks: list[RankPace] = field(default_factory=list)
    stall_reports: list[StallReport] = field(default_factory=list)  # the newest, oldest first
    stack_dumps: dict[str, list[str]] = field(default_factory=dict)  # of ranks that held the GIL
    job: Job | None = None  # this attempt and those before it
    analysis: Analysis | None = None
    trace_folders: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what could not be read

    @cached_property
    def start(self) -> StartEvent | None:
        return next(reversed(self.of_type(StartEvent)), None)

    @cached_property
    def end(self) -> EndEvent | None:
        return next(reversed(self.of_type(EndEvent)), None)

    @cached_property
    def crash(self) -> FindingEvent | None:
        """The first that any rank, or its helper process, has recorded."""
        return first_crash(self.of_type(FindingEvent))

    @cached_property
    def condition(self) -> Condition | None:
        """None where no monitor watched the run."""
        if self.end and self.end.state == "finished":
            return "finished"
        if self.crash:
            return "failed"
        if self.end:
            return "interrupted" if self.end.state in ("interrupted", "retried") else "failed"
        if self.progress and self.stamp:
            quiet = self.read_at - self.stamp.time
            found = condition(self.progress, self.stamp, self.was_alive, quiet)
            return "interrupted" if found == "dead" and self.job and self.job.signal else found
        if self.start:
            return "running" if self.was_alive else "dead"
        return None

    @cached_property
    def attempts(self) -> list[Attempt]:
        """The job's attempts up to this run, which may have ended without saying how."""
        if self.job is None:
            return []
        *earlier, own = self.job.attempts
        is_over = self.crash or self.condition in ("dead", "interrupted")
        return [*earlier, own.found_dead(self.crash) if is_over else own]

    def of_type(self, shape: type[_Event]) -> list[_Event]:
        return [event for event in self.events if isinstance(event, shape)]

    def of_kind(self, *kinds: FindingKind) -> list[FindingEvent]:
        return [event for event in self.of_type(FindingEvent) if event.kind in kinds]


def find_run_folder(location: Location) -> RunFolder | None:
    """The run folder at `location` or, for a folder of run folders, the one to show first."""
    folder = open_folder(location)
    if run_ids(folder):
        return folder
    inside = list(run_folders_in(folder))
    trained = (each for each in inside if _trained(each, run_ids(each)[-1]))
    return next(trained, inside[0] if inside else None)


def open_folder(location: Location) -> RunFolder:
    try:
        folder = RunFolder(location)
        folder.path("")
        return folder
    except (ValueError, ImportError) as error:  # fsspec lacks the URL's protocol.
        raise InputError(f"{os.fspath(location)}: {error}") from None


def run_folders_in(parent: RunFolder) -> Iterator[RunFolder]:
    """The default run folders in which something is recorded, newest first."""
    return filter(run_ids, default_folders_in(parent))


def default_folders_in(parent: RunFolder) -> Iterator[RunFolder]:
    """Those named by a run's id, newest first."""
    for name in reversed(parent.names()):
        if _RUN_ID.fullmatch(name):
            yield RunFolder(parent.address(name))


def run_ids(folder: RunFolder) -> list[str]:
    """Oldest first: ids begin with the time of their start."""
    ids = {name for name in folder.names("events") if logs_of(folder, name)}
    if not ids and folder.exists("progress.json"):  # A run's log can appear after this file.
        with _noting_damage([]):
            ids.add(read_progress(folder)[1].run_id)
    return sorted(ids)


def main_run(folder: RunFolder) -> str | None:
    """The newest run that trained, or else the newest."""
    ids = run_ids(folder)
    trained = (run_id for run_id in reversed(ids) if _trained(folder, run_id))
    return next(trained, ids[-1] if ids else None)


def read_file(folder: RunFolder, name: str, shape: type[_Content]) -> _Content:
    return decode(folder.read_bytes(name), shape, folder.url(name))


def read_progress(folder: RunFolder, name: str = "progress.json") -> tuple[Progress, Stamp]:
    content, source = folder.read_bytes(name), folder.url(name)
    return decode(content, Progress, source), decode(content, Stamp, source)


def read_start(folder: RunFolder, run_id: str) -> StartEvent | None:
    """Rank 0's `start` event, without reading the rest of its log."""
    name = f"events/{run_id}/rank-0.jsonl"
    try:
        head = folder.fs.cat_file(folder.path(name), start=0, end=_HEAD_BYTES)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    events, _ = decode_events(head.split(b"\n"), folder.url(name))
    return next((event for event in events if isinstance(event, StartEvent)), None)


def read_run(folder: RunFolder, run_id: str | None = None) -> RunRecord:
    """A damaged file costs only itself, and a note."""
    ids = run_ids(folder)
    run_id = run_id or main_run(folder)
    if run_id is None:
        raise InputError(f"{folder.location}: not a run folder: it has no event log")
    if run_id not in ids:
        raise InputError(f"{folder.location}: has no run {run_id!r}, only {', '.join(ids)}")
    record = RunRecord(folder, run_id, [other for other in ids if other != run_id])
    record.was_alive = process_is_alive(read_start(folder, run_id))
    traces = (name for name in folder.names("traces") if name.startswith(f"{run_id}-"))
    record.trace_folders = [f"traces/{name}" for name in traces]
    _add_events(record)
    _add_stall_reports(record)
    for progress, stamp in _copies(record, "progress.json", read_progress):
        if stamp.run_id == run_id:
            record.progress, record.stamp = progress, stamp
    for ranks in _copies(record, "ranks.json", partial(read_file, shape=Ranks)):
        if ranks.run_id == run_id:
            record.ranks = ranks.ranks
    for job in _copies(record, JOB_FILE, partial(read_file, shape=Job)):
        if job.run_id == run_id and job.attempts:
            record.job = job
    for analysis in _copies(record, "analysis.json", partial(read_file, shape=Analysis)):
        analysis.windows = [each for each in analysis.windows if each.run_id == run_id]
        if analysis.windows and record.analysis is None:
            record.analysis = analysis
    return record


def read_stalls(folder: RunFolder, run_id: str) -> RunRecord:
    """Only a run's events and stall reports. It has no events if it is not in this folder."""
    record = RunRecord(folder, run_id)
    _add_events(record, _MOST_LOGS_OF_AN_EARLIER_RUN)
    _add_stall_reports(record)
    return record


def _trained(folder: RunFolder, run_id: str) -> bool:
    start = read_start(folder, run_id)
    # Only a monitor writes `start`. A profiler alone writes a log only if the run trains.
    return start is None or start.stage == "fit"


def _copies(
    record: RunRecord, name: str, read: Callable[[RunFolder, str], _Content]
) -> Iterator[_Content]:
    """What can be this run's copy of a file: in place, or where a later run moved it."""
    later = (each for each in record.folder.names("earlier") if each > f"before-{record.run_id}")
    moved = filter(record.folder.exists, (f"earlier/{each}/{name}" for each in later))
    for place in (name, *islice(moved, 1)):
        with _noting_damage(record.notes):
            yield read(record.folder, place)


@contextmanager
def _noting_damage(notes: list[str]) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        pass
    except NewerFormatError:
        raise
    except InputError as error:
        notes.append(str(error))


def _add_events(record: RunRecord, most_files: int | None = None) -> None:
    folder = record.folder
    logs = logs_of(folder, record.run_id)
    if not logs:
        return
    # Only the lowest rank's log is read whole. Without a shared disk, that need not be rank 0's.
    first, whole = logs[0][0], b"\n".join(map(folder.read_bytes, logs[0]))
    record.events, damaged = decode_events(whole.split(b"\n"), folder.url(first))
    if damaged:
        lines = "a line that was" if damaged == 1 else f"{damaged} lines that were"
        record.notes.append(f"{first}: passed over {lines} cut off or damaged")
    # Other ranks' logs matter for a stall or a crash that rank 0 could not record.
    record.events += read_troubles(folder, logs[1:], most_files)
    record.events.sort(key=lambda event: event.time)


def _add_stall_reports(record: RunRecord) -> None:
    folder = record.folder
    own = [f"stalls/{name}" for name in folder.names("stalls") if name.startswith(record.run_id)]
    for name in [name for name in own if name.endswith("-gil.txt")][:_MOST_DUMPS]:
        if lines := folder.read_bytes(name).decode(errors="replace").splitlines():
            record.stack_dumps[name] = lines[-_MOST_DUMP_LINES:]
    names = [name for name in own if name.endswith(".json")]
    for name in sorted(names, key=lambda each: (len(each), each))[-MOST_STALL_REPORTS:]:
        with _noting_damage(record.notes):
            record.stall_reports.append(read_file(folder, name, StallReport))
    record.stall_reports.sort(key=lambda report: report.time)
