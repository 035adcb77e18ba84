"""How many batches Keras will run. Callbacks are told only part, so the rest is read from `fit`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import keras

from ...common.frames import find_call
from ...common.log import warn_once
from ...runtime.progress.plan import LoopPosition, Plan
from .._lengths import length_of

_DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class Passes:
    """The lengths of successive passes over some data.

    With `steps` (per epoch), Keras runs whole executions, goes on where the last pass stopped,
    and ends a pass early where the data ends: 3 steps on 5 batches give 3, 2, 3, 2.
    """

    steps: int | None
    batches: int | None
    per_execution: int

    @property
    def longest(self) -> int | None:
        whole = self.steps and math.ceil(self.steps / self.per_execution) * self.per_execution
        return min(filter(None, (whole, self.batches)), default=None)

    def total(self, passes: int) -> int | None:
        longest = self.longest
        if longest is None or not self.batches:
            return longest and longest * passes
        cycles, rest = divmod(passes, math.ceil(self.batches / longest))
        return cycles * self.batches + rest * longest

    def length(self, index: int) -> int | None:
        through = self.total(index + 1)
        return through and through - (self.total(index) or 0)

    def done_after(self, index: int, batch: int) -> int:
        """The batches of pass `index` that are done after the execution that begins at `batch`."""
        length, done = self.length(index), batch + self.per_execution
        return length if length and batch < length < done else done


def passes_of(function: str, model: Any, params: Mapping[str, Any] | None) -> Passes:
    """Of the data that the calling `fit`, `evaluate` or `predict` goes through."""
    per_execution = getattr(model, "steps_per_execution", None) or 1
    called, variables, _ = find_call(function, package="keras")
    iterator: Any = variables.get("epoch_iterator")
    if hasattr(iterator, "data_adapter") and hasattr(iterator, "steps_per_epoch"):
        return Passes(iterator.steps_per_epoch, iterator.data_adapter.num_batches, per_execution)
    if called:
        warn_once("this Keras does not show its data's length, so the total is learned on the way")
    return Passes(None, (params or {}).get("steps"), per_execution)


def training_plan(
    passes: Passes, params: Mapping[str, Any] | None, first_epoch: int
) -> tuple[Plan, LoopPosition]:
    fit = find_call("fit", package="keras").variables
    epochs = fit.get("epochs") or (params or {}).get("epochs")
    plan = Plan(epochs, passes.longest, val_steps=_validation_length(fit, passes.per_execution))
    start = LoopPosition(passes.total(first_epoch) or 0, first_epoch)
    if epochs is None:
        return plan, start
    if passes.batches and passes.batches % (passes.longest or 1):
        ahead = passes.total(epochs - first_epoch) or 0
        plan = replace(plan, max_steps=start.step + ahead, uneven_epochs=True)
    frequency = fit.get("validation_freq", 1)
    if isinstance(frequency, list):
        chosen = {epoch for epoch in frequency if 0 < epoch <= epochs}
        total, before = len(chosen), sum(epoch <= first_epoch for epoch in chosen)
    else:
        total, before = epochs // frequency, first_epoch // frequency
    if plan.val_steps == 0:
        return plan, start
    return replace(plan, validations=total), start._replace(validations=before)


def _validation_length(fit: Mapping[str, Any], per_execution: int) -> int | None:
    if fit.get("validation_data") is None:
        return 0
    data = fit.get("val_x")
    first = next(iter(keras.tree.flatten(data)), None)
    batches = length_of(first)
    if batches and hasattr(first, "shape"):  # Rows, which Keras cuts into batches itself.
        steps = fit.get("validation_steps")
        size = fit.get("validation_batch_size") or fit.get("batch_size")
        size = size or (math.ceil(batches / steps) if steps else _DEFAULT_BATCH_SIZE)
        batches = math.ceil(batches / size)
    return Passes(fit.get("validation_steps"), batches, per_execution).longest
