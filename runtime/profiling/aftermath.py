"""Tells if steps stay slower after the first window on CUDA, as CUPTI stays attached."""

import statistics
import time
from collections import deque
from collections.abc import Callable

from ...common.log import warn_once

_BLOCK_STEPS = 20
_BLOCKS = 3
_START_UP_STEPS = 2
_FEWEST_BEFORE = 3
# Far more than this is not CUPTI. The host of a young run may just have been ahead of its GPU.
_LEAST_RATIO, _MOST_RATIO = 1.08, 2.5


class Aftermath:
    """Speaks only if the fast steps of each block after are slower than the slow ones before."""

    def __init__(
        self, rank: int, on_cuda: bool, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.is_watching = on_cuda
        self._rank, self._clock = rank, clock
        self._last: tuple[int, float] | None = None
        self._seen = 0
        self._before: deque[float] = deque(maxlen=_BLOCK_STEPS)
        self._after: list[float] | None = None

    def mark(self, step: int, disturbed: bool) -> None:
        """The boundary before `step`. `disturbed`: the step that ends here bore a window's cost."""
        last = self._last
        if last and step <= last[0]:
            return
        now = self._clock()
        self._last = step, now
        self._seen += 1
        if last is None or disturbed or self._seen <= 1 + _START_UP_STEPS:
            return
        seconds = (now - last[1]) / (step - last[0])
        if self._after is None:
            self._before.append(seconds)
            return
        self._after.append(seconds)
        if len(self._after) == _BLOCKS * _BLOCK_STEPS:
            self.is_watching = False
            self._judge(self._after)

    def window_began(self) -> None:
        if self._after is None:
            self._after = []
            self.is_watching = len(self._before) >= _FEWEST_BEFORE

    def _judge(self, after: list[float]) -> None:
        slow_before = statistics.quantiles(self._before, method="inclusive")[2]
        blocks = (after[at : at + _BLOCK_STEPS] for at in range(0, len(after), _BLOCK_STEPS))
        fast_after = min(statistics.quantiles(block)[0] for block in blocks)
        was, now = statistics.median(self._before), statistics.median(after)
        if fast_after > _LEAST_RATIO * slow_before and now < _MOST_RATIO * was:
            warn_once(
                f"steps on rank {self._rank} have stayed {now / was - 1:.0%} slower since the "
                f"profile ({now * 1e3:.1f} ms against {was * 1e3:.1f} ms). The likely cause is "
                "CUPTI, which stays attached: start the job with TEARDOWN_CUPTI=1 (not with CUDA "
                "graphs before CUDA 12.6), or with scheduled=False",
                key="CUPTI",
            )
