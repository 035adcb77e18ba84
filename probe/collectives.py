"""Latency and bandwidth of collectives over all ranks.

`blocked_autorange` is of no use here: each rank would pick its own number of repeats, and the
ranks with more would wait for ever. Every count and every decision below comes from
`ProbeJob.longest`, which gives all ranks the same number.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from ..analysis.metrics.traffic import bus_factor
from ..formats.probe import CollectivePoint
from .job import ProbeJob
from .sizes import doubling
from .spread import spread

OPERATIONS = ("all_reduce", "all_gather", "broadcast")
SMALLEST_BYTES = 1024
BLOCKS = 5
MOST_REPEATS = 200


def measure_collectives(job: ProbeJob, largest: int, seconds: float) -> list[CollectivePoint]:
    # all_gather needs an element from each rank.
    sizes = [size for size in doubling(SMALLEST_BYTES, largest) if size >= 4 * job.world_size]
    points = []
    for op in OPERATIONS:
        for size in sizes:
            point = _measure(job, op, size, seconds / len(OPERATIONS) / len(sizes))
            points.append(point)
            # On a slow network, larger sizes would take minutes and say nothing new.
            if point.median_us / 1e6 * BLOCKS > max(seconds / len(OPERATIONS) / 2, 1.0):
                break
    return points


def _measure(job: ProbeJob, op: str, size: int, seconds: float) -> CollectivePoint:
    call, size = _prepare(job, op, size)
    job.longest(job.time(call))  # The first call connects and allocates.
    once = job.longest(job.time(call))
    repeats = min(max(int(seconds / BLOCKS / once), 1), MOST_REPEATS)
    # The slowest rank counts: a broadcast's root returns before the data has arrived.
    times = [job.longest(job.time(call, repeats)) for _ in range(BLOCKS)]
    median_us, iqr_us, algbw = spread(times, size)
    busbw = algbw * bus_factor(op, job.world_size)
    return CollectivePoint(op, size, repeats * BLOCKS, median_us, iqr_us, algbw, busbw)


def _prepare(job: ProbeJob, op: str, size: int) -> tuple[Callable[[], object], int]:
    """The call, and its true size in bytes."""
    zeros = partial(torch.zeros, dtype=torch.float32, device=job.device)
    if op == "all_gather":
        part = size // 4 // job.world_size
        whole = zeros(part * job.world_size)
        # Recent torch deprecates the older name.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return partial(gather, whole, zeros(part)), whole.nbytes
    if op == "broadcast":
        return partial(dist.broadcast, zeros(size // 4), src=0), size
    return partial(dist.all_reduce, zeros(size // 4)), size
