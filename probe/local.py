"""One rank's own speed: memory bandwidth and matrix products."""

import time

import torch
from torch.utils.benchmark import Timer

from ..formats.probe import MatmulPoint, MemoryPoint
from .spread import FEWEST_SAMPLES, spread


def measure_memory(device: torch.device, size: int, seconds: float) -> MemoryPoint:
    # The buffers are filled now, so that no page is first touched inside the measurement.
    source = torch.ones(size // 4, dtype=torch.float32, device=device)
    times = _autorange("target.copy_(source)", seconds, source=source, target=source.clone())
    return MemoryPoint(size, *spread(times, 2 * size))


def measure_matmul(device: torch.device, size: int, seconds: float) -> MatmulPoint:
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    # The values are random: a GPU draws less power on constant ones, which would hide throttling.
    left, right, out = (torch.randn(size, size, dtype=dtype, device=device) for _ in range(3))
    times = _autorange("torch.mm(left, right, out=out)", seconds, left=left, right=right, out=out)
    return MatmulPoint(size, str(dtype).removeprefix("torch."), *spread(times, 2 * size**3))


def _autorange(statement: str, seconds: float, **tensors: torch.Tensor) -> list[float]:
    timer = Timer(statement, globals=dict(tensors), num_threads=torch.get_num_threads())
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    # One call may return a single block, up to ten times as long as asked for: no spread, and
    # over budget. Several short calls avoid both.
    while len(times) < FEWEST_SAMPLES or time.perf_counter() < deadline:
        times += timer.blocked_autorange(min_run_time=seconds / 8).times
    return times
