"""Waiting that is no one rank's fault: a heavier pipeline stage, or ranks that take turns."""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ..arrays import median, split_by
from ..intervals import Floats
from ..metrics.split import Split
from ..metrics.times import Fields, RankTime
from .step_costs import split_waiting
from .thresholds import THRESHOLDS

_PIPELINE = re.compile(r"(?i)(?:mesh_)?pp|pipeline(?:_model)?(?:_parallel)?(?:_group)?")
LEAST_STEPS_FOR_TURNS = 3


class Stage(NamedTuple):
    """Times are for the whole window."""

    number: int
    ranks: list[int]
    work_us: float
    others_us: float
    lost_us: float


class WindowImbalance(NamedTuple):
    stage: Stage | None = None
    turns_us: float = 0.0
    stages: int = 1


def find_imbalance(split: Split, times: dict[int, RankTime]) -> WindowImbalance:
    if len(times) < 2 or not split.matched.any():
        return WindowImbalance()
    ranks, work = np.array(list(times)), _work(list(times.values()))
    stage_of = _declared_stages(split) or _stages_by_messages(split)
    stages = np.array([stage_of.get(rank, -1) for rank in times])
    if (stages < 0).any():
        stages[:] = 0
    equals = split_by(np.arange(len(ranks)), stages)
    costs = split_waiting(work, equals)

    # A rank that always works longer than its equals does not take turns with them.
    steady = work.sum(axis=1, keepdims=True)
    turns = float(costs.turns.sum() - split_waiting(steady, equals).turns.sum())
    found = WindowImbalance(turns_us=turns if work.shape[1] >= LEAST_STEPS_FOR_TURNS else 0.0)
    if len(equals) < 2:
        return found
    found = found._replace(stages=len(equals))
    levels = [median(steady[rows, 0]) for rows in equals]
    heaviest = int(np.argmax(levels))
    rows, others = equals[heaviest], median(levels[:heaviest] + levels[heaviest + 1 :])
    least, most = float(steady[rows].min()), float(steady[rows].max())
    # One slow rank in a stage leaves its equals as light as the other stages.
    if least < (1 + THRESHOLDS.straggler.least_share) * others or most - least > least - others:
        return found
    number, lost = int(stages[rows[0]]), float(costs.stages.sum())
    return found._replace(stage=Stage(number, ranks[rows].tolist(), levels[heaviest], others, lost))


def _work(times: list[RankTime]) -> Floats:
    """By rank and step: the device's compute, or else all that is not spent in a collective."""
    on_device = all(time.summary.compute_source in ("kernels", "totals") for time in times)

    def work(figures: Fields) -> float:
        outside = figures["duration_us"] - figures["exposed_us"]
        return float(figures["compute_us"] if on_device else outside)

    if shared := sorted(set.intersection(*(set(time.steps) for time in times))):
        by_step = [dict(zip(time.steps, time.step_figures, strict=True)) for time in times]
        return np.array([[work(own[step]) for step in shared] for own in by_step])
    return np.array([[work(time.figures)] for time in times])


def _declared_stages(split: Split) -> dict[int, int]:
    """A rank's stage is its place in its pipeline group."""
    named = (each for each in split.calls.groups if _PIPELINE.fullmatch(each.description or ""))
    whole = (each.ranks for each in named if len(each.ranks) == each.size)
    return {rank: place for ranks in whole for place, rank in enumerate(ranks)}


def _stages_by_messages(split: Split) -> dict[int, int]:
    """Pipelines are chains of ranks that send to their neighbours, all of one length."""
    calls, neighbours = split.calls, defaultdict[int, set[int]](set)
    if len(calls.summaries) < calls.world_size:
        return {}
    for rows in split_by(calls.all[calls.paired & split.matched], split.collective):
        if len(rows) == 2:
            first, second = calls.rank[rows].tolist()
            neighbours[first].add(second)
            neighbours[second].add(first)
    if any(len(each) > 2 for each in neighbours.values()):
        return {}
    stages: dict[int, int] = {}
    lengths = set()
    for end in sorted(rank for rank, each in neighbours.items() if len(each) == 1):
        chain = [] if end in stages else [end]
        while chain and (onward := neighbours[chain[-1]] - set(chain[-2:])):
            chain.append(onward.pop())
        stages |= {rank: place for place, rank in enumerate(chain)}
        lengths.add(len(chain))
    return stages if len(lengths - {0}) == 1 else {}
