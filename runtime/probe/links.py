"""Latency and bandwidth between pairs of ranks, in both directions."""

from __future__ import annotations

import statistics
from functools import partial
from typing import TYPE_CHECKING

from .job import Job
from .result import Link
from .sizes import Pair
from .spread import FEWEST_SAMPLES

if TYPE_CHECKING:
    import torch

MOST_REPEATS = 50


def measure_links(
    job: Job, rounds: list[list[Pair]], hosts: list[str], size: int, seconds: float
) -> list[Link]:
    """Every link of `rounds`, on every rank. `seconds` is for one direction of one round."""
    import torch

    message = torch.zeros(size // 4, dtype=torch.float32, device=job.device)
    mine = []
    for pairs in rounds:
        job.longest(0.0)  # Keeps one round's traffic out of the next.
        for low, high in (pair for pair in pairs if job.rank in pair):
            for src, dst in ((low, high), (high, low)):
                pings = _round_trips(job, src, dst, message[:1], seconds / 4)
                sends = _round_trips(job, src, dst, message, seconds * 3 / 4)
                if job.rank == src:
                    link = Link(
                        src,
                        dst,
                        same_host=hosts[src] == hosts[dst],
                        bytes=size,
                        latency_us=statistics.median(pings) / 2 * 1e6,
                        gb_per_s=size / statistics.median(sends) / 1e9,
                        best_gb_per_s=size / min(sends) / 1e9,
                    )
                    mine.append(link)
    return [link for links in job.gather(mine) for link in links]


def _round_trips(
    job: Job, src: int, dst: int, message: torch.Tensor, seconds: float
) -> list[float]:
    """Seconds from sending `message` until its receipt is confirmed. The sender sets the count."""
    import torch

    answer = torch.zeros(1, device=job.device)
    move = partial(_move, job)

    def round_trip() -> None:
        move(message, src, dst)
        move(answer, dst, src)

    round_trip()  # The first call connects and allocates.
    wanted = min(max(int(seconds / job.time(round_trip)), FEWEST_SAMPLES), MOST_REPEATS)
    repeats = torch.tensor([wanted], device=job.device)
    move(repeats, src, dst)
    return [job.time(round_trip) for _ in range(int(repeats.item()))]


def _move(job: Job, tensor: torch.Tensor, src: int, dst: int) -> None:
    import torch.distributed as dist

    if job.rank == src:
        dist.send(tensor, dst)
    else:
        dist.recv(tensor, src)
