"""Sorts one attempt's wall time into the parts that goodput is made of."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from ...formats import job
from ..steps import phases
from ..steps.recorder import Position, Step
from ..steps.warm_up import WarmUp

_DATA, _FORWARD, _OTHER = map(phases.STEP_PHASES.index, (phases.DATA, phases.FORWARD, phases.OTHER))
_PARTS = {
    **dict.fromkeys(
        (phases.SETUP, phases.SANITY_CHECK, phases.TRAINING_START, phases.REPLAY), job.START_UP
    ),
    phases.CHECKPOINT: job.CHECKPOINTS,
    phases.VALIDATION: job.VALIDATION,
    phases.LOADER_RELOAD: job.DATA,
}


class AttemptTime:
    def __init__(self, warm_up: WarmUp) -> None:
        self.stalls = 0
        self._warm_up = warm_up
        self._in_steps = [0.0] * len(phases.STEP_PHASES)
        self._waited = self._in_stalled_steps = self._stall_noticed = 0.0
        self._open_stall: tuple[str, float] | None = None
        self._stalled_outside_steps: defaultdict[str, float] = defaultdict(float)

    @property
    def is_stalled(self) -> bool:
        return self._open_stall is not None

    def add_steps(self, steps: list[Step], stalled: Collection[int]) -> None:
        if self._open_stall and steps[-1].ended > self._stall_noticed:
            self.end_stall(steps[-1].ended)
        if stalled:
            self._in_stalled_steps += sum(step.seconds for step in steps if step.number in stalled)
            steps = [step for step in steps if step.number not in stalled]
        # Column by column: this shares the interpreter with training.
        spent = zip(*[step.phases for step in steps], strict=True)
        waited = zip(*[step.waited for step in steps], strict=True)
        for index, (column, waits) in enumerate(zip(spent, waited, strict=True)):
            self._in_steps[index] += sum(column) - (wait := sum(waits))
            self._waited += wait

    def begin_stall(self, phase: str, since: float, now: float) -> None:
        self._stall_noticed = now
        self.stalls += self._open_stall is None
        self._open_stall = self._open_stall or (phase, since)

    def end_stall(self, now: float) -> None:
        stall, self._open_stall = self._open_stall, None
        if stall and stall[0] not in phases.STEP_PHASES:  # A step's stall is counted with the step.
            self._stalled_outside_steps[_part_of(stall[0])] += now - stall[1]

    def parts(
        self, totals: Mapping[str, float], at: Position, now: float, before: float, elapsed: float
    ) -> dict[str, float]:
        """They add up to `before` the run plus `elapsed`. `totals` has the phases that ended."""
        seconds: defaultdict[str, float] = defaultdict(float)
        for phase, part in _PARTS.items():
            seconds[part] += totals.get(phase, 0.0)
        seconds[_part_of(at.phase)] += now - at.since
        steps = self._in_steps
        # Where the model's work is not marked, all of a step but its data and waiting is work.
        seconds[job.WORK] = sum(steps) - steps[_DATA] - steps[_OTHER] * (steps[_FORWARD] > 0)
        seconds[job.WORK] -= (warm_up := sum(self._warm_up.seconds().values()))
        seconds[job.START_UP] += warm_up
        seconds[job.DATA] += steps[_DATA]
        seconds[job.WAITING], seconds[job.STALLS] = self._waited, self._in_stalled_steps
        seconds[job.OTHER] = 0.0
        seconds[job.OTHER] = max(elapsed - sum(seconds.values()), 0.0)
        stalled = self._stalled_outside_steps.copy()
        if stall := self._open_stall:
            stalled[_part_of(stall[0])] += now - stall[1]
        for part, lasted in stalled.items():
            moved = min(lasted, seconds[part])
            seconds[part] -= moved
            seconds[job.STALLS] += moved
        if not any(steps):
            seconds[job.START_UP] += seconds.pop(job.OTHER)
        seconds[job.START_UP] += before
        return {part: round(spent, 3) for part, spent in seconds.items() if spent > 0}


def _part_of(phase: str) -> str:
    name = phases.VALIDATION if phase.startswith(phases.VALIDATION) else phase.partition(" (")[0]
    return _PARTS.get(name, job.OTHER)
