"""A Hugging Face run's plan and starting place, from its arguments and state."""

import copy
import math
import sys
from collections.abc import Mapping
from typing import Any

from transformers import DefaultFlowCallback, TrainerControl

from ...runtime.progress.plan import LoopPosition, Plan
from .._lengths import length_of


def training_plan(
    args: Any, state: Any, loader: Any, eval_dataset: Any
) -> tuple[Plan, LoopPosition]:
    done, last = state.global_step, state.max_steps
    batches = length_of(loader)
    length = math.ceil(batches / args.gradient_accumulation_steps) if batches else None
    epoch, epoch_step = divmod(done, length) if length else (0, done)
    epoch_step = 0 if args.ignore_data_skip else epoch_step
    epochs = None if state.num_train_epochs == sys.maxsize else state.num_train_epochs
    ending = _flags_at_last_step(args, state)

    def count(strategy: str, every: Any, delay: float, at_last: bool) -> tuple[int | None, int]:
        """How often an event comes in the whole run, and how often it came before a resume."""
        if strategy == "steps" and every:
            too_early = max(math.ceil(delay / every) - 1, 0)
            total = max(last // every - too_early, 0) + (at_last and last % every != 0)
            return int(total), int(max(done // every - too_early, 0))
        if strategy == "epoch" and length:
            too_early = max(math.ceil(delay) - 1, 0)
            reached = min(epoch + (epoch_step + last - done) / length, epochs or math.inf)
            total = math.ceil(reached) - too_early if reached >= delay else 0
            return total, max(epoch - too_early, 0)
        return (0 if strategy in ("no", "steps") else None), 0

    validations, validated = count(
        args.eval_strategy, state.eval_steps, args.eval_delay or 0, ending.should_evaluate
    )
    checkpoints, saved = count(args.save_strategy, state.save_steps, 0, ending.should_save)
    if validations is not None:
        validations += args.eval_on_start
    plan = Plan(
        epochs=epochs,
        epoch_steps=length,
        max_steps=last,
        val_steps=0 if validations == 0 else _validation_length(args, eval_dataset),
        validations=validations,
        checkpoints=checkpoints,
    )
    return plan, LoopPosition(done, epoch, epoch_step, validated, saved)


def _flags_at_last_step(args: Any, state: Any) -> Any:
    """Versions differ in whether they evaluate and save there, so this one is asked."""
    last = copy.copy(state)
    last.global_step = state.max_steps
    return DefaultFlowCallback().on_step_end(args, last, TrainerControl())


def _validation_length(args: Any, eval_dataset: Any) -> int | None:
    datasets = eval_dataset.values() if isinstance(eval_dataset, Mapping) else [eval_dataset]
    rounded = math.floor if args.dataloader_drop_last else math.ceil
    batches = 0
    for dataset in datasets:
        if (rows := length_of(dataset)) is None:
            return None
        batches += rounded(rows / (args.eval_batch_size * args.world_size))
    return batches
