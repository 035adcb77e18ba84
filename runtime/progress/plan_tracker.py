"""Where a run stands in its plan. Corrects the plan by what really happens."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from .plan import LoopPosition, Plan, steps_ahead, steps_beyond, validations_ahead

_STRAY_STEPS = 1  # Many loops run `max_steps` + 1, and so does Lightning after some resumes.


@dataclass
class Length:
    """A loop's number of batches: as the framework declares it, and as it was last seen."""

    declared: int | None = None
    seen: int | None = None

    def declare(self, declared: int | None) -> None:
        if declared != self.declared:
            self.declared, self.seen = declared, None

    def expected(self, so_far: int = 0) -> int | None:
        if self.seen is None or (self.declared is not None and so_far > self.seen):
            return self.declared
        return self.seen


class RemainingWork(NamedTuple):
    """The run's counts, and the work that is left. None where it cannot be known."""

    step: int
    steps: int | None
    train_step: int
    train_steps: int | None
    epochs: int | None
    epochs_left: int = 0  # not yet begun
    validations_left: int = 0  # not yet begun
    checkpoints_left: int | None = None
    val_steps: int | None = 0
    round_left: int | None = 0  # batches of the validation or test under way


class PlanTracker:
    """A round is one pass of validation, test or prediction."""

    def __init__(self, trains: bool, steps_before: int = 0) -> None:
        self.plan: Plan | None = None
        self.start = LoopPosition()
        self.epoch_length = Length()
        self.val_length = Length()
        self.round_steps: int | None = None if trains else 0
        self.checkpoints = 0
        self._outlived_steps: int | None = None  # those planned, while the run is past them
        self._trains = trains
        self._anchor = LoopPosition()  # where this epoch began, or where the run was resumed
        self._epoch_is_over = False
        self._hears_of_epochs = False
        self._rounds = self._rounds_since_anchor = 0
        self._ended_round_steps = steps_before

    @property
    def epoch(self) -> int:
        return self._anchor.epoch

    def set_plan(self, plan: Plan) -> None:
        self.plan = plan
        self.epoch_length.declare(plan.epoch_steps)
        self.val_length.declare(plan.val_steps)

    def begin_training(self, start: LoopPosition) -> None:
        self.start = self._anchor = start

    def overrun_notice(self) -> str | None:
        if (planned := self._outlived_steps) is None:
            return None
        return (
            f"the run goes on past its planned {planned} steps, so it has no percentage and no "
            "ETA; where several batches make one step, give `track` their number as `accumulate`"
        )

    def lengths(self) -> dict[str, Any]:
        """What has been learned, as plain values for a checkpoint."""
        return {"epoch": asdict(self.epoch_length), "validation": asdict(self.val_length)}

    def restore_lengths(self, saved: Mapping[str, Any]) -> None:
        self.epoch_length, self.val_length = (
            Length(saved[name]["declared"], saved[name]["seen"]) for name in ("epoch", "validation")
        )

    def begin_epoch(self, place: LoopPosition) -> None:
        self._anchor, self._rounds_since_anchor = place, 0
        self._epoch_is_over, self._hears_of_epochs = False, True

    def end_epoch(self, train_step: int, whole: bool) -> bool:
        """Return whether the epoch was seen from its first batch to its last."""
        length = train_step - self._anchor.step
        whole = whole and length > 0 and self._anchor.epoch_step == 0 and not self._epoch_is_over
        self._epoch_is_over = True
        if whole:
            self.epoch_length.seen = length
        return whole

    def begin_round(self) -> None:
        self.round_steps = 0
        self._rounds += 1
        self._rounds_since_anchor += 1

    def end_round(self, train_step: int) -> None:
        if self.round_steps:
            if not 0 < self.start.step == train_step:  # A resume may run only the rest of a round.
                self.val_length.seen = self.round_steps
            self._ended_round_steps += self.round_steps
        self.round_steps = None

    def remaining(self, train_step: int, step_seconds: float | None) -> RemainingWork:
        in_round = self.round_steps or 0
        done = train_step + self._ended_round_steps + in_round
        if self.plan is None:
            return RemainingWork(done, None, train_step, None, None)
        if not self._trains:
            total = self.plan.test_steps
            left = None if total is None or in_round > total else total - in_round
            steps = None if left is None else done + left
            return RemainingWork(done, steps, 0, None, None, round_left=left)
        return self._training_remaining(self.plan, train_step, done, step_seconds)

    def _training_remaining(
        self, plan: Plan, train_step: int, done: int, step_seconds: float | None
    ) -> RemainingWork:
        anchor, in_round = self._anchor, self.round_steps or 0
        epoch_step = anchor.epoch_step + train_step - anchor.step
        length = self.epoch_length.expected(epoch_step)
        val_steps = self.val_length.expected(in_round)
        plan = replace(plan, epoch_steps=length, val_steps=val_steps)
        place = LoopPosition(train_step, anchor.epoch, epoch_step)
        beyond = steps_beyond(plan, place)
        self._outlived_steps = train_step - beyond if beyond > _STRAY_STEPS else None
        if length is not None and self._hears_of_epochs:
            # An epoch that is shorter or longer than expected takes nothing from the later ones.
            epoch_step = length if self._epoch_is_over else min(epoch_step, length)
        left = steps_ahead(plan, LoopPosition(train_step, anchor.epoch, epoch_step))
        rounds_before = self.start.validations
        if plan.validations is None:
            rounds_before = validations_ahead(plan, LoopPosition(), self.start.step)
        done += rounds_before * (val_steps or 0)
        if self._outlived_steps is not None:
            return RemainingWork(done, None, train_step, None, None)
        if left is None:
            return RemainingWork(done, None, train_step, None, plan.epochs)

        if plan.validations is not None:
            rounds = plan.validations - rounds_before - self._rounds
        elif plan.val_every_seconds and val_steps != 0:
            rounds = int(left * (step_seconds or 0.0) / plan.val_every_seconds)
        else:
            rounds = validations_ahead(plan, anchor, epoch_step - anchor.epoch_step + left)
            rounds -= self._rounds_since_anchor
        rounds = max(rounds, 0)
        round_left: int | None = 0
        if self.round_steps is not None:
            round_left = None if val_steps is None else max(val_steps - in_round, 0)
        steps = None
        if round_left is not None and (val_steps is not None or not rounds):
            steps = done + left + round_left + rounds * (val_steps or 0) + (plan.test_steps or 0)

        epochs, epochs_left = plan.epochs, 0
        if plan.uneven_epochs and epochs:
            epochs_left = epochs - anchor.epoch - 1
        elif length:
            epochs_left = max((epoch_step + left - 1) // length, 0)
            epochs = anchor.epoch + 1 + epochs_left if left else None
        checkpoints = plan.checkpoints
        if checkpoints is not None:
            checkpoints -= self.start.checkpoints + self.checkpoints
        return RemainingWork(
            step=done,
            steps=steps,
            train_step=train_step,
            train_steps=train_step + left,
            epochs=epochs or min(anchor.epoch + 1, plan.epochs or anchor.epoch + 1),
            epochs_left=epochs_left,
            validations_left=rounds,
            checkpoints_left=checkpoints,
            val_steps=val_steps,
            round_left=round_left,
        )
