"""Every rank's collective calls in one window, as columns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import split_by
from ..call_table import UNKNOWN as UNKNOWN
from ..call_table import CallTable, number_or_unknown
from ..intervals import Flags, Floats, Ints
from ..summary import POINT_TO_POINT, RankSummary

# A rank can leave these before another has arrived.
ROOTED = frozenset({"broadcast", "reduce", "gather", "scatter"})
# Every rank passes these a buffer of the same size.
EQUAL_SIZED = frozenset({"all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce"})
HOST_BACKENDS = frozenset({"gloo", "mpi"})

# How far apart the ends of one collective may lie on aligned clocks and still count as equal.
DEVICE_TOLERANCE_US = 20.0
HOST_TOLERANCE_US = 100.0
HOST_JITTER_US = 1000.0  # A scheduler moves the ends of gloo's calls by this much.
FAR_APART_US = 10_000.0  # A busy scheduler rarely parts the ends of one collective by more.
CLOCK_DRIFT = 20e-6
LARGEST_DRIFT_US = 500.0


@dataclass
class Group:
    """A process group. Its calls can be matched only among `ranks`."""

    name: str
    ranks: tuple[int, ...]
    size: int | None
    description: str | None = None
    inferred: bool = False
    in_doubt: bool = False  # Its calls fit smaller groups in lockstep just as well.


class Calls:
    """One row per call, ordered by rank and then by issue. Matching fills in what is unknown.

    `start` and `end` begin on each rank's own clock; `match` puts them on a common one.
    """

    def __init__(self, summaries: Sequence[RankSummary]) -> None:
        self.summaries = {each.rank or 0: each for each in summaries}
        stated = (each.world_size or each.least_world_size for each in summaries)
        self.world_size = max(max(self.summaries) + 1, *stated)
        self.records = records = CallTable.joined(each.collectives for each in summaries)
        counts = [len(each.collectives) for each in summaries]
        self.rank: Ints = np.repeat(np.array(list(self.summaries), dtype=np.int64), counts)
        self.all: Ints = np.arange(len(records), dtype=np.int64)
        parts = np.split(self.all, np.cumsum(counts)[:-1])
        self.of_rank = dict(zip(self.summaries, parts, strict=True))

        self.start: Floats = records.rows["start"].copy()
        self.end: Floats = records.rows["end"].copy()
        self.duration: Floats = self.end - self.start
        self.step: Ints = records.rows["step"].copy()
        self.sequence: Ints = records.rows["sequence"].copy()
        self.size: Ints = records.column(lambda call: number_or_unknown(call.bytes), np.int64)
        self.input_size: Ints = records.column(lambda c: number_or_unknown(c.input_bytes), np.int64)
        self.peer: Ints = records.column(lambda call: number_or_unknown(call.peer), np.int64)
        self.named: Flags = records.column(lambda call: call.group is not None, bool)
        self.finished: Flags = records.column(lambda call: call.finished, bool)
        self.operation, self.operations = records.codes(lambda call: call.operation)
        self.lane, self.lanes = records.codes(lambda call: call.lane)
        self.on_host: Flags = records.column(lambda call: call.backend in HOST_BACKENDS, bool)
        # HCCL moves data only once all ends are there, so no sender or root leaves early.
        self.handshakes: Flags = records.column(lambda call: call.backend == "hccl", bool)

        self.paired = self.is_any(POINT_TO_POINT)
        # gloo starts to time a message once it is on its way, so it may have arrived by then.
        queued = np.nan_to_num(self.start - records.rows["issued"])
        self._head_start: Floats = np.where(self.paired & self.on_host, queued, 0.0)
        # gloo times an isend or irecv until its wait(), which returns at once if the message is
        # through. Such a call is `held`: its end says nothing about the message.
        self.resumed: Floats = np.zeros(len(records))  # How long its thread did other things.
        for rank, rows in self.of_rank.items():
            if len(rows := rows[self.paired[rows] & self.on_host[rows]]):
                self.resumed[rows] = self._busy_for(self.summaries[rank], rows)
        self.held: Flags = self.duration - self.resumed < np.minimum(self.resumed, HOST_JITTER_US)
        # Sends and receives that take far too long, for a reason that no trace shows.
        self.lingers: Flags = np.zeros(len(records), dtype=np.bool_)
        self.rooted = self.is_any(ROOTED)
        self.synchronous: Flags = ~self.paired & ~self.rooted
        self.sends, self.receives = self.is_any({"send"}), self.is_any({"recv"})
        # A size helps to identify a call only if all ranks pass the same, and all recorded it.
        size = np.where(self.input_size >= 0, self.input_size, self.size)
        sized = all((size[rows] >= 0).any() for rows in self.of_rank.values() if len(rows))
        self.shared_size: Ints = np.where(self.is_any(EQUAL_SIZED) & sized, size, UNKNOWN)
        drift = min(CLOCK_DRIFT * max(each.duration for each in summaries), LARGEST_DRIFT_US)
        self.tolerance = np.where(self.on_host, HOST_TOLERANCE_US, DEVICE_TOLERANCE_US) + drift

        self.groups: list[Group] = []
        self.group: Ints = np.full(len(records), UNKNOWN, dtype=np.int64)

    def _busy_for(self, summary: RankSummary, rows: Ints) -> Floats:
        """How long after each call's start the last work or message inside it ended."""
        work = np.concatenate((summary.compute, summary.span_times("host")[1]))
        busy = np.zeros(len(rows))
        for lane in split_by(np.arange(len(rows)), self.lane[rows]):
            starts, ends = self.start[rows[lane]], self.end[rows[lane]]
            inner = np.concatenate((work, np.column_stack((starts, ends)), [[-np.inf] * 2]))
            last = np.sort(inner[:, 1])
            last = last[np.searchsorted(last, ends) - 1]
            busy[lane] = np.maximum(last - starts, 0)
        return busy

    def moment(self, rows: Ints) -> Floats:
        """When a call that waited for these would end: a held one lets it go as it starts."""
        return np.where(self.held[rows], self.start[rows], self.end[rows])

    def traced_members(self) -> Ints:
        """For each group, how many of its ranks have a trace."""
        return np.array([sum(rank in self.summaries for rank in g.ranks) for g in self.groups])

    def hosts_of(self, ranks: Iterable[int]) -> set[str | None]:
        return {self.summaries[rank].host for rank in ranks if rank in self.summaries}

    def is_any(self, operations: Iterable[str]) -> Flags:
        wanted = set(operations)
        return np.array([name in wanted for name in self.operations], np.bool_)[self.operation]

    def earliest(self, rows: Ints) -> Floats:
        """The first moment at which the calls could have moved data."""
        return self.start[rows] - self._head_start[rows]

    def end_gap(self, first: Ints, second: Ints, shift: float = 0.0) -> Floats:
        """How far apart the calls end, with `shift` added to the times of the first."""
        return np.abs(self.end[first] + shift - self.end[second])

    def meet(self, first: Ints, second: Ints, shift: float = 0.0) -> Flags:
        """Whether the calls could be one collective, which runs on all its ranks at some moment."""
        overlap = np.minimum(self.end[first] + shift, self.end[second]) - np.maximum(
            self.earliest(first) + shift, self.earliest(second)
        )
        # Kernels run back to back, so a sliver of overlap is clock error. A host thread can be
        # descheduled for most of its call, so there a sliver is all that can be asked.
        shorter = np.minimum(self.duration[first], self.duration[second])
        least = np.where(self.on_host[first], 0.0, 0.1 * shorter)
        return (overlap > least) | (self.end_gap(first, second, shift) <= self.tolerance[first])

    def end_together(self, first: Ints, second: Ints) -> Flags:
        """Stronger than `meet`: the calls end within about the time that the transfer took."""
        shorter = np.minimum(self.duration[first], self.duration[second])
        close = self.end_gap(first, second) <= self.tolerance[first] + 0.5 * shorter
        return close & self.meet(first, second)

    def closeness(self, first: Ints, second: Ints, shift: float = 0.0) -> Floats:
        """1 for calls that end at the same moment, falling toward 0."""
        return 1 / (1 + 4 * self.end_gap(first, second, shift) / self.tolerance[first])

    def neighbours(
        self,
        rows: Ints,
        among: Ints,
        key: Ints,
        reach: int,
        shift: float = 0.0,
        own: Ints | None = None,
    ) -> tuple[Ints, Flags]:
        """For each row, the `reach` calls of `among` that end before it and the `reach` after.

        Also which of those have the row's key, or `own` if given. `among` must not be empty.
        """
        # Complex numbers sort by their real part first: one search finds key and time.
        wanted = (key if own is None else own)[rows]
        places = key[among] + 1j * self.end[among]
        order = np.argsort(places)
        found = np.searchsorted(places[order], wanted + 1j * (self.end[rows] + shift))
        index = found[:, None] + np.arange(-reach, reach)
        near = among[order][np.clip(index, 0, len(among) - 1)]
        return near, (index >= 0) & (index < len(among)) & (key[near] == wanted[:, None])
