"""Each rank's throughput and memory, and on rank 0 those of the whole job."""

import math
import os
import sys
from collections.abc import Callable
from typing import Any, Literal

import msgspec

from ...common.formatting import byte_size, duration, rank_list
from ...common.guard import shielded
from ...common.memory import MemoryLimit, RankMemory, memory_limit
from ...formats.events import UsageEvent
from ...formats.stored import RankPace
from ..ranks.link import RankLink, Topic
from ..run.finding import Finding
from ..run.output import Output
from .memory_growth import GrowthDetector
from .tracker import Tracker
from .work_meter import Rates

_Kind = Literal["host", "device"]
_SAMPLE_SECONDS = 1.0
_LIMIT_SECONDS = 10.0
_POSTS_READ_A_SECOND = 500
# Events lie a twentieth of the run's age apart, so that a month takes a few hundred.
_EVENTS_A_RUN = 20
_EVENT_SECONDS = 2.0, 6 * 3600.0
_ADVICE = {
    "host": "Look for a list or a cache that gains something at each step, such as a loss or a "
    "batch that is kept",
    "device": "Look for tensors that are kept from step to step, such as a loss that is summed "
    "without detach()",
}


class _Leak(msgspec.Struct, array_like=True, gc=False):
    kind: _Kind
    bytes_a_second: float
    seconds: float
    free: int
    limit: int


class _UsagePost(msgspec.Struct, array_like=True, gc=False):
    host: str
    samples: float  # in a step
    tokens: float
    host_bytes: int
    device_bytes: int | None
    leak: _Leak | None


_USAGE = Topic("usage", _UsagePost, int)


