"""What is kept of one rank's trace: small enough to send between machines.

Times are microseconds since the summary's `origin_ns`, on the clock of the rank's own host.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal

import msgspec
import numpy as np

from ..formats.analysis import Device as Device
from ..formats.trace import TraceMetadata
from .call_table import CallTable
from .intervals import Intervals, join, no_intervals

POINT_TO_POINT = frozenset({"send", "recv", "send_recv"})
LEAST_TELLING_KERNELS = 6  # Fewer calls of a kernel cannot show that it is a collective.
SpanKind = Literal["host", "compute", "memory"]


class StepSpan(msgspec.Struct, array_like=True, gc=False):
    """One training step as the host saw it. A GPU's work for it can end later."""

    number: int
    start: float
    end: float


class NamedSpan(msgspec.Struct, array_like=True, gc=False):
    """One of the trace's longest events."""

    kind: SpanKind
    name: str
    start: float
    end: float


class MeasuredTraffic(msgspec.Struct, array_like=True, gc=False):
    """What the profiler itself measured between two places in a group, over the whole trace."""

    group: str
    source: int
    target: int  # Equal to `source` for local copies, which show this rank's own place.
    transport: str
    bytes: int
    time: float


class RankSummary(msgspec.Struct, kw_only=True):
    """One rank's trace, reduced to what the analysis across ranks needs."""

    path: str = ""
    rank: int | None = None  # None if neither the trace nor its file name says.
    world_size: int | None = None
    least_world_size: int = 0  # What the trace implies, where it states no size.
    host: str | None = None
    backend: str | None = None
    device: Device = "cpu"
    origin_ns: int = 0  # Since the epoch, if the trace says; subtract origins as integers.
    file_origin_us: float = 0.0  # The origin as the file's own `ts` would give it.
    duration: float = 0.0  # The end of the last event that was kept.
    groups: dict[str, tuple[int, ...]] = {}  # Global ranks by process group name.
    group_descriptions: dict[str, str] = {}  # Such as default_pg or mesh_tp, by group name.
    group_aliases: dict[str, str] = {}  # What a trace that lists no groups would call them.
    steps: list[StepSpan] = []
    collectives: CallTable = msgspec.field(default_factory=CallTable.of)  # In the order of issue.
    # Why `collectives` must not be read as all of the communication, or None if it can be.
    unrecognised: str | None = None
    compute: Intervals = msgspec.field(default_factory=no_intervals)
    # With "totals" only the length of `compute` in each step is real. None: not measured.
    compute_source: Literal["kernels", "operators", "totals"] | None = None
    # The kernels within `compute` that may be collectives under a name that we don't know: each
    # call's start and end, by name. And the other compute that runs at the same time as those.
    unfamiliar_kernels: dict[str, Intervals] = {}
    compute_beside_those: Intervals = msgspec.field(default_factory=no_intervals)
    traffic: list[MeasuredTraffic] = []
    phases: dict[str, Intervals] = {}  # Host time in data, forward, backward and optimizer.
    # Validation, checkpoints and sections inside the steps, which our profiler did not record.
    left_out: Intervals = msgspec.field(default_factory=no_intervals)
    spans: list[NamedSpan] = []  # By start.
    metadata: TraceMetadata | None = None  # What our own profiler stored, without its collectives.
    warnings: list[str] = []  # Repairs and losses. They do not name the file.

    @property
    def run_id(self) -> str | None:
        return self.metadata.run_id if self.metadata else None

    def span_times(self, kind: str) -> tuple[list[str], Intervals]:
        """The names of the spans of a kind, and their starts and ends, which may overlap."""
        spans = [span for span in self.spans if span.kind == kind]
        return [span.name for span in spans], extents(spans)

    def retimed(self, move: Callable[[Intervals], Intervals]) -> RankSummary:
        """A copy whose steps, spans and phases went through `move`, as rows of start and end."""
        steps = zip(self.steps, move(extents(self.steps)).tolist(), strict=True)
        spans = zip(self.spans, move(extents(self.spans)).tolist(), strict=True)
        return msgspec.structs.replace(
            self,
            steps=[StepSpan(step.number, *times) for step, times in steps],
            spans=[NamedSpan(span.kind, span.name, *times) for span, times in spans],
            phases={name: join(move(each)) for name, each in self.phases.items()},
        )

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self, enc_hook=_encode)

    @staticmethod
    def from_bytes(data: bytes) -> RankSummary:
        return msgspec.msgpack.decode(data, type=RankSummary, dec_hook=_decode)

    def __reduce__(self) -> tuple[Any, ...]:
        return RankSummary.from_bytes, (self.to_bytes(),)


def extents(events: Iterable[StepSpan | NamedSpan]) -> Intervals:
    """A row with the start and the end of each, as they are: neither sorted nor merged."""
    return np.array([(each.start, each.end) for each in events], float).reshape(-1, 2)


def _encode(value: Intervals | CallTable) -> bytes:
    return value.to_bytes() if isinstance(value, CallTable) else np.asarray(value, "<f8").tobytes()


def _decode(kind: type, data: bytes) -> Intervals | CallTable:
    if kind is CallTable:
        return CallTable.from_bytes(data)
    return np.frombuffer(data, "<f8").reshape(-1, 2)
