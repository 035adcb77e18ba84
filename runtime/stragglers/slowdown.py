"""Notices that the whole job has become slower for good, or that it mostly waits for data."""

from collections import deque
from typing import NamedTuple

import numpy as np

from ...analysis.diagnosis.slow_ranks import lower_median
from ...analysis.diagnosis.thresholds import THRESHOLDS, SlowdownRules
from ...common.formatting import duration
from ..run.finding import Finding
from ..steps.phases import STEP_PHASES, WAITING
from .step_table import COLUMNS, DATA, OWN, STARVED, WHOLE, Table

_BLOCKS_OF_HISTORY = 24


class Change(NamedTuple):
    """A step's seconds before and after, and how long the change has lasted."""

    before: float
    after: float
    seconds: float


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

    def lasted(self, blocks: int, seconds: float) -> bool:
        return len(self.blocks) >= blocks and self.seconds >= seconds

    @property
    def typical(self) -> Table:
        return lower_median(np.array(self.blocks))


class Slowdowns:
    """Judges one rank's steps. In a synchronised job they are as long as every other rank's."""

    def __init__(self, rules: SlowdownRules = THRESHOLDS.slowdown) -> None:
        self._rules = rules
        self.lost_seconds = 0.0
        """What steps have taken beyond their first pace, since a slowdown that was `counted`."""
        self._former_seconds: float | None = None
        self.last = Change(0.0, 0.0, 0.0)
        """The last slowdown, as it was found."""
        self._paces: deque[float] = deque(maxlen=2 * _BLOCKS_OF_HISTORY)
        self._with_spikes: deque[tuple[float, float, float, int]] = deque(maxlen=_BLOCKS_OF_HISTORY)
        self._sum = np.zeros(COLUMNS, np.float32)
        self._slowest = np.zeros(COLUMNS, np.float32)
        self._count = 0
        self._baseline: deque[Table] = deque(maxlen=_BLOCKS_OF_HISTORY)
        self._slow = _Streak()
        self._hungry = _Streak()
        self._said_data_bound = False

    def count_the_last(self) -> None:
        """The last slowdown has no better explanation, so it is a loss of its own."""
        if self._former_seconds is None:
            self._former_seconds = self.last.before
            self.lost_seconds += self.last.seconds * (1 - self.last.before / self.last.after)

    def add(self, table: Table) -> list[Finding]:
        findings, rules = [], self._rules
        while len(table):
            # A block ends once it has both enough steps and enough time.
            by_time = np.cumsum(table[:, WHOLE]).searchsorted(
                rules.block_seconds - self._sum[WHOLE]
            )
            needed = max(rules.block_steps - self._count, int(by_time) + 1)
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
        if (former := self._former_seconds) is not None:
            self.lost_seconds += max(float(block[WHOLE]) - former, 0.0) * self._count
            self._former_seconds = former if block[WHOLE] > former else None
        waited = float(self._sum[DATA] - self._sum[STARVED])
        self._with_spikes.append(
            (float(self._slowest[DATA]), waited, float(self._sum[WHOLE]), self._count)
        )
        self._sum, self._slowest, self._count = np.zeros_like(total), np.zeros_like(total), 0
        slowdown = self._slowdown(block, seconds)
        return [found for found in (slowdown, self._data_bound(block, seconds)) if found]

    def _slowdown(self, block: Table, seconds: float) -> Finding | None:
        rules = self._rules
        self._paces.append(float(block[WHOLE]))
        if len(self._baseline) < 3:
            self._baseline.append(block)
            return None
        ordered = np.sort(self._baseline, axis=0)  # Far cheaper than np.median and np.percentile.
        before = ordered[len(ordered) // 2]
        spread = ordered[len(ordered) * 4 // 5, WHOLE]
        is_slow = block[WHOLE] > max(
            before[WHOLE] * rules.slower, before[WHOLE] + rules.least_seconds, spread
        )
        self._slow.extend_if(is_slow, block, seconds)
        if not is_slow:
            # A full baseline follows only gains, so that a creeping loss adds up.
            if (
                len(self._baseline) < _BLOCKS_OF_HISTORY
                or block[WHOLE] < before[WHOLE] / rules.slower
            ):
                self._baseline.append(block)
            return None
        after = self._slow.typical
        grown = after - before
        starved = grown[STARVED] >= grown[WHOLE] / 4
        is_large = after[WHOLE] > before[WHOLE] * rules.much_slower
        patience = rules.much_slower_seconds if is_large else rules.slower_seconds
        patience = rules.starved_patience_seconds if starved else patience
        # In a noisy job, a few blocks in a row are slow by chance.
        jumps = np.abs(np.diff(list(self._paces)[: -len(self._slow.blocks)]))
        is_clear = grown[WHOLE] * len(jumps) >= rules.above_noise * jumps.sum()
        if not self._slow.lasted(rules.least_blocks if is_clear else rules.noisy_blocks, patience):
            return None
        self.last = Change(float(before[WHOLE]), float(after[WHOLE]), self._slow.seconds)
        self._baseline = deque(self._slow.blocks, maxlen=_BLOCKS_OF_HISTORY)
        self._slow = _Streak()
        return _describe_slowdown(before, after, starved)

    def _data_bound(self, block: Table, seconds: float) -> Finding | None:
        if self._said_data_bound:
            return None
        rules = self._rules
        least = max(block[WHOLE] * rules.data_share, rules.least_seconds + block[STARVED])
        self._hungry.extend_if(block[DATA] > least, block, seconds)
        if self._hungry.lasted(rules.least_blocks, rules.data_seconds):
            data, whole = self._hungry.typical[[DATA, WHOLE]]
        elif recurring := self._recurring_waits():
            data, whole = recurring
        else:
            return None
        self._said_data_bound = True
        return Finding(
            kind="data_bound",
            prefix="DATA-BOUND: ",
            headline="The job mostly waits for data",
            evidence=f"{data / whole:.0%} of each step is spent waiting for "
            f"data ({duration(data)} of {duration(whole)})",
            advice="Try more loader workers, faster storage or less work per sample.",
            phase=STEP_PHASES[DATA],
        )

    def _recurring_waits(self) -> tuple[float, float] | None:
        """A step's data time and length, if its spikes make the job data-bound.

        A loader with N workers that cannot keep up makes only every Nth step wait.
        """
        rules = self._rules
        longest, data, whole, steps = zip(*self._with_spikes, strict=True)
        if len(longest) < rules.least_blocks:
            return None
        usual = sorted(longest)[-rules.least_blocks]  # Longer waits may be hangs.
        hangs = sum(max(each - usual, 0.0) for each in longest)
        waited, seconds, count = sum(data) - hangs, sum(whole) - hangs, sum(steps)
        least = max(rules.data_share * seconds, rules.least_seconds * count)
        are_spikes = usual > seconds / count and seconds >= rules.data_seconds
        return (waited / count, seconds / count) if are_spikes and waited > least else None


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
