"""What a run tells the outside: the records that sinks are called with."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

State = Literal["running", "stalled", "finished", "failed", "interrupted"]
AlertKind = Literal[
    "stall",
    "culprit",
    "recovered",
    "abort",
    "crash",
    "straggler",
    "imbalance",
    "pauses",
    "slowdown",
    "data_bound",
    "memory",
]


@dataclass(frozen=True)
class Alert:
    """A finding, with the text of its log line. `number` counts the run's alerts from 1."""

    kind: AlertKind
    message: str
    train_step: int
    ranks: tuple[int, ...] = ()
    phase: str | None = None
    number: int = 0


@dataclass(frozen=True, kw_only=True)
class Goodput:
    """The whole job, over all of its attempts. `seconds` has the parts of `wall_seconds`."""

    attempts: int
    share: float  # The work that was kept, from 0 to 1.
    wall_seconds: float
    seconds: dict[str, float] = field(default_factory=dict, hash=False)
    between_attempts_seconds: float = 0.0  # The part of the restarts in which no process ran.
    redone_steps: int = 0
    checkpoint_every_seconds: float | None = None
    checkpoint_every_steps: int | None = None


@dataclass(frozen=True, kw_only=True)
class Progress:
    """How far a run is. What cannot be known yet is None."""

    percent: float | None = None
    eta_seconds: float | None = None
    train_step: int = 0
    train_steps: int | None = None
    epoch: int = 0
    epochs: int | None = None
    step: int = 0
    steps: int | None = None
    phase: str = "setup"
    state: State = "running"
    stage: str = "fit"
    run_id: str = ""
    elapsed_seconds: float = 0.0
    step_seconds: float | None = None
    last_step_seconds: float | None = None
    last_step_time: float | None = None
    phase_seconds: dict[str, float] = field(default_factory=dict, hash=False)
    alerts: tuple[Alert, ...] = ()
    in_phase_seconds: float = 0.0
    samples_per_second: float | None = None
    tokens_per_second: float | None = None
    goodput: Goodput | None = None

    @property
    def ended(self) -> bool:
        return self.state in ("finished", "failed", "interrupted")

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
