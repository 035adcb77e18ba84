"""The median of repeated timings, and how far they scatter."""

import statistics
from collections.abc import Sequence

FEWEST_SAMPLES = 3


def spread(seconds: Sequence[float], amount: float) -> tuple[float, float, float]:
    """The median and the interquartile range in µs, and `amount` in billions a second."""
    low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
    return median * 1e6, (high - low) * 1e6, amount / median / 1e9
