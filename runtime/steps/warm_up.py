"""What a run's first steps spent on compiling and tuning, which is no work of the model's."""

import statistics
from operator import sub

from .phases import DATA, FORWARD, OTHER, STEP_PHASES
from .timeline import Step

_DATA, _FORWARD, _OTHER = map(STEP_PHASES.index, (DATA, FORWARD, OTHER))
_FIRST_STEPS = 3  # torch.compile starts again once it has seen a second shape.
_STEPS_KEPT = 24


class WarmUp:
    def __init__(self) -> None:
        self._work: list[list[float]] = []  # By step and phase, for one batch.
        self._batches: list[int] = []

    def add_steps(self, steps: list[Step], stalled: set[int]) -> None:
        for step in steps[: _STEPS_KEPT - len(self._work)]:
            share = (step.number not in stalled) / step.batches
            work = [share * each for each in map(sub, step.phases, step.waited)]
            work[_DATA] = 0.0
            work[_OTHER] *= not step.phases[_FORWARD]  # Only unmarked work is in there.
            self._work.append(work)
            self._batches.append(step.batches)

    def seconds(self) -> dict[str, float]:
        """By phase, their excess over the steps that follow, where that is a whole step's worth."""
        first, later = self._work[:_FIRST_STEPS], self._work[_FIRST_STEPS:]
        excess = dict.fromkeys(STEP_PHASES if later else (), 0.0)
        for index, phase in enumerate(excess):
            usual = statistics.median(work[index] for work in later)
            least = usual + statistics.median(map(sum, later))
            for work, batches in zip(first, self._batches, strict=False):
                excess[phase] += (work[index] - usual) * batches * (work[index] > least)
        return excess
