"""How much of a job's wall time became work that it kept, over all of its attempts."""

import math
from collections import defaultdict
from collections.abc import Sequence

from ...common.formatting import duration, percent
from ...formats import job
from ...formats.job import Attempt
from ...formats.progress import Goodput

_IN_STEPS = (job.WORK, job.DATA, job.WAITING)
_LEAST_SHARE_SHOWN = 0.005


def goodput_of(attempts: Sequence[Attempt]) -> Goodput:
    seconds: defaultdict[str, float] = defaultdict(float)
    between, lost = 0.0, redone_steps(attempts)
    for index, attempt in enumerate(attempts):
        redone = lost[index] / max(attempt.last_step - attempt.first_step, 1)
        for part, spent in attempt.seconds.items():
            wasted = spent * redone * (part in _IN_STEPS)
            seconds[job.RESTARTS if index and part == job.START_UP else part] += spent - wasted
            seconds[job.REDONE] += wasted
        if index:
            # A process may be started before the one that it replaces has ended.
            gap = attempt.began - attempts[index - 1].ended
            seconds[job.RESTARTS] += max(gap, -attempt.seconds.get(job.START_UP, 0.0))
            between += max(gap, 0.0)
    wall = sum(seconds.values())
    every = _checkpoint_interval(attempts, sum(map(bool, lost)))
    step = _step_seconds(attempts)
    largest_first = sorted(seconds.items(), key=lambda item: -item[1])
    return Goodput(
        attempts=len(attempts),
        share=seconds[job.WORK] / wall if wall > 0 else 0.0,
        wall_seconds=round(wall, 3),
        seconds={part: round(spent, 3) for part, spent in largest_first if spent > 0},
        between_attempts_seconds=round(between, 3),
        redone_steps=sum(lost),
        checkpoint_every_seconds=every,
        checkpoint_every_steps=max(round(every / step), 1) if every and step else None,
    )


def redone_steps(attempts: Sequence[Attempt]) -> list[int]:
    """For each attempt, its steps that lie beyond where any later one resumed."""
    lost, resumed_at = [], math.inf
    for attempt in reversed(attempts):
        kept_until = max(min(attempt.last_step, resumed_at), attempt.first_step)
        lost.append(max(int(attempt.last_step - kept_until), 0))
        resumed_at = min(resumed_at, attempt.first_step)
    return lost[::-1]


def job_line(goodput: Goodput) -> str:
    advice = checkpoint_advice(goodput)
    return f"JOB: {goodput_summary(goodput)}" + (f". {advice}" if advice else "")


def goodput_summary(goodput: Goodput) -> str:
    wall = goodput.wall_seconds
    losses = ", ".join(
        f"{part} {spent / wall:.0%}"
        for part, spent in goodput.seconds.items()
        if part != job.WORK and spent > wall * _LEAST_SHARE_SHOWN > 0
    )
    attempts = "1 attempt" if goodput.attempts == 1 else f"{goodput.attempts} attempts"
    kept = f"kept {duration(goodput.seconds.get(job.WORK, 0.0))} of work in {duration(wall)}"
    return f"{attempts}, goodput {goodput.share:.0%}: " + "; ".join(filter(None, (losses, kept)))


def checkpoint_advice(goodput: Goodput) -> str | None:
    every, steps = goodput.checkpoint_every_seconds, goodput.checkpoint_every_steps
    if every is not None:
        in_steps = "" if steps is None else f" ({steps:,} step{'s' * (steps > 1)})"
        return f"A checkpoint every {duration(every)}{in_steps} would lose least"
    if redone := goodput.seconds.get(job.REDONE):
        share = percent(100 * redone / goodput.wall_seconds)
        return f"No checkpoint was timed, and resuming from one could save up to {share}"
    return None


def _checkpoint_interval(attempts: Sequence[Attempt], failures: int) -> float | None:
    """Young's optimum. An attempt that saved as it ended has lost nothing, and is no failure."""
    written = sum(attempt.checkpoints for attempt in attempts)
    if not (failures and written):
        return None
    cost = _total(attempts, job.CHECKPOINTS) / written
    training = sum(sum(each.seconds.values()) for each in attempts) - _total(attempts, job.START_UP)
    return round(max(math.sqrt(2 * cost * training / failures), _step_seconds(attempts)), 3)


def _step_seconds(attempts: Sequence[Attempt]) -> float:
    steps = sum(attempt.last_step - attempt.first_step for attempt in attempts)
    return _total(attempts, *_IN_STEPS) / steps if steps > 0 else 0.0


def _total(attempts: Sequence[Attempt], *parts: str) -> float:
    return sum(attempt.seconds.get(part, 0.0) for attempt in attempts for part in parts)
