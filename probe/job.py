"""The probe's view of the job it runs in: one process alone, or the ranks of a process group."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ..common.errors import InputError
from ..common.grouping import group_by

T = TypeVar("T")


@dataclass(frozen=True)
class ProbeJob:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    backend: str | None = None

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank. No rank returns before all have called."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def longest(self, seconds: float) -> float:
        """The largest of the ranks' values: the same number everywhere, so safe to branch on."""
        value = torch.tensor([seconds], device=self.device)
        if self.world_size > 1:
            dist.all_reduce(value, op=dist.ReduceOp.MAX)
        return float(value.item())

    def clock(self) -> float:
        """The time once the device has finished all that it was given."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def time(self, call: Callable[[], object], repeats: int = 1) -> float:
        """Seconds per call."""
        start = self.clock()
        for _ in range(repeats):
            call()
        return (self.clock() - start) / repeats


class Seat(NamedTuple):
    """Where a rank runs."""

    host: str
    cores: frozenset[int]
    threads: int


def take_turns(seats: list[Seat]) -> list[int]:
    """Each rank's turn. Ranks that outnumber their host's cores would only measure each other."""
    turns = [0] * len(seats)
    for ranks in group_by(range(len(seats)), lambda rank: seats[rank].host).values():
        cores = len(frozenset().union(*(seats[rank].cores for rank in ranks)))
        needed = math.ceil(sum(seats[rank].threads for rank in ranks) / cores)
        for place, rank in enumerate(ranks):
            turns[rank] = place % needed
    return turns


@contextmanager
def joined_job(device_type: str, timeout_seconds: float) -> Iterator[ProbeJob]:
    """Join the ranks that the launcher started, unless this process already has a group."""
    device = _choose_device(device_type)
    world_size = os.environ.get("WORLD_SIZE", "1")
    starts_group = world_size != "1" and not dist.is_initialized()
    if starts_group:
        try:
            dist.init_process_group(
                "nccl" if device.type == "cuda" else "gloo",
                timeout=timedelta(seconds=timeout_seconds),
            )
        except ValueError as error:
            raise InputError(f"WORLD_SIZE is {world_size!r}, but: {error}") from error
    if dist.is_available() and dist.is_initialized():
        yield ProbeJob(device, dist.get_rank(), dist.get_world_size(), str(dist.get_backend()))
    else:
        yield ProbeJob(device)
    # An error skips this, since destroying a group that has lost a peer can block.
    if starts_group:
        time.sleep(0.1)  # Older gloo deadlocks if a worker thread still needs the GIL by then.
        dist.destroy_process_group()


def _choose_device(device_type: str) -> torch.device:
    if device_type == "cpu" or (device_type == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    count = torch.cuda.device_count()
    # Some launchers show each rank only its own GPU.
    index = int(os.environ.get("LOCAL_RANK", "0")) if count > 1 else 0
    if index >= count:
        raise InputError(f"this rank needs GPU {index}, but torch sees {count}; try --device cpu")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
