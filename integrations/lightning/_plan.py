"""Reads a Trainer's plan and place. All knowledge of Lightning's loop counters is here."""

import math
from typing import Any

from ...runtime.progress.plan import LoopPosition, Plan, steps_for_updates
from .._lengths import length_of


def position_of(trainer: Any) -> LoopPosition:
    """Where training stands when it, or an epoch, is about to begin."""
    loop = trainer.fit_loop.epoch_loop
    batches = loop.batch_progress
    # Otherwise the counter still holds the length of the epoch before.
    continues = loop.restarting and not (
        getattr(loop, "restarted_on_train_batch_end", False)
        and batches.current.processed >= trainer.num_training_batches
    )
    epoch_step = batches.current.processed if continues else 0
    return LoopPosition(batches.total.processed, trainer.current_epoch, epoch_step)


def batches_into_epoch(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.processed)


def was_cut_short(trainer: Any) -> bool:
    """Whether a limit, and not the loader, has ended the epoch."""
    if trainer.fit_loop.epoch_loop.batch_progress.is_last_batch:
        return False
    return bool(trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step)


def epoch_steps(trainer: Any) -> int | None:
    return _batches(trainer.num_training_batches, trainer.limit_train_batches)


def fit_plan(
    trainer: Any, step: int, epoch_step: int | None, length: int | None, updates_per_batch: float
) -> Plan:
    """The plan as it looks after `step` batches, `epoch_step` of them in an epoch of `length`."""
    if epoch_step is None:
        epoch_step = batches_into_epoch(trainer)
    max_steps = None
    if trainer.max_steps >= 0:
        updates = trainer.max_steps - trainer.global_step
        if trainer.lightning_module.automatic_optimization:
            # Lightning steps on an epoch's last batch only if it knows that it is the last.
            ends_early = length and length < trainer.num_training_batches < math.inf
            flush = not ends_early and not trainer.strategy.handles_gradient_accumulation
            accumulation = trainer.accumulate_grad_batches
            ahead = steps_for_updates(updates, accumulation, length, epoch_step, flush=flush)
        else:
            ahead = max(math.ceil(updates / updates_per_batch), 0) if updates_per_batch else None
        max_steps = None if ahead is None else step + ahead
    interval = trainer.val_check_batch
    max_seconds, spent_seconds = _time_limit(trainer)
    return Plan(
        epochs=_epoch_limit(trainer),
        epoch_steps=epoch_steps(trainer),
        max_steps=max_steps,
        max_seconds=max_seconds,
        spent_seconds=spent_seconds,
        val_steps=_validation_steps(trainer),
        val_every_epochs=trainer.check_val_every_n_epoch or (1 if interval == math.inf else None),
        val_every_steps=interval if isinstance(interval, int) else None,
        val_every_seconds=getattr(trainer, "_val_check_time_interval", None),
    )


def evaluation_steps(trainer: Any) -> int | None:
    """The batches of the validation, test or prediction that is starting."""
    return _total(_active_lengths(trainer))


def loader_phases(trainer: Any, phase: str, end: str) -> tuple[tuple[int | None, str, str], ...]:
    """Each loader gets phases of its own: one may be far slower, and its first batch starts it."""
    lengths = _active_lengths(trainer)
    names = [phase] + [f"{phase} (loader {index})" for index in range(1, len(lengths))]
    starts = [f"{phase} (start of loader {index})" for index in range(1, len(lengths))]
    last_batches = [length and length - 1 for length in lengths]
    return tuple(zip(last_batches, names, [*starts, end], strict=False))


def logging_is_due(trainer: Any) -> tuple[bool, int]:
    """At a batch's end: whether Lightning is about to log, and the batches until it next may."""
    loop, every = trainer.fit_loop.epoch_loop, trainer.log_every_n_steps
    step = loop._batches_that_stepped
    updates_to_go = -(step + 1) % every
    if updates_to_go or loop._should_accumulate():
        return False, max(updates_to_go, 1)
    return True, every


def _epoch_limit(trainer: Any) -> int | None:
    if trainer.max_epochs == -1:
        return None
    # Resumed at an epoch's end under max_steps, Lightning counts that epoch twice.
    counted = trainer.fit_loop.epoch_progress.current.processed
    return int(trainer.max_epochs - max(counted - trainer.current_epoch, 0))


def _active_lengths(trainer: Any) -> list[int | None]:
    if trainer.predicting:
        return _lengths(trainer.predict_loop, trainer.limit_predict_batches)
    limit = trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches
    return _lengths(trainer._evaluation_loop, limit)


def _total(lengths: list[int | None]) -> int | None:
    return None if None in lengths else sum(length or 0 for length in lengths)


def _batches(count: float, limit: float) -> int | None:
    if count != math.inf:
        return int(count)
    return limit if isinstance(limit, int) else None


def _lengths(loop: Any, limit: float) -> list[int | None]:
    lengths = [_batches(count, limit) for count in loop.max_batches]
    mode = getattr(loop._combined_loader, "_mode", "sequential")
    if mode == "sequential" or not lengths:
        return lengths
    known = [length for length in lengths if length is not None]
    if len(known) < len(lengths):
        return [None]
    return [min(known) if mode == "min_size" else max(known)]


def _validation_steps(trainer: Any) -> int | None:
    if not trainer.enable_validation:
        return 0
    loop, limit = trainer.fit_loop.epoch_loop.val_loop, trainer.limit_val_batches
    if loop._combined_loader is not None:
        return _total(_lengths(loop, limit))
    # Lightning has not set validation up yet. Loaders that were passed to fit can be measured.
    loaders = loop._data_source.instance
    loaders = loaders if isinstance(loaders, list | tuple) else [loaders]
    if not all(hasattr(each, "dataset") and length_of(each) is not None for each in loaders):
        return None
    lengths = [_share_of_this_rank(trainer, loader) for loader in loaders]
    return sum(min(n, limit) if isinstance(limit, int) else int(n * limit) for n in lengths)


def _share_of_this_rank(trainer: Any, loader: Any) -> int:
    is_split = hasattr(getattr(loader, "sampler", None), "num_replicas")
    if is_split or not trainer._accelerator_connector.use_distributed_sampler:
        return len(loader)
    return math.ceil(len(loader) / int(trainer.world_size))


def _time_limit(trainer: Any) -> tuple[float | None, float]:
    min_epochs, min_steps = trainer.min_epochs or 0, trainer.min_steps or 0
    if trainer.current_epoch < min_epochs or trainer.global_step < min_steps:
        return None, 0.0
    for callback in trainer.callbacks:
        is_timer = hasattr(callback, "time_remaining") and hasattr(callback, "time_elapsed")
        if is_timer and (left := callback.time_remaining()) is not None:
            return left, callback.time_elapsed()
    return None, 0.0
