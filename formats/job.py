"""job.json: a job's attempts so far. Each attempt carries the earlier ones on in its own file."""

from typing import Literal

import msgspec

from .events import FindingEvent
from .progress import Goodput
from .version import FORMAT

JOB_FILE = "job.json"
LONGEST_CAUSE = 400

# Where a job's wall time goes. An attempt has all but the last two, which lie between attempts.
WORK = "work"
START_UP = "start-up"
CHECKPOINTS = "checkpoints"
STALLS = "stalls"
WAITING = "waiting"
DATA = "data"
VALIDATION = "validation"
OTHER = "other"
RESTARTS = "restarts"
REDONE = "redone steps"

Ending = Literal[
    "running", "finished", "failed", "interrupted", "aborted", "crashed", "killed", "retried"
]


class Attempt(msgspec.Struct, kw_only=True):
    """One run of a job's training, as rank 0 saw it. Moments are seconds since 1970."""

    run_id: str
    folder: str = ""
    began: float  # when its process did
    ended: float  # or its last heartbeat
    ending: Ending = "running"
    cause: str = ""  # the line about its crash, or about the stall that it did not survive
    signal: str | None = None  # the one that asked it to end
    first_step: int = 0  # the steps done before it
    last_step: int = 0
    total_steps: int | None = None
    seconds: dict[str, float] = {}
    checkpoints: int = 0
    stalls: int = 0
    host: str | None = None
    pid: int | None = None
    pid_namespace: int | None = None
    launch: str = ""  # is the same for the runs that one start of a script makes
    command: str = ""  # a hash of the command line, which itself may hold secrets
    scheduler_id: str | None = None

    def found_dead(self, crash: FindingEvent | None) -> "Attempt":
        """The record of an attempt that is known to be over, whether or not it has said so.

        A launcher ends rank 0 with SIGTERM once another rank has crashed.
        """
        if crash and self.ending in ("running", "failed", "interrupted"):
            cause = crash.message[:LONGEST_CAUSE]
            return msgspec.structs.replace(self, ending="crashed", cause=cause, signal=None)
        if self.ending != "running":
            return self
        return msgspec.structs.replace(self, ending="interrupted" if self.signal else "killed")


class Job(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    run_id: str  # of the last attempt, which wrote the file
    goodput: Goodput
    attempts: list[Attempt]  # oldest first

    @property
    def signal(self) -> str | None:
        """The one that the last attempt has had. A kill that follows it is an interruption."""
        return self.attempts[-1].signal if self.attempts else None
