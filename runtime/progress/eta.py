"""What steps, epoch turns, validations and checkpoints cost, and so how long the rest takes."""

from collections import deque
from collections.abc import Iterable
from statistics import median_low

from ..steps.recorder import Step
from .plan_tracker import RemainingWork
from .rolling import Pace

_ONE_OFF_FACTOR = 5.0


class Round:
    """The timing of one pass of validation, test or prediction, as it goes."""

    def __init__(self, started: float, history: int) -> None:
        self.started = self.last_batch_ended = started
        self.batches = 0
        self._first: float | None = None  # It also starts the loader and warms the model up.
        self._pace = Pace(history)
        self._longest = 0.0

    def add(self, batches: int, ended: float) -> float:
        """Note that batches have ended, and return the time of each."""
        seconds = (ended - self.last_batch_ended) / batches
        self.last_batch_ended = ended
        self.batches += batches
        if self._first is None:
            self._first = seconds
        else:
            self._pace.add(seconds)
            self._longest = max(self._longest, seconds)
        return seconds

    @property
    def batch_seconds(self) -> float | None:
        paced = self._pace.seconds
        return self._first if paced is None else paced

    def typical_seconds(self, ended: float) -> float:
        """The round's time without its one hiccup, if it had one."""
        usual = self.batch_seconds or 0.0
        hiccup = self._longest - usual if self._longest > _ONE_OFF_FACTOR * usual else 0.0
        return ended - self.started - hiccup


class EtaModel:
    def __init__(self, step_history: int, epoch_history: int) -> None:
        self.round: Round | None = None
        self.sanity_batch_seconds: float | None = None
        self.validation_seconds: float | None = None
        self._step = Pace(step_history)
        self._first_step: float | None = None
        self._epoch_turn = Pace(epoch_history)
        self._checkpoint = Pace(epoch_history)
        self._checkpoint_steps: deque[int] = deque(maxlen=epoch_history + 1)
        self._sections: deque[tuple[int, float]] = deque(maxlen=step_history + 1)

    @property
    def step_seconds(self) -> float | None:
        paced = self._step.seconds
        return self._first_step if paced is None else paced

    def add_steps(self, steps: list[Step], disturbed: bool) -> None:
        """`disturbed` steps ran under the profiler. They count only if there is nothing else."""
        if steps and self._first_step is None:
            self._first_step = steps[0].seconds / steps[0].batches
            steps = steps[1:]
        if not disturbed or self._step.seconds is None:
            add = self._step.add
            for step in steps:
                add(step.seconds / step.batches)

    def add_epoch_turn(self, gap_seconds: float, first_step: Step) -> None:
        """An epoch's first step is often slow. Its excess is a cost of the epoch, not of a step."""
        usual = self._step.seconds
        if usual is None:
            self.add_steps([first_step], disturbed=False)
        else:
            self._epoch_turn.add(gap_seconds + first_step.seconds - usual * first_step.batches)

    def add_checkpoint(self, train_step: int, seconds: float, run_start: int) -> None:
        self._checkpoint.add(seconds)
        if not self._checkpoint_steps:
            self._checkpoint_steps.append(run_start)
        self._checkpoint_steps.append(train_step)

    def add_section(self, train_step: int, seconds: float) -> None:
        if self._sections and self._sections[-1][0] == train_step:
            seconds += self._sections.pop()[1]
        self._sections.append((train_step, seconds))

    def seconds_left(self, remaining: RemainingWork, recent: Iterable[Step]) -> float | None:
        """A validation of unknown length, or a checkpoint before the first, adds nothing yet."""
        if remaining.train_steps is None:
            each = self.round.batch_seconds if self.round else None
            if each is None or remaining.steps is None:
                return None
            return each * (remaining.round_left or 0)
        if self.step_seconds is None:
            return None
        steps_left = remaining.train_steps - remaining.train_step
        seconds = steps_left * (self.step_seconds + self._section_seconds(remaining.train_step))
        seconds += remaining.epochs_left * (self._epoch_turn.seconds or 0.0)
        seconds += self._checkpoints_left(remaining, steps_left) * (self._checkpoint.seconds or 0.0)
        if remaining.val_steps:
            batches = remaining.validations_left * remaining.val_steps + (remaining.round_left or 0)
            seconds += batches * self._validation_batch_seconds(remaining.val_steps, recent)
        return max(seconds, 0.0)

    def _section_seconds(self, train_step: int) -> float:
        """What sections add to each step, once they have come more than once."""
        if len(self._sections) < 2:
            return 0.0
        steps, seconds = zip(*self._sections, strict=True)
        return float(sum(seconds[1:]) / max(steps[-1] - steps[0], train_step - steps[-1]))

    def _validation_batch_seconds(self, val_steps: int, recent: Iterable[Step]) -> float:
        if self.validation_seconds is not None:
            return self.validation_seconds / val_steps
        if self.round and self.round.batches > 1 and self.round.batch_seconds is not None:
            return self.round.batch_seconds
        if self.sanity_batch_seconds is not None:
            return self.sanity_batch_seconds
        data_and_forward = [sum(step.phases[:2]) / step.batches for step in recent]
        return median_low(data_and_forward) if data_and_forward else 0.0

    def _checkpoints_left(self, remaining: RemainingWork, steps_left: int) -> int:
        if remaining.checkpoints_left is not None:
            return max(remaining.checkpoints_left, 0)
        steps = self._checkpoint_steps
        if len(steps) < 2 or steps[-1] == steps[0]:
            return 0
        ahead_of_last = remaining.train_step - steps[-1] + steps_left
        return ahead_of_last * (len(steps) - 1) // (steps[-1] - steps[0])
