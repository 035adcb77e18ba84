"""Notices that the whole job has become slower for good, or that it mostly waits for data."""

from collections import deque

import numpy as np

from ...common.formatting import duration
from ..run.finding import Finding
from ..steps.phases import DATA, STEP_PHASES, WAITING
from .step_table import COLUMNS, OWN, STARVED, WHOLE, Table

_BLOCK_STEPS = 10
_BLOCK_SECONDS = 0.25
_LEAST_BLOCKS = 4
_LEAST_SECONDS = 0.002
_SLOWER = 1.25
_MUCH_SLOWER = 1.8
_DATA = STEP_PHASES.index(DATA)


class _Streak:
    """Consecutive blocks of steps that have something in common."""

    def __init__(self) -> None:
        self.blocks: deque[Table] = deque(maxlen=64)
        self.seconds = 0.0

    def extend_if(self, holds: bool, block: Table, seconds: float) -> None:
        if holds:
            self.blocks.append(block)
            self.seconds += seconds
        else:
            self.blocks.clear()
            self.seconds = 0.0

    def lasted(self, seconds: float) -> bool:
        return len(self.blocks) >= _LEAST_BLOCKS and self.seconds >= seconds

    @property
    def typical(self) -> Table:
        return np.asarray(np.median(self.blocks, axis=0))


class Slowdowns:
    """Judges one rank's steps. In a synchronised job they are as long as every other rank's."""

    def __init__(self) -> None:
        self._sum = np.zeros(COLUMNS, np.float32)
        self._slowest = np.zeros(COLUMNS, np.float32)
        self._count = 0
        self._baseline: deque[Table] = deque(maxlen=24)
        self._slow = _Streak()
        self._hungry = _Streak()
        self._said_data_bound = False

    def add(self, table: Table) -> list[Finding]:
        findings = []
        while len(table):
            # A block ends once it has both enough steps and enough time.
            by_time = np.cumsum(table[:, WHOLE]).searchsorted(_BLOCK_SECONDS - self._sum[WHOLE])
            needed = max(_BLOCK_STEPS - self._count, int(by_time) + 1)
            part, table = table[:needed], table[needed:]
            self._sum += part.sum(axis=0)
            self._count += len(part)
            slowest = part[part[:, WHOLE].argmax()]
            if slowest[WHOLE] > self._slowest[WHOLE]:
                self._slowest = slowest
            if len(part) == needed:
                findings += self._end_block()
        return findings

    def _end_block(self) -> list[Finding]:
        # Without its slowest step, so that a hiccup or a hang does not speak for a block.
        total = self._sum - self._slowest
        block, seconds = total / (self._count - 1), float(total[WHOLE])
        self._sum, self._slowest, self._count = np.zeros_like(total), np.zeros_like(total), 0
        slowdown = self._slowdown(block, seconds)
        return [found for found in (slowdown, self._data_bound(block, seconds)) if found]

    def _slowdown(self, block: Table, seconds: float) -> Finding | None:
        if len(self._baseline) < 3:
            self._baseline.append(block)
            return None
        ordered = np.sort(self._baseline, axis=0)  # Far cheaper than np.median and np.percentile.
        before = ordered[len(ordered) // 2]
        spread = ordered[len(ordered) * 4 // 5, WHOLE]
        is_slow = block[WHOLE] > max(
            before[WHOLE] * _SLOWER, before[WHOLE] + _LEAST_SECONDS, spread
        )
        self._slow.extend_if(is_slow, block, seconds)
        if not is_slow:
            # A full baseline follows only gains, so that a creeping loss adds up.
            if len(self._baseline) < 24 or block[WHOLE] < before[WHOLE] / _SLOWER:
                self._baseline.append(block)
            return None
        after = self._slow.typical
        grown = after - before
        starved = grown[STARVED] >= grown[WHOLE] / 4
        patience = 120 if starved else 2 if after[WHOLE] > before[WHOLE] * _MUCH_SLOWER else 30
        if not self._slow.lasted(patience):
            return None
        self._baseline = deque(self._slow.blocks, maxlen=24)
        self._slow = _Streak()
        return _describe_slowdown(before, after, starved)

    def _data_bound(self, block: Table, seconds: float) -> Finding | None:
        hungry = block[_DATA] > max(block[WHOLE] / 2, _LEAST_SECONDS + block[STARVED])
        self._hungry.extend_if(hungry, block, seconds)
        if self._said_data_bound or not self._hungry.lasted(2):
            return None
        self._said_data_bound = True
        typical = self._hungry.typical
        return Finding(
            kind="data_bound",
            prefix="DATA-BOUND: ",
            headline="The job mostly waits for data",
            evidence=f"{typical[_DATA] / typical[WHOLE]:.0%} of each step is spent waiting for "
            f"data ({duration(typical[_DATA])} of {duration(typical[WHOLE])})",
            advice="Try more loader workers, faster storage or less work per sample.",
            phase=DATA,
        )


def _describe_slowdown(before: Table, after: Table, starved: bool) -> Finding:
    was, now = ([*row[OWN], max(row[WHOLE] - row[OWN].sum(), 0)] for row in (before, after))
    index = int(np.argmax(np.subtract(now, was)))
    phase = (*STEP_PHASES, WAITING)[index]
    advice = "`stepwatch trigger RUN_DIR` records a profile, if the job has a DistProfiler."
    if starved:
        advice = "The job waits for a CPU: look for other processes on the machine."
    return Finding(
        kind="slowdown",
        prefix="SLOWDOWN: ",
        headline=f"The whole job slowed down in {phase}",
        evidence=f"a step takes {duration(after[WHOLE])}, up from {duration(before[WHOLE])}; "
        f"{phase} grew from {duration(was[index])} to {duration(now[index])}",
        advice=advice,
        phase=phase,
    )
