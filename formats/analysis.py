"""What an analysis found. `analysis.json` is these types, field for field.

Times are microseconds and bandwidths are GB/s (10^9 bytes). A rank's time is the length of a
union of intervals, so concurrent collectives count once. What was not measured is None.
"""

from __future__ import annotations

from typing import Any, Literal

import msgspec

from .stored import decode
from .version import FORMAT

VerdictKind = Literal[
    "straggler", "slow_link", "communication", "uneven", "idle", "healthy", "unknown"
]
Device = Literal["cpu", "gpu", "npu", "unknown"]
BarKind = Literal["compute", "transfer", "wait", "unmatched", "host"]


class Activity(msgspec.Struct, kw_only=True):
    """Something a late rank did while others waited for it."""

    name: str
    time_us: float


class Straggler(msgspec.Struct, kw_only=True):
    """The one rank that stands out as the first cause of waiting."""

    rank: int
    caused_wait_us: float  # summed over the ranks that waited
    host: str | None = None
    share_pct: float  # of all waiting in the window
    last_in: int  # how many of its `collectives` it joined last
    collectives: int  # the matched ones
    doing: list[Activity] = []  # longest first


class Verdict(msgspec.Struct, kw_only=True):
    """The main finding, in sentences. They can quote names from the traces: escape them."""

    kind: VerdictKind
    headline: str
    evidence: list[str] = []
    saving_us_per_step: float | None = None  # the most that mending it could save
    saving_pct: float | None = None  # the same, as a share of a step
    advice: list[str] = []
    cause: Literal["stage", "turns"] | None = None  # why the ranks are `uneven`, if that is known
    ranks: list[int] = []  # the straggler, or the heavy stage's


class Times(msgspec.Struct, kw_only=True):
    """Where time went. compute_us + exposed_us + idle_us = duration_us, and
    exposed_us = exposed_transfer_us + exposed_wait_us + the exposed part of unmatched collectives.
    """

    duration_us: float
    comm_us: float
    transfer_us: float | None  # matched collectives only
    wait_us: float | None
    compute_us: float | None  # None if the trace holds neither kernels nor operators
    overlap_us: float | None  # communication beside compute
    overlap_pct: float | None  # of comm_us; None without communication
    exposed_us: float  # communication with no compute beside it
    exposed_transfer_us: float | None
    exposed_wait_us: float | None
    idle_us: float | None  # neither compute nor communication


class RankResult(Times, kw_only=True):
    """One rank over the whole window."""

    rank: int
    collectives: int
    matched: int
    bytes: int | None  # of the collectives whose size is known
    caused_wait_us: float | None  # other ranks' waiting that leads back to this one
    last_in: int  # the collectives that it joined last
    host: str | None = None
    source: str  # the trace file
    clock_offset_us: float | None  # how far its clock is ahead of the lowest rank's
    shift_us: float  # add to a `ts` of its file to get aligned time since the window began


class RankStepResult(Times, kw_only=True):
    """One rank in one step."""

    step: int
    rank: int
    collectives: int


class StepResult(Times, kw_only=True):
    """One step. Times are means over the ranks that recorded it."""

    step: int
    start_us: float  # aligned time since the window began
    late_rank: int | None  # the first cause of the most waiting in this step


class Traffic(msgspec.Struct, kw_only=True):
    """Collectives taken together. A call's time is its ranks' mean wait plus its transfer."""

    calls: int  # a collective counts once, however many ranks took part
    matched: int
    bytes: int | None  # nccl-tests' size, summed over calls
    comm_us: float
    transfer_us: float | None
    wait_us: float | None
    algorithm_gbps: float | None  # bytes over transfer time; over the whole time if none matched
    bus_gbps: float | None
    machine_pct: float | None = None  # bus bandwidth as a share of what the probe measured


class GroupResult(Traffic, kw_only=True):
    """One process group."""

    name: str  # unique in the window
    description: str | None = None
    ranks: list[int]  # the members that are known
    size: int | None
    inferred: bool  # the traces don't name the group of its collectives
    late_rank: int | None  # the member that the others waited for most
    slow: bool = False  # well below other groups that do the same work


