"""Why ranks wait for each other: a straggler, a heavier stage, or work that differs by step."""

from typing import NamedTuple

import numpy as np

from .slow_ranks import Excess, Rows, Table, find_slow, lower_median, of_the_others
from .step_costs import StepCosts, split_waiting
from .thresholds import THRESHOLDS, ImbalanceRules, Thresholds

_STEPS_OF_A_FORMER_PACE = 8
_MOST_PIPELINE_STRETCH = 2.0


class HeavyStage(NamedTuple):
    """`stage` and `was_like` are places in the list of equals."""

    stage: int
    steps: int
    seconds: float
    others_seconds: float
    cost: float
    was_like: int | None
    """The stage with which it kept pace before those steps, if there was one."""


class Turns(NamedTuple):
    steps: int
    slowest_seconds: float
    mean_seconds: float
    cost: float


class Causes(NamedTuple):
    """A cost is a share of the time of the last `steps` steps."""

    suspects: list[Excess]
    heavy_stages: list[HeavyStage]
    turns: Turns | None
    costs: StepCosts

    @property
    def stragglers(self) -> list[Excess]:
        return [each for each in self.suspects if each.sureness >= 1]


def find_causes(
    work: Table,
    step_seconds: Table,
    equals: list[Rows],
    paused: Table | None = None,
    thresholds: Thresholds = THRESHOLDS,
) -> Causes:
    """`work` is seconds of own work by rank and step, of which `paused` have a known cause."""
    suspects = find_slow(work, equals, thresholds.straggler)
    slow = None
    if stragglers := [each for each in suspects if each.sureness >= 1]:
        slow = np.zeros(work.shape, bool)
        for each in stragglers:
            slow[each.row, -each.steps :] = True
    if paused is not None and paused.any():
        work = work - (paused if slow is None else paused * ~slow)
    costs = split_waiting(work, equals, slow)
    if len(equals) > 1:
        # A long batch passes through every stage, so the pipeline also fills and drains slowly.
        stretch = step_seconds.sum() / max(work.max(axis=0).sum(), 1e-9)
        costs = costs._replace(turns=costs.turns * min(max(stretch, 1), _MOST_PIPELINE_STRETCH))
    # Ranks that accumulate gradients do not meet in every step, and lose only what they wait.
    waited = step_seconds.sum() - work.sum(axis=1)[np.concatenate(equals)].mean()
    if (claimed := costs.turns.sum() + costs.stages.sum()) > max(waited, 0):
        kept = max(waited, 0) / claimed
        costs = costs._replace(turns=costs.turns * kept, stages=costs.stages * kept)
    heavy = _heavy_stages(costs, step_seconds, equals, thresholds) if len(equals) > 1 else []
    return Causes(suspects, heavy, _turns(costs, step_seconds, equals, thresholds.imbalance), costs)


def cost_of(lost: Table, step_seconds: Table, steps: int) -> float:
    return min(max(float(lost[-steps:].sum() / step_seconds[-steps:].sum()), 0.0), 1.0)


def _heavy_stages(
    costs: StepCosts, step_seconds: Table, equals: list[Rows], thresholds: Thresholds
) -> list[HeavyStage]:
    """The heaviest comes first."""
    levels = np.array([lower_median(costs.levelled[rows]) for rows in equals])
    found = []
    for stage, steps, sureness in find_slow(levels, [np.arange(len(levels))], thresholds.straggler):
        cost = cost_of(costs.stages, step_seconds, steps)
        if sureness < 1 or cost < thresholds.imbalance.least_stage_cost:
            continue
        was_like = None
        if levels.shape[1] - steps >= _STEPS_OF_A_FORMER_PACE:
            before = lower_median(levels[:, :-steps].T)
            gaps = abs(before - before[stage])
            gaps[stage] = np.inf
            if gaps.min() < thresholds.straggler.least_share / 2 * before[stage]:
                was_like = int(gaps.argmin())
        means = levels[:, -steps:].mean(axis=1)
        figures = float(means[stage]), float(of_the_others(means)[stage])
        found.append(HeavyStage(stage, steps, *figures, cost, was_like))
    return sorted(found, key=lambda each: -each.seconds)


def _turns(
    costs: StepCosts, step_seconds: Table, equals: list[Rows], rules: ImbalanceRules
) -> Turns | None:
    """It tries all the steps, then the later half, and so on."""
    steps = len(step_seconds)
    while steps >= rules.least_steps:
        lost, cost = costs.turns[-steps:], cost_of(costs.turns, step_seconds, steps)
        if cost >= rules.least_turns_cost and lost.sum() >= rules.least_seconds_lost:
            error = lost.std() / steps**0.5 / step_seconds[-steps:].mean()
            work = costs.levelled[:, -steps:]
            caused = np.bincount(work.argmax(axis=0), lost)
            if (
                cost - rules.standard_errors * error >= rules.certain_turns_cost
                and caused.max() <= rules.most_of_one_rank * caused.sum()
            ):
                mean = max(float(work.mean(axis=1)[rows].mean()) for rows in equals)
                return Turns(steps, float(work.max(axis=0).mean()), mean, cost)
        steps //= 2
    return None
