"""Finds the ranks whose own work takes longer than the others', step for step."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...common.formatting import duration, rank_list
from ..run.finding import Finding
from ..steps.phases import BACKWARD, DATA, FORWARD, STEP_PHASES
from .step_table import OWN, STARVED, WHOLE, Table

SHORT_WINDOW = 28
LONG_WINDOW = 192
_STEPS_A_ROW = 6  # In the long window.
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
    """All that a rank tells of its steps: the long window's means, and then the short window.

    Of a table that is too short for a window, that window is left out.
    """
    short = table[-SHORT_WINDOW:] if len(table) >= SHORT_WINDOW else table[:0]
    long = table[-LONG_WINDOW:] if len(table) >= LONG_WINDOW else table[:0]
    means = long.reshape(-1, _STEPS_A_ROW, table.shape[1]).mean(axis=1)
    return np.concatenate([means, short]).astype(np.float16)


class Stragglers:
    """Remembers who has been named, so that each is named once until it has recovered."""

    def __init__(self) -> None:
        self.named: dict[int, SlowRank] = {}
        self._slow_since: dict[int, float] = {}
        self._last_slow_step: dict[int, int] = {}

    def check(self, ranks: list[int], tables: Table, step: int, now: float) -> list[SlowRank]:
        """The new stragglers, worst first. `tables` has each rank's digest of the same steps."""
        # The short window is quick; the long one sees through noise and occasional slow steps.
        slow = _find(ranks, tables[:, :-SHORT_WINDOW], 8, np.mean)
        slow |= _find(ranks, tables[:, -SHORT_WINDOW:], 7, np.median)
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


def _find(ranks: list[int], tables: Table, blocks: int, average: Any) -> dict[int, SlowRank]:
    if len(ranks) < 2 or not tables.shape[1]:
        return {}
    own = tables[:, :, OWN].sum(axis=2, dtype=np.float32)
    usual_own = _of_the_others(own)
    least = np.maximum(_LEAST_SHARE * average(usual_own, axis=1), _LEAST_SECONDS)
    data = tables[:, :, _DATA].astype(np.float32)
    by_total = _stands_out(own - usual_own, least, blocks, average)
    by_data = _stands_out(data - _of_the_others(data), least, blocks, average)
    if not (by_total | by_data).any():
        return {}
    columns = (tables[:, :, at].astype(np.float32) for at in range(tables.shape[2]))
    typical = np.stack([average(column, axis=1) for column in columns], axis=1)
    typical[:, STARVED] = tables[:, :, STARVED].mean(axis=1)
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
    ordered = np.partition(values, (middle, middle + 1), axis=0)
    return np.asarray(np.where(values > ordered[middle], ordered[middle], ordered[middle + 1]))


def _stands_out(excess: Table, least: Table, blocks: int, average: Any) -> NDArray[np.bool_]:
    """Whose excess is large, shows in every part of the window, and is far above the noise."""
    in_blocks = average(excess.reshape(len(excess), blocks, -1), axis=2)
    size = np.median(in_blocks, axis=1)
    if average is np.median:
        # 1.86 turns a median deviation into the standard error of a median, times root n.
        noise = 1.86 * np.median(np.abs(excess - size[:, None]), axis=1)
    else:
        noise = excess.std(axis=1)
    error = np.maximum(noise, np.median(noise)) / np.sqrt(excess.shape[1])
    steady = in_blocks.min(axis=1) > least / 3
    return np.asarray((size >= least) & steady & (size >= _LEAST_SIGNAL_TO_NOISE * error))
