"""Decide whether one rank stands out. Among equal ranks somebody is always last."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from ..arrays import median, sum_by
from ..intervals import Floats, covered, length
from ..metrics.blame import Blame
from ..metrics.split import Split
from ..metrics.times import RankTime

LEAD = 2.0  # A straggler causes more than this many times the waiting that any other rank does.
# A straggler is at least this late in a step: a host's scheduler alone adds a few milliseconds.
LEAST_LATENESS_ON_HOST_US = 4000.0
LEAST_LATENESS_ON_DEVICE_US = 50.0
# Pairs of a rank's cost, as a share of the time, and the chance of noise allowed at that cost.
SURE_ENOUGH = ((0.02, 0.001), (0.10, 0.01), (0.25, 0.15))
ONE_STEP_COST = 0.15  # A window of one step shows no noise, so only this cost counts as steady.
ONE_OFF_COST, ONE_OFF_SHARE, ONE_OFF_ON_HOST_US = 0.25, 0.9, 250_000.0
SLICES_WITHOUT_STEPS = 6


class Lateness(NamedTuple):
    """A rank that stands out. Times are for the whole window."""

    rank: int
    victims: list[int]
    late_us: float  # What a rank that waited for it lost, on average.
    held_us: float  # The part of that which its own compute did not hide.
    saving_us: float  # The most that the job could gain.
    steps_late: int
    steps: int


def find_straggler(split: Split, blame: Blame, times: dict[int, RankTime]) -> Lateness | None:
    caused = sum_by(blame.cause, blame.wait, 2)
    second, top = np.argsort(caused)[-2:].tolist()
    if not caused[top] > LEAD * caused[second]:
        return None
    by_top = blame.cause == top
    suffered = sum_by(blame.waiter[by_top], blame.wait[by_top])
    victims = np.flatnonzero(suffered >= 0.25 * suffered.max()).tolist()

    # In a balanced pipeline, the first stage causes waiting but waits as much itself.
    own = times[top]
    waits = _waits_per_step([own, *(times[rank] for rank in victims)], split)
    excess = waits[1:].mean(axis=0) - waits[0]
    total = np.array([length(times[rank].wait) for rank in victims])
    late = min(float(total.mean()) - length(own.wait), float(suffered[victims].mean()))
    cost = late / median([times[rank].end - times[rank].start for rank in victims])
    on_host = bool(split.calls.on_host[blame.call[by_top]].all())
    least = LEAST_LATENESS_ON_HOST_US if on_host else LEAST_LATENESS_ON_DEVICE_US
    if late < least * max(len(times[top].steps), 1):
        return None

    # A profiler that started late makes its rank seem late. That counts only if it ends late too.
    lags = [own.start - times[rank].start - max(own.end - times[rank].end, 0) for rank in victims]
    began_late = max(median(lags), 0.0)
    cost_within = cost * (1 - began_late / late)
    if len(excess) == 1:
        steady = cost >= ONE_STEP_COST and cost_within >= ONE_STEP_COST / 3
    else:
        # Any of the ranks could have come last by chance, which multiplies the chance of noise.
        chance = _chance_of_noise(waits) * len(waits) / 2
        steady = any(cost >= least and chance <= most for least, most in SURE_ENOUGH)
    one_off = (
        cost_within >= ONE_OFF_COST
        and caused[top] >= ONE_OFF_SHARE * caused.sum()
        and (not on_host or late - began_late >= ONE_OFF_ON_HOST_US)
    )
    if not (steady or one_off):
        return None
    # The job can get no faster than its busiest other rank.
    exposed = [length(times[rank].comm) - length(times[rank].busy_in_comm) for rank in victims]
    saving = min(float(total.min()), float(suffered.max()), *exposed)
    held = min(late, sum(exposed) / len(exposed))
    steps_late = int((excess > 0.25 * excess.mean()).sum())
    return Lateness(top, victims, late, held, saving, steps_late, len(excess))


def _waits_per_step(times: list[RankTime], split: Split) -> Floats:
    """A row for each rank. Without step markers, slices with equally many collectives stand in."""
    shared = sorted(set.intersection(*(set(time.steps) for time in times)))
    if shared:
        rows = []
        for time in times:
            in_step = covered(time.wait, time.step_starts, time.step_ends).tolist()
            by_number = dict(zip(time.steps, in_step, strict=True))
            rows.append([by_number[step] for step in shared])
        return _without_losses(np.array(rows), shared, times, split)
    ends = np.sort(split.calls.end[times[0].matched])
    parts = np.array_split(ends, min(len(ends), SLICES_WITHOUT_STEPS))
    edges = np.array([-np.inf, *(part[-1] for part in parts[:-1]), np.inf])
    return np.array([covered(time.wait, edges[:-1], edges[1:]) for time in times])


def _without_losses(waits: Floats, steps: list[int], times: list[RankTime], split: Split) -> Floats:
    """A lost event hides a wait, which would pass for noise."""
    matched = [Counter(split.calls.step[time.matched].tolist()) for time in times]
    counts = np.array([[each[step] for step in steps] for each in matched])
    shares = counts / np.maximum(counts.max(axis=1, keepdims=True), 1)
    whole = shares == shares.max(axis=0)
    usable = np.flatnonzero(whole[0] & whole[1:].any(axis=0))
    if len(usable) < 2:
        return waits
    for step in usable:
        waits[~whole[:, step], step] = median(waits[1:, step][whole[1:, step]])
    return waits[:, usable]


def _chance_of_noise(waits: Floats) -> float:
    """Student's test that the first row's mean differs from the others', step effects removed."""
    ranks, steps = waits.shape
    residuals = waits - waits.mean(axis=0) - waits.mean(axis=1, keepdims=True) + waits.mean()
    freedom = (ranks - 1) * (steps - 1)
    error = math.sqrt((residuals**2).sum() / freedom * ranks / (ranks - 1) / steps)
    difference = float(waits[1:].mean() - waits[0].mean())
    if difference <= 0:
        return 1.0
    from mpmath import betainc  # It imports in a seventh of the time of scipy.special.

    freedom = min(freedom, 100)  # Beyond this the result hardly falls, and takes long to compute.
    noise = freedom * error**2
    return float(betainc(freedom / 2, 0.5, 0, noise / (noise + difference**2), regularized=True))
