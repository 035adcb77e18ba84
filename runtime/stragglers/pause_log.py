"""On rank 0: the job's pauses by cause, from those of its ranks."""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from ...analysis.diagnosis.thresholds import PauseRules
from ..run.finding import Finding
from ..steps.timeline import MOST_PHASES
from . import wording
from .losses import LossName
from .pauses import LOADER_RESTART, LOADER_WAITS, SPIKES, UNEXPLAINED, Pause, recurrence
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


@dataclass(slots=True)
class _Heard:
    """One cause in one step, on all the ranks that had it."""

    longest: tuple[float, int] = 0.0, 0  # With its rank.
    shortest: float = math.inf
    of_rank_0: float = 0.0
    ranks: int = 0


class PauseLog:
    def __init__(self, rules: PauseRules) -> None:
        self._rules = rules
        self._series: dict[str, _Series] = {}
        self._new: defaultdict[tuple[int, str], _Heard] = defaultdict(_Heard)
        self._ranks = 0
        self._course = np.zeros((3, 1))

    def hear(self, rank: int, pauses: Iterable[tuple[int, str, float]]) -> None:
        self._ranks += 1
        for count, cause, seconds in pauses:
            heard = self._new[count, cause]
            heard.longest = max(heard.longest, (seconds, rank))
            heard.shortest = min(heard.shortest, seconds)
            heard.of_rank_0 += seconds * (rank == 0)
            heard.ranks += 1

    def judge(
        self, interval: Interval, stragglers: Collection[int], suspects: Collection[int]
    ) -> tuple[list[Finding], float]:
        """Also the seconds that the pauses added to rank 0's steps as no rank's own work."""
        new, self._new = self._new, defaultdict(_Heard)
        ranks, self._ranks, in_steps = self._ranks, 0, 0.0
        # The interval may hold only its last steps. Earlier pauses lie between those and the last.
        course = [interval.counts, interval.batches, interval.elapsed]
        counts, *columns = self._course = np.hstack([self._course[:, -1:], course])
        for count, cause in sorted(new):
            heard = new[count, cause]
            seconds, rank = heard.longest  # Ranks that pause in the same step lose only that.
            if cause == LOADER_RESTART:
                # Waits for other ranks are not timed there, so only what all of them spend is sure.
                seconds = heard.shortest * (heard.ranks == ranks)
            is_known = cause in self._series or len(self._series) < MOST_PHASES
            is_its_lag = rank in stragglers and cause in _PART_OF_OWN_WORK
            step, elapsed = (float(np.interp(count, counts, column)) for column in columns)
            is_left_out = step == np.interp(count - 1, counts, columns[0])  # As in a stall.
            if not seconds or not is_known or is_its_lag or is_left_out:
                continue
            who = None if heard.ranks > max(ranks / 2, 1) else rank
            self._series.setdefault(cause, _Series()).add(Pause(step, elapsed, seconds, who))
            if cause not in _PART_OF_OWN_WORK:
                in_steps += max(seconds - heard.of_rank_0 * (cause not in SPIKES), 0.0)
        causes = sorted({cause for _, cause in new} & self._series.keys())
        findings = (self._finding(cause, suspects, ranks) for cause in causes)
        return [each for each in findings if each], in_steps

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

    def _finding(self, cause: str, suspects: Collection[int], ranks: int) -> Finding | None:
        series = self._series[cause]
        if series.is_said or series.seconds < self._rules.least_seconds_lost:
            return None
        found = recurrence(list(series.recent), cause not in SPIKES, self._rules)
        if found is None:
            return None
        if cause in _PART_OF_OWN_WORK and len(found.ranks) == 1 and found.ranks <= {*suspects}:
            return None  # That rank may yet be named as a straggler.
        series.is_said = True
        return wording.of_pauses(cause, found, ranks)
