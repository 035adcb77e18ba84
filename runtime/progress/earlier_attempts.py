"""Finds the job that a new attempt continues. Where the evidence is weak, it finds none."""

import hashlib
import multiprocessing
import os
import posixpath
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import psutil

from ...common.errors import InputError
from ...common.processes import is_alive
from ...formats import job
from ...formats.event_logs import first_crash, logs_of, read_troubles
from ...formats.events import FindingEvent
from ...formats.job import JOB_FILE, Attempt, Job
from ...formats.run_folder import RunFolder
from ...formats.stored import decode

_Found = tuple[Job, RunFolder]
_MOST_NEIGHBOURS = 30
_MOST_LOGS = 256
_CLOCKS_DIFFER_SECONDS = 2.0
_UNRECORDED_SECONDS = 60.0  # A killed attempt may have saved steps that no heartbeat told of.
# Each of these stays the same when its scheduler starts the job again.
_SCHEDULER_IDS = (
    "SLURM_JOB_ID",
    "PBS_JOBID",
    "LSB_JOBID",
    "AWS_BATCH_JOB_ID",
    "TRAINING_JOB_ARN",
    "CLOUD_ML_JOB_ID",
    "SKYPILOT_TASK_ID",
    "TORCHELASTIC_RUN_ID",
)
_ARRAY_INDEX = "LSB_JOBINDEX"  # Only LSF gives all the tasks of an array one id.


@dataclass(frozen=True)
class Resumed:
    """What the resumed checkpoint tells: the run that wrote it, or at least where such runs are."""

    run_id: str | None = None
    run_folder: str | None = None
    folder_of_runs: str | None = None


def process_began() -> float:
    created = float(psutil.Process().create_time())
    if sys.platform != "linux":
        return created
    # Linux gives the time of its boot in whole seconds only.
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return booted + created - float(psutil.boot_time())


def this_launch() -> str:
    """Ranks that one script spawns for one fit after another count as that script."""
    parent = multiprocessing.parent_process()
    script = psutil.Process(parent.pid if parent else None)
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    return _hashed(socket.gethostname(), script.pid, script.create_time(), restarts)


def this_command() -> str:
    return _hashed(*sys.argv)


def scheduler_id() -> str | None:
    # torchrun says "none" where it was given no id.
    name = next((name for name in _SCHEDULER_IDS if os.environ.get(name, "none") != "none"), None)
    index = os.environ.get(_ARRAY_INDEX)
    return name and f"{name}={os.environ[name]}" + (f"[{index}]" if index else "")


def find_earlier_attempts(new: Attempt, folder: RunFolder, resumed: Resumed) -> list[Attempt]:
    """It reads files, so call it on the folder's thread, before this attempt writes its own."""
    found = {each.run_id: (each.attempts, at) for each, at in _jobs_nearby(new, folder, resumed)}
    continued = {attempt.run_id for attempts, _ in found.values() for attempt in attempts[:-1]}
    fitting = [
        # The trials of a sweep can share a scheduler's job, and differ only in their commands.
        (attempts[-1].command == new.command, run_id)
        for run_id, (attempts, _) in found.items()
        if attempts and run_id not in {*continued, new.run_id} and continues(new, attempts, resumed)
    ]
    if not fitting:
        return []
    (*earlier, last), place = found[max(fitting)[1]]
    return [*earlier, last.found_dead(_crash_of(place, last.run_id))]


def continues(new: Attempt, attempts: list[Attempt], resumed: Resumed) -> bool:
    last = attempts[-1]
    # A time limit of the framework's own ends an attempt well, before its last step.
    goes_on = 0 < new.first_step == last.last_step != last.total_steps
    if (last.ending == "finished" and not goes_on) or not _is_over(last, new):
        return False
    if last.ending == "retried":
        return last.launch == new.launch
    if resumed.run_id is not None:
        return any(attempt.run_id == resumed.run_id for attempt in attempts)
    same_command = last.command == new.command and last.total_steps == new.total_steps
    same_place = last.folder == new.folder
    same_place |= new.scheduler_id is not None and last.scheduler_id == new.scheduler_id
    if not new.first_step:
        # A sweep begins each of its fits anew too, in one script or with other arguments.
        return same_place and same_command and last.launch != new.launch
    same_place |= posixpath.dirname(last.folder) == resumed.folder_of_runs
    return (same_place or same_command) and new.first_step <= max(map(_reach, attempts))


def _is_over(last: Attempt, new: Attempt) -> bool:
    if last.ending != "running":
        return True
    # A restarted container can give its new process the id of the old one.
    is_replaced = last.pid == new.pid and last.launch != new.launch
    alive = None if is_replaced else is_alive(last.host, last.pid_namespace, last.pid)
    return last.ended < new.began + _CLOCKS_DIFFER_SECONDS if alive is None else not alive


def _reach(attempt: Attempt) -> float:
    """The last step at which it can have saved."""
    if attempt.ending != "running":
        return attempt.last_step + 1  # A checkpoint may be written before its step has ended.
    stepping = sum(attempt.seconds.values()) - attempt.seconds.get(job.START_UP, 0.0)
    steps = attempt.last_step - attempt.first_step
    if not steps or stepping <= 0:
        return float("inf")
    return attempt.last_step + 1 + _UNRECORDED_SECONDS * steps / stepping


def _crash_of(folder: RunFolder, run_id: str) -> FindingEvent | None:
    with suppress(OSError, InputError):
        return first_crash(read_troubles(folder, logs_of(folder, run_id), _MOST_LOGS))
    return None


def _jobs_nearby(new: Attempt, folder: RunFolder, resumed: Resumed) -> Iterator[_Found]:
    # An error here is not passed over: the next heartbeat tries again, and no history is lost.
    with suppress(FileNotFoundError, InputError):
        yield decode(folder.read_bytes(JOB_FILE), Job, JOB_FILE), folder
    is_default = posixpath.basename(folder.location) == new.run_id
    was_retried = resumed.run_folder is not None
    if not (new.first_step or new.scheduler_id or was_retried):
        return
    yield from _jobs_in(folder, "earlier")
    if is_default or (folder.is_local and new.scheduler_id):
        yield from _jobs_in(RunFolder(posixpath.dirname(folder.address("").rstrip("/"))), "")
    # A checkpoint may come from anyone, so no URL in it is ever opened.
    if resumed.run_folder and os.path.isabs(resumed.run_folder):
        parent, name = posixpath.split(resumed.run_folder)
        yield from _jobs_in(RunFolder(parent), "", name)
    if resumed.folder_of_runs:
        yield from _jobs_in(RunFolder(resumed.folder_of_runs), "")


def _jobs_in(parent: RunFolder, subfolder: str, *names: str) -> Iterator[_Found]:
    """Those in a `subfolder` are of the parent's own earlier runs."""
    with suppress(OSError, ValueError):
        for name in names or parent.names(subfolder)[-_MOST_NEIGHBOURS:]:
            with suppress(OSError, InputError):
                path = posixpath.join(subfolder, name, JOB_FILE)
                found = decode(parent.read_bytes(path), Job, path)
                yield found, parent if subfolder else RunFolder(parent.address(name))


def _hashed(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]
