"""Marks for what Lightning has no hook for: fetches, reloads, checkpoint writes and waiting.

Each is an attribute set on one of the Trainer's own objects, and is removed when the run ends.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from ...common.guard import guarded
from ...common.log import warn_once
from ...runtime.steps import phases
from .._intercept import intercept

if TYPE_CHECKING:
    from ._monitor import TimeMonitor

_COLLECTIVES = ("reduce", "broadcast", "barrier", "all_gather")


def _nothing() -> None:
    pass


def _replace(undo: ExitStack, owner: Any, name: str, value: object) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(vars(owner).pop, name, None)
    setattr(owner, name, value)


def _surround(
    undo: ExitStack,
    owner: Any,
    name: str,
    before: Callable[[], object],
    after: Callable[[], object] = _nothing,
) -> None:
    def around(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before()
        result = method(*args, **kwargs)
        after()
        return result

    intercept(undo, owner, name, around)


def mark_fetches(undo: ExitStack, trainer: Any, monitor: TimeMonitor) -> bool:
    """Return whether fetches are marked. If not, all time between batches counts as data."""
    loop = trainer.fit_loop.epoch_loop
    if not hasattr(loop, "_on_before_fetch"):
        warn_once(
            "this Lightning does not announce fetches, so time between batches counts as data"
        )
        return False
    if type(trainer.profiler).__name__ == "PassThroughProfiler":
        # All that Lightning's own pair does is call its profiler.
        _replace(undo, loop, "_on_before_fetch", monitor.begin_fetch)
        _replace(undo, loop, "_on_after_fetch", _nothing)
    else:
        _surround(undo, loop, "_on_before_fetch", monitor.begin_fetch)
    if type(trainer.fit_loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher":
        # Such a training_step fetches its own batches.
        _surround(undo, loop, "_on_after_fetch", monitor.begin_batch)
    return True


def mark_pauses(undo: ExitStack, trainer: Any, monitor: TimeMonitor) -> None:
    fit_loop, val_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop

    @guarded
    def before_train_setup() -> None:
        if fit_loop._should_reload_train_dl:
            monitor.enter(phases.LOADER_RELOAD)

    @guarded
    def before_val_setup() -> None:
        if val_loop._combined_loader is None or val_loop._should_reload_val_dl:
            monitor.enter(f"{phases.LOADER_RELOAD} ({phases.VALIDATION})")

    # Validation starts its loader's workers before its first hook.
    start_validation = partial(monitor.enter, phases.VALIDATION_START)
    _surround(undo, val_loop, "setup_data", before_val_setup, start_validation)
    _surround(undo, fit_loop, "setup_data", before_train_setup)
    # The callbacks' own hook comes late, and not at all for a checkpoint of weights only.
    _surround(undo, trainer, "save_checkpoint", monitor.begin_checkpoint)


def mark_optimizer_ends(
    undo: ExitStack, trainer: Any, enter: Callable[[str], None], phase: str
) -> None:
    import torch

    is_compiling = torch.compiler.is_dynamo_compiling

    def step_has_ended(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not is_compiling():
            enter(phase)

    for optimizer in trainer.optimizers:
        if hasattr(optimizer, "_optimizer_step_post_hooks"):  # Some wrappers skip torch's setup.
            undo.callback(optimizer.register_step_post_hook(step_has_ended).remove)


def skip_hooks(undo: ExitStack, monitor: TimeMonitor, owner: type, names: Iterable[str]) -> None:
    """Lightning spends more on calling a hook than a mark costs, but passes over None.

    Hooks that a subclass of `owner` has overridden are kept.
    """
    for name in names:
        if getattr(type(monitor), name) is getattr(owner, name):
            _replace(undo, monitor, name, None)


def mark_waiting(undo: ExitStack, trainer: Any, monitor: TimeMonitor) -> None:
    """Time in Lightning's own collectives is waiting for other ranks, not this rank's work."""
    for name in _COLLECTIVES:
        _surround(undo, trainer.strategy, name, monitor.begin_wait, monitor.end_wait)
    loop = trainer.fit_loop.epoch_loop
    if hasattr(loop, "_broadcast_sigterm_tensor"):  # Older versions have no such broadcast.
        _surround(undo, loop, "_broadcast_sigterm_tensor", monitor.begin_wait, monitor.end_wait)
