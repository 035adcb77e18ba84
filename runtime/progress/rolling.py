"""Averages of durations, in constant time and memory."""

import math
from collections import deque
from collections.abc import Collection
from heapq import nlargest
from statistics import median

_CHANGE_FACTOR = 1.25  # This far from the usual time, on the same side ...
_CHANGE_SAMPLES = 8  # ... this many times in a row, is a lasting change of speed.
_SPIKE_FACTOR = 5.0
_SPIKES_KEPT = 32
_WARM_UP_FACTOR = 1.5
_WARM_UP_SAMPLES = 16


def mean(values: Collection[float]) -> float | None:
    return math.fsum(values) / len(values) if values else None


class Pace:
    """What the next of a series of durations should cost, on average.

    Slow leading samples are warm-up. A lasting change discards what came before it. Spikes are
    averaged over the stretch of the last few. The largest may be a hang, and counts as the second.
    """

    def __init__(self, history: int) -> None:
        self._window: deque[float] = deque(maxlen=history)
        self._usual = 0.0
        self._seen = 0
        self._streak: list[float] = []
        self._forget_spikes()

    def _forget_spikes(self) -> None:
        self._spikes_since = self._seen
        self._spikes: deque[tuple[int, float]] = deque()
        self._recurring_seconds = 0.0

    def add(self, seconds: float) -> None:
        self._seen += 1
        if self._seen <= _WARM_UP_SAMPLES:
            self._add_early(seconds)
            return
        usual = self._usual
        if usual / _CHANGE_FACTOR <= seconds <= usual * _CHANGE_FACTOR:
            self._streak.clear()
        elif self._has_changed(seconds):
            return
        elif seconds > usual * _SPIKE_FACTOR:
            self._count_spike(seconds - usual)
            seconds = usual
        self._window.append(seconds)
        if self._seen % (self._window.maxlen or 1) == 0:
            self._usual = median(self._window)

    def _add_early(self, seconds: float) -> None:
        window = self._window
        window.append(seconds)
        while len(window) > 2 and window[0] > _WARM_UP_FACTOR * median(list(window)[1:]):
            window.popleft()
        self._usual = median(window)
        if len(window) > 3 and seconds > self._usual * _SPIKE_FACTOR:
            self._count_spike(seconds - self._usual)
            window[-1] = self._usual

    def _count_spike(self, excess: float) -> None:
        self._spikes.append((self._seen, excess))
        if len(self._spikes) > _SPIKES_KEPT:
            self._spikes_since, _ = self._spikes.popleft()
        but_the_largest = sorted(seconds for _, seconds in self._spikes)[:-1]
        self._recurring_seconds = sum(but_the_largest + but_the_largest[-1:])

    def _has_changed(self, seconds: float) -> bool:
        streak, usual = self._streak, self._usual
        if streak and (streak[-1] > usual) != (seconds > usual):
            streak.clear()
        streak.append(seconds)
        if len(streak) < _CHANGE_SAMPLES:
            return False
        self._window.clear()
        self._window.extend(streak)
        self._usual = median(streak)
        streak.clear()
        self._forget_spikes()
        return True

    @property
    def seconds(self) -> float | None:
        if (usual := mean(self._window)) is None:
            return None
        if _CHANGE_SAMPLES < len(self._window) < (self._window.maxlen or 0):
            # Among few samples one hiccup weighs too much, so it too counts as the second largest.
            largest, second = nlargest(2, self._window)
            usual -= (largest - second) / len(self._window)
        if not self._recurring_seconds:
            return usual
        # Up to the last spike, unless the next is overdue: then they may have stopped.
        stretch = self._spikes[-1][0] - self._spikes_since
        stretch = max(stretch, self._seen - self._spikes_since - stretch // len(self._spikes), 1)
        return usual + self._recurring_seconds / stretch
