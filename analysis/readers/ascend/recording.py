"""What one rank's files say, whichever of them are there. Times are nanoseconds since the epoch."""

import re
from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from ..kineto.arguments import LARGEST_WORLD, count, counts, label, mapping

# hcom_allReduce__612_4_1: the end of the group's id, the call's number, and its graph's iteration.
CALL_NAME = re.compile(r"hcom_[A-Za-z]+_{1,2}(\d{1,3})_(\d{1,9})(?:_(\d{1,9}))?", re.ASCII)
_STEP = re.compile(r"(?:step)?\s*(\d{1,18})(?:\.0)?", re.ASCII)


class HcclCall(msgspec.Struct, gc=False):
    name: str
    start: int
    end: int
    group: str | None = None  # The communicator's id.
    step: int | None = None
    elements: int | None = None
    dtype: str | None = None


class MatrixCell(NamedTuple):
    """`source` and `target` are places in the group."""

    operation: str
    group: str
    source: int
    target: int
    transport: str
    megabytes: float
    milliseconds: float


class StepTotals(NamedTuple):
    """The profiler's own sums for one step, in microseconds."""

    computing: float
    overlapped: float
    duration: float


class NamedTimes:
    """Many events, kept small."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.starts, self.ends = array("q"), array("q")
        self._known: dict[str, str] = {}

    def add(self, name: str, start: int, end: int) -> None:
        self.starts.append(start)
        self.ends.append(end)
        self.names.append(self._known.setdefault(name, name))


@dataclass
class Recording:
    rank: int | None = None
    least_world_size: int = 0
    host_name: str | None = None
    groups: dict[str, tuple[str, tuple[int, ...]]] = field(default_factory=dict)  # Role and ranks.
    calls: list[list[HcclCall]] = field(default_factory=list)  # Each file's, the best first.
    kernels: NamedTimes = field(default_factory=NamedTimes)
    computing: NamedTimes = field(default_factory=NamedTimes)  # As the profiler itself counts it.
    host: NamedTimes = field(default_factory=NamedTimes)
    device_steps: dict[int, tuple[int, int]] = field(default_factory=dict)
    totals: dict[int | None, StepTotals] = field(default_factory=dict)
    matrix: list[MatrixCell] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add_metadata(self, stored: Any) -> None:
        """Take the keys of `profiler_metadata.json`, which the database repeats."""
        arguments = mapping(mapping(stored).get("distributed_args"))
        self.name_rank(arguments.get("rank"))
        self.has_ranks(count(arguments.get("world_size")) or 0)
        for name, group in mapping(mapping(stored).get("parallel_group_info")).items():
            if ranks := counts(mapping(group).get("global_ranks")):
                self.groups[group_id(name)] = label(group.get("group_name")) or "group", ranks
                self.has_ranks(max(ranks) + 1)

    def name_rank(self, value: Any) -> None:
        if self.rank is None and (rank := count(value)) is not None and rank < LARGEST_WORLD:
            self.rank = rank

    def has_ranks(self, at_least: int) -> None:
        if at_least <= LARGEST_WORLD:
            self.least_world_size = max(self.least_world_size, at_least)


def group_id(name: str) -> str:
    """The id that the profiler derives from a communicator's name. An id stays as it is."""
    if name.isdecimal():
        return name
    high = low = 0
    for code in map(ord, name):
        high, low = (29 * high + code) % 2**32, (131 * low + code) % 2**32
    return str(high << 32 | low)


def step_number(value: Any) -> int | None:
    """From `step13` or `13`. A profile without a schedule has the one step `step`."""
    found = _STEP.fullmatch(str(value).strip())
    return int(found[1]) if found else None


def nanoseconds(microseconds: str | float) -> int:
    """Exact for text, as a float cannot hold the nanoseconds of a date."""
    whole, _, decimals = str(microseconds).strip().partition(".")
    if whole.isdecimal() and decimals.isdecimal():
        time = int(whole + decimals[:3].ljust(3, "0"))
    else:
        time = round(float(microseconds) * 1000)
    if not 0 <= time < 4 * 10**18:
        raise ValueError(f"the time {microseconds} is impossible")
    return time