class UsageWatch:
    def __init__(
        self,
        link: RankLink,
        host: str,
        tracker: Tracker,
        output: Output,
        report: Callable[[Finding], None],
        device: Any = None,
    ) -> None:
        self._link, self._host, self._tracker, self._output = link, host, tracker, output
        self._report = report
        self._device = device if str(device).startswith("cuda") else None
        self._detectors = {"host": GrowthDetector(), "device": GrowthDetector()}
        self._host_memory, self._host_limit = RankMemory(), MemoryLimit(0, 0)
        self._device_bytes: int | None = None
        self._device_limit = MemoryLimit(0, 0)
        self._leak: _Leak | None = None
        self._reported: set[_Kind] = set()
        self._seen_once: set[_Kind] = set()
        self._posts: dict[int, _UsagePost] = {}
        self._began: float | None = None
        self._sampled_at = self._limit_at = self._read_at = self._logged_at = -math.inf

    def tick(self, now: float, is_profiling: bool) -> None:
        self._began = now if self._began is None else self._began
        if now - self._sampled_at < _SAMPLE_SECONDS or not self._tracker.batches_seen:
            return
        self._sampled_at = now
        self._sample(now, is_profiling)
        link = self._link
        if link.is_leading and now - self._read_at >= link.world_size / _POSTS_READ_A_SECOND:
            self._read_at = now
            self._posts = {rank: post for rank, post, _ in link.posts(_USAGE)}
            self._compare_amounts()
            self._report_leaks()
            shortest, longest = _EVENT_SECONDS
            pause = min(max((now - self._began) / _EVENTS_A_RUN, shortest), longest)
            if link.rank == 0 and now - self._logged_at >= pause:
                self._logged_at = now
                self._output.record(self._event())

    def with_memory(self, rows: list[RankPace]) -> list[RankPace]:
        for row in rows:
            if post := self._posts.get(row.rank):
                row.host_bytes, row.device_bytes = post.host_bytes, post.device_bytes
        return rows

    def _sample(self, now: float, is_profiling: bool) -> None:
        if now - self._limit_at >= _LIMIT_SECONDS:
            self._limit_at, self._host_limit = now, memory_limit(os.getpid())
        # The allocator's lock can be held through a hung collective, and torch asks for it with
        # the GIL in hand. On this thread that would stop the watchdog.
        self._tracker.work.at_next_batch = self._sample_device
        host_bytes, before = self._host_memory.read(), self._leak
        if not is_profiling:  # The profiler's events are memory too.
            self._look_for_growth("host", now, host_bytes, self._host_limit)
            if self._device_bytes is not None:
                self._look_for_growth("device", now, self._device_bytes, self._device_limit)
        amounts = self._tracker.work.amounts()
        post = _UsagePost(self._host, *amounts, host_bytes, self._device_bytes, self._leak)
        is_news = self._leak is not None and (before is None or before.kind != self._leak.kind)
        self._link.post(_USAGE, post, urgent=is_news)

    def _sample_device(self) -> None:
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        if cuda is not None and cuda.is_initialized():
            with shielded("reading the device's memory"):
                counts = cuda.memory_stats_as_nested_dict(self._device)["allocated_bytes"]["all"]
                total = cuda.get_device_properties(self._device or cuda.current_device())
                self._device_limit = MemoryLimit(counts["peak"], total.total_memory)
                self._device_bytes = counts["current"]

    def _look_for_growth(self, kind: _Kind, now: float, used: int, limit: MemoryLimit) -> None:
        growth = self._detectors[kind].add(now, self._tracker.batches_seen, used, limit.free)
        if growth and kind not in self._reported:
            limit = memory_limit(os.getpid()) if kind == "host" else limit
            self._leak = _Leak(kind, *growth, limit.free, limit.limit)

    def _compare_amounts(self) -> None:
        """How the mean rank stands to this one. The rate itself is then always up to date."""
        own, posts = self._posts[self._link.rank], self._posts.values()
        samples = [post.samples for post in posts if post.samples]
        tokens = [post.tokens for post in posts if post.tokens]
        self._tracker.ranks_with_tokens = self._link.world_size * len(tokens) / len(posts)
        self._tracker.mean_rank = Rates(
            sum(samples) / len(samples) / own.samples if own.samples else None,
            sum(tokens) / len(tokens) / own.tokens if own.tokens else None,
        )

    def _report_leaks(self) -> None:
        leaks = {rank: post.leak for rank, post in self._posts.items() if post.leak}
        for kind in {leak.kind for leak in leaks.values()} - self._reported:
            # One more reading gives the ranks that leak alike the time to say so too.
            if kind in self._seen_once or not self._link.has_store:
                self._reported.add(kind)
                alike = {rank: leak for rank, leak in leaks.items() if leak.kind == kind}
                self._report(self._finding(alike))
            self._seen_once.add(kind)

    def _finding(self, leaks: dict[int, _Leak]) -> Finding:
        by_host: dict[str, float] = {}
        for rank, leak in leaks.items():
            host = self._posts[rank].host
            by_host[host] = by_host.get(host, 0.0) + leak.bytes_a_second

        def seconds_left(rank: int) -> float:
            leak = leaks[rank]
            is_shared = leak.kind == "host"
            return leak.free / (
                by_host[self._posts[rank].host] if is_shared else leak.bytes_a_second
            )

        worst = min(leaks, key=lambda rank: (seconds_left(rank), -leaks[rank].bytes_a_second))
        leak, left, progress = leaks[worst], seconds_left(worst), self._tracker.read().progress
        rate = f"{byte_size(60 * leak.bytes_a_second)} a minute"
        if progress.step_seconds:
            rate += f" ({byte_size(leak.bytes_a_second * progress.step_seconds)} a step)"
        evidence = (
            f"{leak.kind} memory on {self._posts[worst].host} has grown by {rate} for "
            f"{duration(leak.seconds)}, and will reach its limit of {byte_size(leak.limit)} "
            f"in {duration(left)}"
        )
        if progress.eta_seconds is not None:
            evidence += f", {'before' if left < progress.eta_seconds else 'after'} the run's end"
        if others := leaks.keys() - {worst}:
            evidence += f"; it also grows on {rank_list(others)}"
        return Finding(
            kind="memory",
            prefix=f"MEMORY: rank {worst}, ",
            headline=f"Rank {worst}'s {leak.kind} memory grows steadily",
            evidence=evidence,
            advice=_ADVICE[leak.kind],
            train_step=progress.train_step,
            ranks=tuple(sorted(leaks)),
            figures={"culprit": worst, "seconds": round(left, 1)},
        )

    def _event(self) -> UsageEvent:
        progress = self._tracker.read().progress
        posts = [self._posts.get(rank) for rank in range(max(self._posts) + 1)]
        on_device = [_megabytes(post and post.device_bytes) for post in posts]
        return UsageEvent(
            train_step=progress.train_step,
            samples_per_second=progress.samples_per_second,
            tokens_per_second=progress.tokens_per_second,
            host_mb=[_megabytes(post and post.host_bytes) for post in posts],
            device_mb=on_device if any(on_device) else [],
        )


def _megabytes(count: object) -> int | None:
    return round(count / 1e6) if isinstance(count, int) else None
