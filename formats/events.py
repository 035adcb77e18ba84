"""The lines of an event log. A reader passes over kinds and fields that it does not know."""

from time import time as now
from typing import Literal, get_args

import msgspec

from .progress import AlertKind
from .version import FORMAT

FindingKind = Literal["slow", AlertKind]
CAUSES_OF_WAITING: tuple[FindingKind, ...] = ("straggler", "imbalance", "pauses")


class Event(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    time: float = msgspec.field(default_factory=lambda: round(now(), 3))
    kind: str


class StartEvent(Event, kw_only=True):
    kind: str = "start"
    stage: str | None = None
    framework: str | None = None
    rank: int | None = None
    world_size: int | None = None
    host: str | None = None
    pid: int | None = None
    pid_namespace: int | None = None


class PaceEvent(Event, kw_only=True):
    """A stretch of steps that ends at `train_step`. The times are means of a step."""

    kind: str = "pace"
    train_step: int
    steps: int
    step_seconds: float
    slowest_seconds: float = 0.0
    phases: dict[str, float] = {}
    waited: dict[str, float] = {}  # The part of each phase that was waiting for other ranks.


class PauseEvent(Event, kw_only=True):
    """A validation, a checkpoint or a section. Only a section has `phase`, its name."""

    train_step: int
    seconds: float
    phase: str | None = None


class UsageEvent(Event, kw_only=True):
    """The whole job's rates, and megabytes by rank. A rank that was not heard has None."""

    kind: str = "usage"
    train_step: int
    samples_per_second: float | None = None
    tokens_per_second: float | None = None
    host_mb: list[int | None] = []
    device_mb: list[int | None] = []


class FindingEvent(Event, kw_only=True):
    """`message` is the log's line. Version 0.1.0 stored no `headline`, `evidence` or `advice`."""

    message: str = ""
    headline: str = ""
    evidence: str = ""
    advice: str = ""
    train_step: int | None = None
    phase: str | None = None
    ranks: tuple[int, ...] = ()
    seconds: float | None = None
    culprit: int | None = None  # The worst of a straggler's ranks.
    cost_share: float | None = None
    report: str | None = None  # The file of a verdict on a stall.


class WindowEvent(Event, kw_only=True):
    kind: str = "window"
    steps: list[int]
    folder: str = ""
    pause_seconds: float | None = None


class Communication(msgspec.Struct, frozen=True):
    """DDP's last sampled step. The moments count from the first; unrecorded ones are None.

    Communication includes waiting for slower ranks, so a straggler has the least of it.
    """

    forward_start: float | None
    backward_compute_start: float | None
    backward_compute_end: float | None
    backward_comm_start: float | None
    backward_comm_end: float | None
    comm_seconds: float | None
    overlap_seconds: float | None
    exposed_seconds: float | None


class Loss(msgspec.Struct, frozen=True):
    """What one cause has cost over the whole run. `share` is of the time in training."""

    kind: str
    cause: str
    seconds: float
    share: float
    ranks: tuple[int, ...] = ()


class EndEvent(Event, kw_only=True):
    kind: str = "end"
    state: str
    wall_seconds: float | None = None
    productive_share: float | None = None
    phase_seconds: dict[str, float] = {}
    sections: list[str] = []  # The phases that the user named.
    communication: Communication | None = None
    losses: list[Loss] = []  # Largest first. Only rank 0 knows them.


EVENT_TYPES: dict[str, type[Event]] = {
    "start": StartEvent,
    "pace": PaceEvent,
    "usage": UsageEvent,
    "window": WindowEvent,
    "end": EndEvent,
    **dict.fromkeys(("validation", "checkpoint", "section"), PauseEvent),
    **dict.fromkeys(get_args(FindingKind), FindingEvent),
}
