"""On rank 0: the job's pauses by cause, from those of its ranks."""

from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from ...analysis.diagnosis.thresholds import PauseRules
from ..run.finding import Finding
from ..steps.timeline import MOST_PHASES
from . import wording
from .losses import LossName
from .pauses import GARBAGE_COLLECTION, LOADER_WAITS, SPIKES, UNEXPLAINED, Pause, recurrence
from .step_log import Interval

_KEPT_PAUSES = 64
_PART_OF_OWN_WORK = (LOADER_WAITS, UNEXPLAINED)


@dataclass
class _Series:
    recent: deque[Pause] = field(default_factory=lambda: deque(maxlen=_KEPT_PAUSES))
    count: int = 0
    seconds: float = 0.0
    two_longest: tuple[float, float] = 0.0, 0.0
    is_said: bool = False

    def add(self, pause: Pause) -> None:
        self.recent.append(pause)
        self.count += 1
        self.seconds += pause.seconds
        _, second, longest = sorted((*self.two_longest, pause.seconds))
        self.two_longest = second, longest


class PauseLog:
    def __init__(self, world_size: int, rules: PauseRules) -> None:
        self._world_size, self._rules = world_size, rules
        self._series: dict[str, _Series] = {}
        self._new: dict[tuple[int, str], tuple[float, int, int]] = {}

    def hear(self, rank: int, pauses: Iterable[tuple[int, str, float]]) -> None:
        """Where ranks pause in the same step, the job loses only the longest."""
        for count, cause, seconds in pauses:
            longest, who, ranks = self._new.get((count, cause), (0.0, rank, 0))
            self._new[count, cause] = *max((longest, who), (seconds, rank)), ranks + 1

    def judge(
        self, interval: Interval, stragglers: Collection[int], suspects: Collection[int]
    ) -> tuple[list[Finding], float]:
        """Also the new seconds of garbage collection. A straggler's spikes are part of its lag."""
        new, self._new, collecting = sorted(self._new.items()), {}, 0.0
        for (count, cause), (seconds, rank, ranks) in new:
            is_known = cause in self._series or len(self._series) < MOST_PHASES
            if is_known and not (rank in stragglers and cause in _PART_OF_OWN_WORK):
                step, elapsed = (
                    float(np.interp(count, interval.counts, column))
                    for column in (interval.batches, interval.elapsed)
                )
                who = None if ranks > max(self._world_size / 2, 1) else rank
                self._series.setdefault(cause, _Series()).add(Pause(step, elapsed, seconds, who))
                collecting += seconds * (cause == GARBAGE_COLLECTION)
        causes = sorted({cause for (_, cause), _ in new} & self._series.keys())
        findings = (self._finding(cause, suspects) for cause in causes)
        return [each for each in findings if each], collecting

    def forget_spikes_of(self, stragglers: Collection[int]) -> None:
        for series in filter(None, map(self._series.get, _PART_OF_OWN_WORK)):
            for pause in [each for each in series.recent if each.rank in stragglers]:
                series.recent.remove(pause)
                series.count -= 1
                series.seconds -= pause.seconds

    def lost(self) -> dict[LossName, float]:
        """Of spikes that recur. The longest may be a stall, and counts as the second longest."""
        lost = {}
        for cause, series in self._series.items():
            second, longest = series.two_longest
            if series.count >= self._rules.least_count or cause not in SPIKES:
                hang = (longest - second) * (cause in SPIKES)
                lost[LossName("pauses", cause)] = series.seconds - hang
        return lost

    def said(self) -> set[LossName]:
        return {LossName("pauses", cause) for cause, each in self._series.items() if each.is_said}

    def _finding(self, cause: str, suspects: Collection[int]) -> Finding | None:
        series = self._series[cause]
        if series.is_said or series.seconds < self._rules.least_seconds_lost:
            return None
        found = recurrence(list(series.recent), cause not in SPIKES, self._rules)
        if found is None:
            return None
        if cause in _PART_OF_OWN_WORK and len(found.ranks) == 1 and found.ranks <= {*suspects}:
            return None  # That rank may yet be named as a straggler.
        series.is_said = True
        return wording.of_pauses(cause, found, self._world_size)