class OperationResult(Traffic, kw_only=True):
    """One kind of operation in one group."""

    operation: str  # all_reduce, all_gather, send_recv, ...
    group: str


class CollectiveResult(msgspec.Struct, kw_only=True):
    """One matched collective."""

    operation: str
    group: str
    step: int | None
    sequence: int | None
    start_us: float  # the first rank's arrival, in aligned time since the window began
    ranks: int  # how many recorded it
    bytes: int | None
    transfer_us: float
    wait_us: float  # summed over its ranks
    longest_wait_us: float
    last_rank: int
    algorithm_gbps: float | None
    bus_gbps: float | None
    machine_pct: float | None = None


class Wait(msgspec.Struct, kw_only=True):
    """One cell of the matrix of who made whom wait."""

    waiter: int
    cause: int
    wait_us: float  # followed through groups to the first cause
    direct_us: float  # with the blame left on the rank that arrived last


class Link(msgspec.Struct, kw_only=True):
    """One cell of the communication matrix. A pair can have one of each kind."""

    source: int
    target: int
    kind: Literal["measured", "modelled"]  # modelled: a collective's assumed pattern
    bytes: int
    gbps: float | None
    slow: bool = False
    transport: str | None = None  # such as HCCS or RDMA, where the profiler names it


class Bar(msgspec.Struct, array_like=True):
    """A bar of the timeline; in JSON, [kind, name, start_us, duration_us]."""

    kind: BarKind
    name: str
    start_us: float  # aligned time since the timeline's step began
    duration_us: float


class Lane(msgspec.Struct, kw_only=True):
    """One rank's bars. Compute, communication and the host's phases can overlap each other."""

    rank: int
    spans: list[Bar]


class StepTimeline(msgspec.Struct, kw_only=True):
    """One step across ranks, bounded in lanes and in bars."""

    step: int | None  # None: the traces have no step markers, and this is the whole window
    duration_us: float
    lanes: list[Lane]
    ranks_left_out: int = 0


class Window(msgspec.Struct, kw_only=True):
    """The traces that ranks of one run recorded over the same steps."""

    steps: list[int]
    world_size: int
    missing_ranks: list[int]
    warnings: list[str]
    straggler: Straggler | None
    ranks: list[RankResult]
    verdict: Verdict
    run_id: str | None = None
    backend: str | None = None
    device: Device  # whose time counts as compute
    duration_us: float
    step_us: float | None  # the mean step
    transfer_is_upper_bound: bool  # some collectives were matched without all of their ranks
    step_results: list[StepResult] = []
    rank_steps: list[RankStepResult] = []
    groups: list[GroupResult] = []
    operations: list[OperationResult] = []  # most time first
    collectives: list[CollectiveResult] = []  # the costliest, in time order
    waits: list[Wait] = []  # sparse; in a large job, each rank's main causes
    links: list[Link] = []  # sparse
    timeline: StepTimeline | None = None
    inferred_kernels: list[str] = []  # counted as communication for how they act across ranks
    metadata: dict[str, Any] = {}  # the user's, from the lowest rank's trace


class Unreadable(msgspec.Struct, kw_only=True):
    """A file that looked like a trace and gave nothing."""

    path: str
    reason: str


class Analysis(msgspec.Struct, kw_only=True):
    """Every window that was found, oldest first."""

    format: int = FORMAT
    windows: list[Window]
    unreadable: list[Unreadable] = []

    def to_dict(self) -> dict[str, Any]:
        """What `analysis.json` holds, as plain dicts and lists."""
        plain: dict[str, Any] = msgspec.json.decode(self.to_json())
        return plain

    def to_json(self) -> bytes:
        """The content of `analysis.json`."""
        return msgspec.json.encode(self)

    @classmethod
    def from_json(cls, content: bytes | str, source: str = "analysis.json") -> Analysis:
        """Load the content of an `analysis.json`; `source` names it in errors."""
        return decode(content, cls, source)
