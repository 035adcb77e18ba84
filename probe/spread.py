"""The median of repeated timings, and how far they scatter."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

FEWEST_SAMPLES = 3


class Spread(NamedTuple):
    median_us: float
    iqr_us: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Spread:
        low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
        return cls(median * 1e6, (high - low) * 1e6)

    def billions_per_second(self, amount: float) -> float:
        return amount / self.median_us / 1e3
