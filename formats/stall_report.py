"""What is known about one stall, as plain frozen records."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from ..common.processes import ProcessState
from .version import FORMAT

Activity = Literal[
    "stuck", "waiting", "moving", "busy", "idle", "left", "silent", "unwatched", "unreachable"
]
Cause = Literal[
    "hang", "device", "frozen", "left", "mismatch", "late", "link", "collective", "unknown"
]

TRAINING_THREAD = "training"
START_UP = "start-up"  # The phase before a run, which has no steps.


@dataclass(frozen=True, slots=True)
class Frame:
    """One line of a stack."""

    file: str
    line: int
    function: str
    code: str = ""

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line} in {self.function}"


@dataclass(frozen=True)
class Stack:
    """A thread's frames, outermost first, and all the ranks that have just these."""

    ranks: tuple[int, ...]
    thread: str
    frames: tuple[Frame, ...]


@dataclass(frozen=True, slots=True)
class Collective:
    """The collective that a rank waits in or, if `finished`, the last one that it ran."""

    operation: str
    number: int | None = None
    group: str | None = None
    group_size: int | None = None
    sizes: tuple[tuple[int, ...], ...] = ()
    finished: bool = False
    seen_before: bool | None = None
    peer: int | None = None  # Of a send or recv.

    def __str__(self) -> str:
        if self.peer is not None:
            return (
                f"{self.operation} {'to' if self.operation == 'send' else 'from'} rank {self.peer}"
            )
        number = "" if self.number is None else f" #{self.number}"
        group = "" if self.group in (None, "0") else f" of group {self.group}"
        return f"{self.operation}{number}{group}"


@dataclass(frozen=True)
class LoaderWorker:
    """The DataLoader worker whose batch a rank waits for."""

    index: int
    pid: int
    state: ProcessState


@dataclass(frozen=True, slots=True)
class RankState:
    """What one rank was doing. For a silent rank, phase and step are the last ones heard."""

    rank: int
    activity: Activity
    host: str | None = None
    pid: int | None = None
    phase: str | None = None
    train_step: int | None = None
    seconds: float | None = None
    line: Frame | None = None
    collective: Collective | None = None
    worker: LoaderWorker | None = None
    note: str | None = None
    offence: str | None = None  # Where a culprit diverged, or what shows its device at fault.


@dataclass(frozen=True)
class StallReport:
    """The verdict on a stall, with its evidence. `culprits` is empty where no rank is at fault."""

    run_id: str
    time: float
    cause: Cause
    culprits: tuple[int, ...]
    message: str
    advice: str
    train_step: int | None
    ranks: tuple[RankState, ...]
    stacks: tuple[Stack, ...]

    def to_dict(self) -> dict[str, Any]:
        """Return what the report's JSON file holds."""
        return {"format": FORMAT, **msgspec.json.decode(msgspec.json.encode(self))}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> StallReport:
        """Rebuild a report from its JSON file's content."""
        return msgspec.convert(stored, cls)
