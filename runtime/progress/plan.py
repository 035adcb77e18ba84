"""What a run intends to do, and how much of that lies ahead of a place in it."""

import math
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Plan:
    """A run's limits and schedule. A step is one batch. Counts include those before a resume."""

    epochs: int | None = None
    epoch_steps: int | None = None  # None: learned from the first whole epoch
    max_steps: int | None = None
    uneven_epochs: bool = False  # epoch_steps is the longest, and max_steps the sum of all
    max_seconds: float | None = None  # from the moment the plan is given
    spent_seconds: float = 0.0  # of the same time limit, before that moment
    val_steps: int | None = 0  # of one validation, over all loaders; None: learned from the first
    val_every_epochs: int | None = 1  # None: val_every_steps counts across epochs
    val_every_steps: int | None = None  # None: at an epoch's end
    val_every_seconds: float | None = None
    validations: int | None = None  # their number, where the three above can't give it
    checkpoints: int | None = None  # their number; None: go by the rate seen so far
    test_steps: int | None = 0  # a whole validate, test or predict run, or a test after training


class LoopPosition(NamedTuple):
    """Training steps done in all, the epoch under way (from 0), and the steps done in it."""

    step: int = 0
    epoch: int = 0
    epoch_step: int = 0
    validations: int = 0  # done, of those that the plan gives as a number
    checkpoints: int = 0


def steps_ahead(plan: Plan, place: LoopPosition) -> int | None:
    """Training steps from `place` to the limit that comes first, or None if none is known."""
    limits = []
    if plan.max_steps is not None:
        limits.append(plan.max_steps - place.step)
    if plan.epochs is not None and plan.epoch_steps is not None:
        limits.append((plan.epochs - place.epoch) * plan.epoch_steps - place.epoch_step)
    return max(min(limits), 0) if limits else None


def steps_beyond(plan: Plan, place: LoopPosition) -> int:
    """Training steps by which `place` lies past the limit that came first."""
    beyond = [0]
    if plan.max_steps is not None:
        beyond.append(place.step - plan.max_steps)
    if plan.epochs is not None and plan.epoch_steps is not None and place.epoch >= plan.epochs - 1:
        beyond.append((place.epoch - plan.epochs) * plan.epoch_steps + place.epoch_step)
    return max(beyond)


def validations_ahead(plan: Plan, place: LoopPosition, steps: int) -> int:
    """Scheduled validations that follow one of the `steps` training steps after `place`."""
    interval = plan.val_every_steps or plan.epoch_steps
    if plan.val_steps == 0 or plan.val_every_seconds is not None or not interval:
        return 0
    if plan.val_every_epochs is None:
        return (place.step + steps) // interval - place.step // interval
    every = plan.val_every_epochs
    length = plan.epoch_steps or place.epoch_step + steps + 1

    def until(epoch: int, epoch_step: int) -> int:
        in_this_epoch = epoch_step // interval if (epoch + 1) % every == 0 else 0
        return epoch // every * (length // interval) + in_this_epoch

    epochs, epoch_step = divmod(place.epoch_step + steps, length)
    return max(until(place.epoch + epochs, epoch_step) - until(place.epoch, place.epoch_step), 0)


def steps_for_updates(
    updates: int, accumulation: int, epoch_steps: int | None, epoch_step: int, *, flush: bool = True
) -> int | None:
    """Batches that `updates` more optimizer steps take, from `epoch_step` batches into an epoch.

    With `flush`, an epoch's last batch also steps the optimizer. None if it never steps.
    """
    if updates <= 0:
        return 0
    if epoch_steps and epoch_step >= epoch_steps:
        epoch_step = 0
    updates += epoch_step // accumulation  # Count from the start of this epoch.
    if not epoch_steps:
        return updates * accumulation - epoch_step
    per_epoch = math.ceil(epoch_steps / accumulation) if flush else epoch_steps // accumulation
    if per_epoch == 0:
        return None
    epochs, last_updates = divmod(updates - 1, per_epoch)
    return epochs * epoch_steps + min((last_updates + 1) * accumulation, epoch_steps) - epoch_step
