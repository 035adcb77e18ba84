"""Finds the ranks whose own work takes longer than the others', step for step."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...common.formatting import duration, rank_list
from ..run.finding import Finding
from ..steps.phases import BACKWARD, DATA, FORWARD, STEP_PHASES
from .step_table import COLUMNS, OWN, STARVED, WHOLE, Table

SHORT_WINDOW = 28
LONG_WINDOW = 192
# Each window's steps, those in a row of it, and its average. The short one is quick; the long one
# sees through noise and occasional slow steps.
_WINDOWS: tuple[tuple[int, int, Any], ...] = (SHORT_WINDOW, 1, np.median), (LONG_WINDOW, 6, np.mean)
_ROWS_A_BLOCK = 4
_LEAST_SHARE = 0.12
_LEAST_SECONDS = 0.0015
_LEAST_SIGNAL_TO_NOISE = 6.5
_STARVED_PATIENCE_SECONDS = 120.0
_FEW_TIME_SLICES_SECONDS = 0.0075
_DATA = STEP_PHASES.index(DATA)
_COMPUTE = [STEP_PHASES.index(FORWARD), STEP_PHASES.index(BACKWARD)]

_ADVICE = {
    "data": "Look at its loader: its workers, its disk, the size of its samples.",
    "forward": "Compare its batches' sizes with the others', then run `stepwatch probe` there.",
    "backward": "Compare its batches' sizes with the others', then run `stepwatch probe` there.",
    "optimizer": "See whether it holds more optimizer state, then run `stepwatch probe` there.",
    "other": "Look for work that only this rank does between steps: logging, callbacks.",
}


@dataclass(frozen=True)
class SlowRank:
    rank: int
    phase: str
    seconds: float
    others_seconds: float
    cost_share: float
    starved: bool  # It waits longer for a CPU than the others do, and that explains its lag.
    crowded: bool  # Its lag is no more than a busy scheduler deals out by chance.

    def finding(self, host: str, also: list[int], train_step: int) -> Finding:
        advice = _ADVICE[self.phase]
        if self.starved:
            advice = "It waits for a CPU: look for other processes or too many threads there."
        return Finding(
            kind="straggler",
            prefix="STRAGGLER: ",
            headline=f"Rank {self.rank} is slower than the others in {self.phase}",
            evidence=f"rank {self.rank}, {self.phase} {duration(self.seconds)} against "
            f"{duration(self.others_seconds)} on the others; costs {self.cost_share:.0%} of each "
            f"step{f'; also slow: {rank_list(also)}' if also else ''}. It runs on {host}",
            advice=advice,
            train_step=train_step,
            ranks=(self.rank, *also),
            phase=self.phase,
            figures={"culprit": self.rank, "cost_share": round(self.cost_share, 4)},
        )


def digest(table: Table) -> Table:
    """All that a rank tells of its steps: the short window and, if it has that, the long one.

    A window is each column's typical value, and then its own work and its data time, row by row.
    """
    parts = [np.empty(0)]
    for steps, steps_a_row, average in _WINDOWS:
        if len(table) >= steps:
            rows = table[-steps:].reshape(-1, steps_a_row, COLUMNS).mean(axis=1)
            typical = average(rows, axis=0)
            typical[STARVED] = rows[:, STARVED].mean()
            parts += typical, rows[:, OWN].sum(axis=1), rows[:, _DATA]
    return np.concatenate(parts).astype(np.float16)


class Stragglers:
    """Remembers who has been named, so that each is named once until it has recovered."""

    def __init__(self) -> None:
        self.named: dict[int, SlowRank] = {}
        self._slow_since: dict[int, float] = {}
        self._last_slow_step: dict[int, int] = {}

    def check(self, ranks: list[int], digests: Table, step: int, now: float) -> list[SlowRank]:
        """The new stragglers, worst first. Each rank's digest is of the same steps."""
        short, long = np.split(digests, [COLUMNS + 2 * SHORT_WINDOW], axis=1)
        slow = _find(ranks, long, np.mean) | _find(ranks, short, np.median)
        self._slow_since = {rank: self._slow_since.get(rank, now) for rank in slow}
        self._last_slow_step |= dict.fromkeys(slow, step)
        for rank in list(self.named):
            if step - self._last_slow_step[rank] > 5 * LONG_WINDOW:
                del self.named[rank]
        new = [
            found
            for rank, found in slow.items()
            if rank not in self.named
            # On a busy machine any rank loses its CPU for a while. That is news only if it lasts.
            and (
                not (found.starved or found.crowded)
                or now - self._slow_since[rank] >= _STARVED_PATIENCE_SECONDS
            )
        ]
        self.named |= {found.rank: found for found in new}
        return sorted(new, key=lambda found: -found.cost_share)


def _find(ranks: list[int], window: Table, average: Any) -> dict[int, SlowRank]:
    if len(ranks) < 2 or not window.shape[1]:
        return {}
    typical = window[:, :COLUMNS].astype(np.float32)
    own, data = np.split(window[:, COLUMNS:], 2, axis=1)
    usual_own = _of_the_others(own)
    least = np.maximum(_LEAST_SHARE * average(usual_own, axis=1), _LEAST_SECONDS)
    by_total = _stands_out(own - usual_own, least, average)
    by_data = _stands_out(data - _of_the_others(data), least, average)
    others = _of_the_others(typical)
    found = {}
    for row in np.flatnonzero(by_total | by_data):
        extra = typical[row] - others[row]
        if by_total[row]:
            phase, lost = int(extra[OWN].argmax()), float(average(own[row] - usual_own[row]))
        elif -extra[_COMPUTE].sum() >= extra[_DATA] / 2:
            # The others wait for it in a collective inside their model, as under FSDP.
            phase, lost = _DATA, float(extra[_DATA])
        else:
            continue
        queued = typical[row, STARVED]
        found[ranks[row]] = SlowRank(
            ranks[row],
            STEP_PHASES[phase],
            float(typical[row, phase]),
            float(others[row, phase]),
            min(lost / float(typical[row, WHOLE]), 1.0),
            starved=bool(extra[STARVED] >= lost / 2),
            # Its loader workers and helper threads queue for a CPU too, and that is not measured.
            crowded=bool(lost <= queued + min(queued, _FEW_TIME_SLICES_SECONDS)),
        )
    return found


def _of_the_others(values: Table) -> Table:
    """For each rank (row), the lower median of the other ranks."""
    middle = (len(values) - 2) // 2
    ordered = np.partition(values.astype(np.float32), (middle, middle + 1), axis=0)
    return np.asarray(np.where(values > ordered[middle], ordered[middle], ordered[middle + 1]))


def _stands_out(excess: Table, least: Table, average: Any) -> NDArray[np.bool_]:
    """Whose excess is large, shows in every part of the window, and is far above the noise."""
    in_blocks = average(excess.reshape(len(excess), -1, _ROWS_A_BLOCK), axis=2)
    size = np.median(in_blocks, axis=1)
    if average is np.median:
        # 1.86 turns a median deviation into the standard error of a median, times root n.
        noise = 1.86 * np.median(np.abs(excess - size[:, None]), axis=1)
    else:
        noise = excess.std(axis=1)
    error = np.maximum(noise, np.median(noise)) / np.sqrt(excess.shape[1])
    steady = in_blocks.min(axis=1) > least / 3
    return np.asarray((size >= least) & steady & (size >= _LEAST_SIGNAL_TO_NOISE * error))
