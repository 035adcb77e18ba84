"""The order of a probe's measurements, and how they share its time."""

import math
import socket
import time
from collections.abc import Callable
from typing import TypeVar

import torch

from ..common.cores import usable_cores
from ..formats.probe import LinkSpeed, ProbeResult, RankSpeed
from .collectives import measure_collectives
from .findings import link_findings, slow_links, slow_ranks
from .job import ProbeJob, Seat, take_turns
from .links import measure_links
from .local import measure_matmul, measure_memory
from .sizes import MIB, doubling, link_rounds

T = TypeVar("T")

DEFAULT_LARGEST = {"cpu": 64 * MIB, "cuda": 1024 * MIB}
# Each stage gets this share of the time. Measuring a slow rank or link again takes extra time.
SWEEPS, ROUNDS, COLLECTIVES, LINKS = 0.25, 0.2, 0.35, 0.2
ROUNDS_AT_A_TIME = 2
RANK_RECHECKS = 6
LINK_RECHECKS = 3


def run_probe(
    job: ProbeJob,
    seconds: float,
    largest: int | None = None,
    on_stage: Callable[[str], object] = lambda stage: None,
) -> ProbeResult:
    """Measure for about `seconds`, with buffers of up to `largest` bytes.

    All ranks must call it, and all get the same measurements. Rank 0's settings hold.
    """
    started = time.perf_counter()
    seconds, largest = job.gather((seconds, largest or DEFAULT_LARGEST[job.device.type]))[0]
    here = Seat(socket.gethostname(), frozenset(usable_cores()), torch.get_num_threads())
    seats = job.gather(here)
    hosts = [seat.host for seat in seats]

    on_stage("memory and matrix products")
    own = _OwnSpeed(job, seats, largest, seconds)
    ranks = own.more_rounds()
    collectives, links = [], []
    if job.world_size > 1:
        # Rounds lie between the other stages, so that no one burst of noise covers them all.
        on_stage("collectives")
        collectives = measure_collectives(job, largest // 4, seconds * COLLECTIVES)
        own.more_rounds()
        on_stage("links")
        links = _measure_all_links(job, hosts, max(largest // 16, MIB), seconds * LINKS)
        ranks = own.more_rounds()
    for _ in range(RANK_RECHECKS):
        if not slow_ranks(ranks, job.device.type):
            break
        on_stage("a slow rank again")
        ranks = own.more_rounds()

    return ProbeResult(
        world_size=job.world_size,
        backend=job.backend,
        device=job.device.type,
        torch_version=str(torch.__version__),
        seconds=time.perf_counter() - started,
        ranks=ranks,
        collectives=collectives,
        links=links,
        links_sampled=len(links) < job.world_size * (job.world_size - 1),
        findings=slow_ranks(ranks, job.device.type) + link_findings(links, hosts),
    )


class _OwnSpeed:
    """Sweeps this rank's sizes once, then repeats the largest in rounds to compare the ranks."""

    def __init__(self, job: ProbeJob, seats: list[Seat], largest: int, seconds: float) -> None:
        on_gpu = job.device.type == "cuda"
        turns = [0] * len(seats) if on_gpu else take_turns(seats)
        self._job, self._turn, self._turns = job, turns[job.rank], max(turns) + 1
        seconds /= self._turns
        # A probe calls more_rounds three times, and each round has two tests.
        self._round_seconds = seconds * ROUNDS / (3 * ROUNDS_AT_A_TIME * 2)

        buffers = doubling(min(MIB, largest // 4), largest)
        matrices = doubling(256 if on_gpu else 64, math.isqrt(largest // 64))
        each = seconds * SWEEPS / (len(buffers) + len(matrices))
        self._result = self._in_turn(
            lambda: RankSpeed(
                job.rank,
                seats[job.rank].host,
                torch.cuda.get_device_name(job.device) if on_gpu else "cpu",
                seats[job.rank].threads,
                memory=[measure_memory(job.device, size, each) for size in buffers],
                matmul=[measure_matmul(job.device, size, each) for size in matrices],
                memory_rounds_gb_per_s=[],
                matmul_rounds_gflop_per_s=[],
            )
        )

    def more_rounds(self) -> list[RankSpeed]:
        """All ranks' results, with a few more rounds in each."""
        device, result, seconds = self._job.device, self._result, self._round_seconds
        # The ranks run the same test at the same time, since they may share a memory bus.
        for _ in range(ROUNDS_AT_A_TIME):
            memory = self._in_turn(lambda: measure_memory(device, result.memory[-1].bytes, seconds))
            result.memory_rounds_gb_per_s.append(memory.gb_per_s)
            matmul = self._in_turn(lambda: measure_matmul(device, result.matmul[-1].size, seconds))
            result.matmul_rounds_gflop_per_s.append(matmul.gflop_per_s)
        return self._job.gather(result)

    def _in_turn(self, measure: Callable[[], T]) -> T:
        for turn in range(self._turns):
            if turn == self._turn:
                value = measure()
            self._job.longest(0.0)
        return value


def _measure_all_links(
    job: ProbeJob, hosts: list[str], size: int, seconds: float
) -> list[LinkSpeed]:
    rounds = link_rounds(job.world_size)
    each = seconds / len(rounds) / 2
    links = {(x.src, x.dst): x for x in measure_links(job, rounds, hosts, size, each)}
    for _ in range(LINK_RECHECKS):
        slow = {tuple(sorted((x.src, x.dst))) for x, _ in slow_links(list(links.values()), hosts)}
        if not slow:
            break
        suspects = [[pair for pair in pairs if pair in slow] for pairs in rounds]
        for link in measure_links(job, [p for p in suspects if p], hosts, size, each):
            key = link.src, link.dst
            links[key] = max(links[key], link, key=lambda x: x.best_gb_per_s)
    return [links[key] for key in sorted(links)]
