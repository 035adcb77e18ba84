"""One rank's recent steps, and the digest of them that it sends to rank 0."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...analysis.diagnosis.thresholds import PauseRules
from .layout import PipelineRole
from .pauses import LOADER_RESTART, LOADER_WAITS, SPIKES, UNEXPLAINED, find_spikes
from .step_table import COLUMNS, DATA, OWN, WHOLE, Table

KEPT_STEPS = 1024
DETAILED_STEPS = (4, 16)
_USUAL_OF_LAST = 64
_MOST_PAUSES = 64
_MOST_STEPS_FOR_DETAILS = 256
# What the log adds to a step's row. The first three go to rank 0, and are NaN where unknown.
_WORK, _PAUSED, _STEADY_DATA, _BATCHES, _ELAPSED = range(COLUMNS, COLUMNS + 5)


class RankFacts(msgspec.Struct, array_like=True, gc=False):
    """What a rank's step times are read with."""

    host: str
    role: PipelineRole = PipelineRole()
    sees_waiting: bool = True
    amount: tuple[float, str] | None = None
    """What a recent batch held, on average, and of what: samples or tokens."""


class Digest(msgspec.Struct, array_like=True, gc=False):
    steps: bytes
    """For each step: own work without garbage collection, the part of that which was a spike or a
    wait for a CPU, and the data time without spikes."""
    details: bytes
    """Every column's mean over each of DETAILED_STEPS."""
    pauses: list[tuple[int, str, float]]
    """The step's count, the cause and the seconds."""


class Interval(NamedTuple):
    """The steps since the last digests, as rank 0 had them. `counts` and the rest go together."""

    step_seconds: Table
    """Of the steps that the digests hold, which may be only the last."""
    counts: Table
    batches: Table
    elapsed: Table
    """These two run from the start of training, and leave out profiled steps."""


class StepLog:
    """Steps are counted from 1, as they are added."""

    def __init__(self, rules: PauseRules) -> None:
        self.count = 0
        self._rules = rules
        self._rows: Table = np.empty((0, _ELAPSED + 1))
        self._pauses: deque[tuple[int, str, float]] = deque(maxlen=KEPT_STEPS)
        self._last_spans: dict[str, int] = {}

    def extend(
        self,
        table: Table,
        batches: NDArray[np.intp],
        spans: Mapping[int, Mapping[str, float]],
        is_disturbed: NDArray[np.bool_],
        is_estimate: NDArray[np.bool_],
        sees_waiting: bool,
    ) -> None:
        """`spans` has, by a step's place in the table, the pauses that came since the last step.

        A profiler disturbs a step. Where its waiting is an estimate, so is its own work.
        """
        new, first = len(table), self.count + 1
        rows = np.empty((new, _ELAPSED + 1))
        rows[:, :COLUMNS] = table
        recent = np.concatenate([self._rows[-_USUAL_OF_LAST:, :COLUMNS], table])
        spikes, starved = find_spikes(recent, new, sees_waiting, self._rules)
        spikes[is_estimate, SPIKES.index(UNEXPLAINED)] = 0
        counts = ~is_disturbed
        rows[:, _WORK] = table[:, OWN].sum(axis=1) - spikes[:, 0]
        rows[:, _PAUSED] = spikes[:, 1] + spikes[:, 2] + starved
        rows[:, _STEADY_DATA] = table[:, DATA] - spikes[:, 1]
        rows[is_disturbed | is_estimate, _WORK:_BATCHES] = np.nan
        rows[:, _BATCHES], rows[:, _ELAPSED] = batches, table[:, WHOLE] * batches
        paused: defaultdict[int, dict[str, float]] = defaultdict(dict)
        for at, cause in zip(*np.nonzero(spikes), strict=True):
            seconds = spikes[at, cause] * batches[at]
            paused[int(at)][SPIKES[cause]] = seconds
        for at, causes in spans.items():
            rows[at, _ELAPSED] += sum(causes.values())
            self._add_spans(first + at, causes, paused[at])
        self._pauses += [
            (first + at, cause, float(seconds))
            for at, causes in sorted(paused.items())
            for cause, seconds in causes.items()
            if counts[at] and seconds >= self._rules.least_seconds
        ]
        rows[:, _BATCHES:] = (rows[:, _BATCHES:] * counts[:, None]).cumsum(axis=0)
        if self.count:
            rows[:, _BATCHES:] += self._rows[-1, _BATCHES:]
        self._rows = np.concatenate([self._rows[-KEPT_STEPS:], rows])
        self.count += new

    def digest(self, after: int, until: int, most_steps: int) -> Digest | None:
        """None if those steps are forgotten."""
        rows, steps = self._until(until), min(until - after, most_steps)
        if len(rows) < steps:
            return None
        known = rows[-_MOST_STEPS_FOR_DETAILS:]
        known = known[~np.isnan(known[:, _WORK]), :COLUMNS]
        details = [_typical(known[-length:]) for length in DETAILED_STEPS]
        pauses = [pause for pause in self._pauses if after < pause[0] <= until]
        while self._pauses and self._pauses[0][0] <= after:
            self._pauses.popleft()
        pauses = sorted(pauses, key=lambda pause: -pause[2])[:_MOST_PAUSES]
        return Digest(_packed(rows[-steps:, _WORK:_BATCHES]), _packed(details), pauses)

    def interval(self, after: int, until: int, most_steps: int) -> Interval:
        rows = self._until(until)[after - until :]
        counts = np.arange(until - len(rows), until) + 1.0
        return Interval(rows[-most_steps:, WHOLE], counts, rows[:, _BATCHES], rows[:, _ELAPSED])

    def _until(self, count: int) -> Table:
        return self._rows[: max(len(self._rows) - (self.count - count), 0)]

    def _add_spans(self, count: int, spans: Mapping[str, float], paused: dict[str, float]) -> None:
        for cause, seconds in spans.items():
            if self._last_spans.get(cause) != count - 1:  # What every step has is no pause.
                paused[cause] = seconds
        if LOADER_RESTART in paused:
            paused[LOADER_RESTART] += paused.pop(LOADER_WAITS, 0)
        self._last_spans = dict.fromkeys(spans, count)


def _typical(rows: Table) -> Table:
    """The mean without the step of the most work, which may be a hiccup."""
    if len(rows) < 2:
        return np.asarray(rows[0]) if len(rows) else np.full(COLUMNS, np.nan)
    return np.asarray(
        (rows.sum(axis=0) - rows[rows[:, OWN].sum(axis=1).argmax()]) / (len(rows) - 1)
    )


def _packed(values: Table | Iterable[Table]) -> bytes:
    return bytes(np.minimum(np.asarray(values), 60_000).astype(np.float16).tobytes())
