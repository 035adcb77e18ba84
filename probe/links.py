"""Latency and bandwidth between pairs of ranks, in both directions."""

import statistics
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

from ..formats.probe import LinkSpeed
from .job import ProbeJob
from .sizes import Pair
from .spread import FEWEST_SAMPLES

MOST_REPEATS = 50
# A message that takes this long shows the bandwidth. On a slow link, a larger one only costs time.
LONG_ENOUGH_SECONDS = 0.04


def measure_links(
    job: ProbeJob, rounds: list[list[Pair]], hosts: list[str], size: int, seconds: float
) -> list[LinkSpeed]:
    """Every link of `rounds`, on every rank. `seconds` is for one direction of one round."""
    buffer = torch.zeros(size // 4, dtype=torch.float32, device=job.device)
    mine = []
    for pairs in rounds:
        job.longest(0.0)  # Keeps one round's traffic out of the next.
        for low, high in (pair for pair in pairs if job.rank in pair):
            for src, dst in ((low, high), (high, low)):
                path = _Path(job, src, dst, answer=torch.zeros(1, device=job.device))
                pings = path.times(buffer[:1], seconds / 4)
                message = path.largest_worth_sending(buffer)
                sends = path.times(message, seconds / 2)
                if job.rank == src:
                    link = LinkSpeed(
                        src,
                        dst,
                        same_host=hosts[src] == hosts[dst],
                        bytes=message.nbytes,
                        latency_us=statistics.median(pings) / 2 * 1e6,
                        gb_per_s=message.nbytes / statistics.median(sends) / 1e9,
                        best_gb_per_s=message.nbytes / min(sends) / 1e9,
                    )
                    mine.append(link)
    return [link for links in job.gather(mine) for link in links]


@dataclass(frozen=True)
class _Path:
    """One direction of a link. Both ends make the same calls, and the sender makes the choices."""

    job: ProbeJob
    src: int
    dst: int
    answer: torch.Tensor

    def times(self, message: torch.Tensor, seconds: float) -> list[float]:
        """Seconds from sending `message` until its receipt is confirmed, several times."""
        wanted = int(seconds / self._quickest(message))
        repeats = self._senders_choice(min(max(wanted, FEWEST_SAMPLES), MOST_REPEATS))
        return [self.job.time(partial(self._round_trip, message)) for _ in range(repeats)]

    def largest_worth_sending(self, buffer: torch.Tensor) -> torch.Tensor:
        for fraction in (64, 16, 4):
            message = buffer[: len(buffer) // fraction]
            if self._senders_choice(self._quickest(message) > LONG_ENOUGH_SECONDS):
                return message
        return buffer

    def _quickest(self, message: torch.Tensor) -> float:
        # The message is sent twice, since a first call may connect and allocate.
        return min(self.job.time(partial(self._round_trip, message)) for _ in range(2))

    def _senders_choice(self, number: int) -> int:
        choice = self.answer.new_full((1,), number)
        self._move(choice, self.src, self.dst)
        return int(choice.item())

    def _round_trip(self, message: torch.Tensor) -> None:
        self._move(message, self.src, self.dst)
        self._move(self.answer, self.dst, self.src)

    def _move(self, tensor: torch.Tensor, src: int, dst: int) -> None:
        if self.job.rank == src:
            dist.send(tensor, dst)
        else:
            dist.recv(tensor, src)
