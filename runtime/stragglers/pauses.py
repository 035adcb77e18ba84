"""Spikes in one rank's steps, and whether those of all ranks recur often enough to matter."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...analysis.diagnosis.thresholds import PauseRules
from ..steps import phases
from ..steps.timeline import Span
from .step_table import COLLECTING, DATA, FORWARD, OTHER, OWN, STARVED, WHOLE, Table

GARBAGE_COLLECTION = "garbage collection"
LOADER_WAITS = "waits for the loader"
UNEXPLAINED = "work outside of the model"
SPIKES = (GARBAGE_COLLECTION, LOADER_WAITS, UNEXPLAINED)
"""These come by chance too. All other causes recur by the job's design."""
LOADER_RESTART = "the loader's restart in each epoch"
CHECKPOINTS = "checkpoints"
SECTION = "section "

_NOT_TRAINING = (phases.PROFILER, phases.REPLAY, phases.NESTED_RUN)
_RESTARTING = (phases.EPOCH_START, phases.LOADER_RELOAD, phases.FIRST_FETCH)
_LONGEST_NAME = 60


class Pause(NamedTuple):
    """A step in which the job stood still. `step` and `elapsed` are where that step ended."""

    step: float
    elapsed: float
    seconds: float
    rank: int | None
    """None if most ranks paused."""


class Recurrence(NamedTuple):
    seconds: float
    every_steps: float
    cost: float
    ranks: set[int | None]


def cause_of(span: Span) -> str | None:
    if span.phase == phases.CHECKPOINT:
        return CHECKPOINTS
    if span.is_section:
        return None if span.phase in _NOT_TRAINING else SECTION + span.phase[:_LONGEST_NAME]
    return LOADER_RESTART if span.phase in _RESTARTING else None


def find_spikes(
    table: Table, new: int, sees_waiting: bool, rules: PauseRules
) -> tuple[Table, Table]:
    """For each of the last `new` steps: its seconds of each of SPIKES, and those lost for a CPU.

    The earlier steps show what is usual.
    """
    collecting = table[:, COLLECTING]
    parts = table[:, [WHOLE, DATA, OTHER, WHOLE, FORWARD]]
    parts[:, 0] = table[:, OWN].sum(axis=1) - collecting
    # Below the median, so that every second step may be a spike.
    usual = np.sort(parts, axis=0)[len(parts) * 2 // 5]
    step_seconds, has_parts = usual[3], usual[4] > 0
    first = max(len(table) - new - 1, 0)
    spikes, collecting = parts[first:, :3] - usual[:3], collecting[first:]
    starved = np.minimum(np.maximum(spikes[:, 0], 0), table[first:, STARVED])
    # While a device has work queued, a collection on the host costs nothing.
    spikes[:, 0] = np.minimum(spikes[:, 0] + collecting, collecting)
    spikes[:, 1:] -= (collecting + table[first:, STARVED])[:, None]
    unexplained = rules.least_of_a_step_unexplained if has_parts and sees_waiting else math.inf
    shares = np.array([0, rules.least_of_a_step, unexplained])
    is_spike = spikes >= np.maximum(shares * max(step_seconds, 1e-9), rules.least_seconds)
    is_spike[1:, 1:] &= ~is_spike[:-1, 1:]  # What lasts is a change of pace, and no pause.
    return (spikes * is_spike)[-new:], starved[-new:]


def recurrence(pauses: Sequence[Pause], by_design: bool, rules: PauseRules) -> Recurrence | None:
    """Of the longest stretch up to the last pause in which they cost too much, if there is one."""
    for begin in range(len(pauses) - rules.least_count + 1):
        first, last = pauses[begin], pauses[-1]
        if last.step - first.step < rules.least_steps:
            break
        later = sorted(pause.seconds for pause in pauses[begin + 1 :])
        lost = sum(later[:-1]) + later[-2]  # The longest may be a hang.
        cost = lost / max(last.elapsed - first.elapsed - later[-1] + later[-2], lost * 1.01)
        if cost < rules.least_cost:
            continue
        # Chernoff's bound on the chance of so many in so short a time.
        ratio = cost / (1 - cost) / rules.harmless_cost
        if by_design or len(later) * (math.log(ratio) - 1 + 1 / ratio) >= -math.log(rules.chance):
            every = (last.step - first.step) / len(later)
            ranks = {pause.rank for pause in pauses[begin:]}
            return Recurrence(lost / len(later), every, cost, ranks)
    return None
