"""What the ranks and their leader tell each other about stalls. Times are durations."""

import math
from enum import Enum

import msgspec

from ...analysis.hangs.calls import UNNAMED
from ...analysis.hangs.snapshot import Snapshot
from ...formats.stall_report import Collective, RankState
from ..ranks.link import Topic
from .processes import Process
from .unheard import of_silent_rank

_WAITING_WITNESSES = 1_024
_SOME_COLLECTIVE = Collective(UNNAMED)


class StallState(Enum):
    HEALTHY = "healthy"  # Within its limit, or waiting for a rank that is.
    SLOW = "slow"  # A rare phase is past its usual time.
    STALLED = "stalled"  # Past its limit, and no verdict covers that yet.
    JUDGED = "judged"  # Past its limit, with a verdict.
    CUT_OFF = "cut off"  # Past its limit, and the store does not answer.
    ABORTING = "aborting"
    LEFT = "left"  # Its run is over.

    @property
    def is_stall(self) -> bool:
        return self in (StallState.STALLED, StallState.JUDGED, StallState.CUT_OFF)


class Status(msgspec.Struct, array_like=True, kw_only=True, gc=False):
    """One rank's post."""

    host: str
    process: Process
    phase: str
    train_step: int
    since: float  # On the rank's own clock. It tells one stay in a phase from the next.
    patience: float  # For how much longer the others should wait for this rank.
    is_waiting: bool = False
    is_blocked: bool = False  # It has waited in one collective for stall_seconds.
    is_lingering: bool = False  # The stay is long enough for the others to hear of it at once.
    work: str | None = None
    state: StallState = StallState.HEALTHY
    stalled_for: float = 0.0
    inquiry: int = 0  # The last that it has heard of.
    judged: int = 0  # The last whose verdict it has heard.
    evidence: bytes | None = None
    is_final: bool = False  # It has added the recorder's dump, or is ready for the abort.

    def snapshot(self, rank: int, is_heard: bool = False) -> Snapshot:
        """A rank that `is_heard` and has given no evidence is no witness, and so waits."""
        if self.evidence:
            return Snapshot.unpack(self.evidence)
        place = self.host, self.process.pid, self.phase, self.train_step
        if is_heard:
            return Snapshot(RankState(rank, "waiting", *place, collective=_SOME_COLLECTIVE))
        return of_silent_rank(RankState(rank, "silent", *place), self.process)


class Ruling(msgspec.Struct, array_like=True, kw_only=True):
    """The leader's announcement."""

    inquiry: int = 0
    is_open: bool = False  # The witnesses are to post their evidence.
    asks_all: bool = False
    judged: int = 0  # The last inquiry that ended in a verdict.
    is_deadlock: bool = False  # That verdict proved one.
    is_stalled: bool = False
    someone_waits: bool = False
    slow_ranks: tuple[int, ...] = ()  # The few that say so in the log.
    unresponsive: tuple[Process, ...] = ()  # Their neighbours watch them, and end them in an abort.
    aborts: bool = False
    all_are_ready: bool = False
    patience: float = -math.inf  # The longest of any rank.
    first_rank: Status | None = None  # For when the store has gone with it.

    def is_witness(self, rank: int, status: Status) -> bool:
        """Thousands of ranks that only wait would add seconds to a verdict, and nothing else."""
        return self.asks_all or rank < _WAITING_WITNESSES or not status.is_waiting


STALLS = Topic("stalls", Status, Ruling)
