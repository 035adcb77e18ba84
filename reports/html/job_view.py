"""The whole job for the page: its attempts on one time axis, and what became of its time."""

from typing import NamedTuple

from ...formats.job import START_UP, WORK, Attempt
from ...formats.progress import Goodput
from ...runtime.progress.goodput import checkpoint_advice, redone_steps

_MOST_ROWS = 50
_LEAST_SHARE = 0.0005


class AttemptRow(NamedTuple):
    number: int
    attempt: Attempt
    ending: str
    redone_steps: int
    left: float  # as percentages of the job's time
    width: float
    start_up: float  # as a percentage of its own


class JobPart(NamedTuple):
    name: str
    seconds: float
    percent: float


class JobView:
    def __init__(self, attempts: list[Attempt], goodput: Goodput) -> None:
        self.goodput, self.advice = goodput, checkpoint_advice(goodput)
        self.began = min(attempt.began for attempt in attempts)
        self.ended = max(attempt.ended for attempt in attempts)
        self.attempts = [
            self._row(number, *each)
            for number, each in enumerate(zip(attempts, redone_steps(attempts), strict=True), 1)
        ]
        self.listed = self.attempts[-_MOST_ROWS:]
        wall, spent = goodput.wall_seconds, {WORK: 0.0, **goodput.seconds}
        # These cover more than this run's phases of the same names, so they are named apart.
        self.parts = [
            JobPart("work that was kept" if part == WORK else f"lost to {part}", each, 100 * share)
            for part, each in spent.items()
            if (share := each / (wall or 1)) >= _LEAST_SHARE or part == WORK
        ]

    def _row(self, number: int, attempt: Attempt, redone: int) -> AttemptRow:
        whole, lasted = (self.ended - self.began) or 1, attempt.ended - attempt.began
        shares = (
            (attempt.began - self.began) / whole,
            lasted / whole,
            attempt.seconds.get(START_UP, 0) / (lasted or 1),
        )
        left, width, start_up = (round(100 * share, 2) for share in shares)
        return AttemptRow(number, attempt, _ending(attempt), redone, left, width, start_up)


def _ending(attempt: Attempt) -> str:
    if attempt.ending == "interrupted" and attempt.signal:
        return f"interrupted by {attempt.signal}"
    return attempt.ending
