"""Throughput and each rank's memory over the run."""

import statistics
from typing import Any

from ...formats.events import UsageEvent
from ..load.run_record import RunRecord

MOST_READINGS = 300
MOST_LINES = 8
_Megabytes = list[int | None]


def usage_charts(record: RunRecord) -> dict[str, Any] | None:
    events, start = record.of_type(UsageEvent), record.start
    if len(events) < 2 or start is None:
        return None
    events = events[:: -((len(events) - 1) // MOST_READINGS + 1)][::-1]  # The newest stays.
    memory = {
        "host": _by_rank([event.host_mb for event in events]),
        "device": _by_rank([event.device_mb for event in events]),
    }
    return {
        "seconds": [round(event.time - start.time, 1) for event in events],
        "steps": [event.train_step for event in events],
        "rates": {
            name: [rate and float(f"{rate:.4g}") for rate in rates]
            for name, rates in _rates(events).items()
        },
        "memory": {kind: chart for kind, chart in memory.items() if chart},
    }


def usual_rates(record: RunRecord) -> dict[str, float]:
    """Samples and tokens a second. A run too short for a reading has those of its heartbeat."""
    if rates := _rates(record.of_type(UsageEvent)):
        return {name: statistics.median(filter(None, each)) for name, each in rates.items()}
    last = record.progress
    known = {"samples": last.samples_per_second, "tokens": last.tokens_per_second} if last else {}
    return {name: rate for name, rate in known.items() if rate}


def _rates(events: list[UsageEvent]) -> dict[str, list[float | None]]:
    rates = {
        "samples": [event.samples_per_second for event in events],
        "tokens": [event.tokens_per_second for event in events],
    }
    return {name: each for name, each in rates.items() if any(each)}


def _by_rank(readings: list[_Megabytes]) -> dict[str, Any] | None:
    """In a large job, lines for the ranks that grew most and hold most, in a band of them all."""
    size = max(map(len, readings))
    series = list(zip(*(each + [None] * (size - len(each)) for each in readings), strict=True))
    known = {rank: each for rank in range(size) if (each := list(filter(None, series[rank])))}
    if not known:
        return None
    grown = sorted(known, key=lambda rank: known[rank][0] - known[rank][-1])[: MOST_LINES // 2]
    largest = sorted(known, key=lambda rank: -max(known[rank]))
    shown = sorted(list(dict.fromkeys(grown + largest))[:MOST_LINES])
    band = None
    if len(shown) < len(known):
        band = [[end(filter(None, each), default=None) for each in readings] for end in (min, max)]
    return {"lines": [(f"rank {rank}", series[rank]) for rank in shown], "band": band}
