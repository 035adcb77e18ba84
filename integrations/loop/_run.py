"""Turns the iteration of wrapped loaders into the calls of monitors and profilers."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Generic, TypeVar

from ...callbacks.monitor.base import BaseMonitor
from ...callbacks.monitor.time_monitor import TimeMonitor
from ...callbacks.profiler.scheduled_profiler import ScheduledProfiler
from ...common.arguments import one_of, optional_folder, whole_number
from ...runtime.progress.plan import LoopPosition, Plan
from ...runtime.run.sections import open_section
from ...runtime.steps import phases
from ...runtime.steps.timeline import Section
from .._lengths import length_of
from ..sinks import sinks_from_environment

_Batch = TypeVar("_Batch")
_FRAMEWORK = "a loop"


def track(
    *callbacks: BaseMonitor | ScheduledProfiler,
    model: Any = None,
    epochs: int | None = None,
    steps: int | None = None,
    start_epoch: int = 0,
    start_step: int | None = None,
    stage: str = "fit",
    root: str | os.PathLike[str] | None = None,
) -> TrackedRun:
    """A context manager for one run. Wrap its loaders in `.train()` and `.evaluate()`.

    Args:
        callbacks: At most one TimeMonitor, and any profilers. By default `TimeMonitor()`.
        model: The torch module that is called, with its DDP or Fabric wrapper. It gives the
            forward, backward and optimizer phases.
        epochs, steps: The run's length, in passes over the loader or in batches. They stop nothing.
        start_epoch, start_step: The epochs and batches that were done before a resume.
        stage: "fit", or "validate", "test" or "predict" for a run that does not train.
        root: The folder under which the default run folder is made.
    """
    for callback in callbacks:
        if not isinstance(callback, BaseMonitor | ScheduledProfiler):
            raise TypeError(
                f"track takes a TimeMonitor and profilers, not {callback!r}; "
                "a model goes in model=, and a loader in run.train()"
            )
    monitors = [each for each in callbacks or [TimeMonitor()] if isinstance(each, BaseMonitor)]
    if len(monitors) > 1:
        raise ValueError(f"track takes at most one TimeMonitor, not {len(monitors)}")
    if model is not None and not hasattr(model, "register_forward_hook"):
        raise TypeError(f"model must be a torch.nn.Module or None, not {model!r}")
    return TrackedRun(
        monitors[0] if monitors else None,
        [each for each in callbacks if isinstance(each, ScheduledProfiler)],
        model,
        Plan(epochs=_optional_count("epochs", epochs), max_steps=_optional_count("steps", steps)),
        whole_number("start_epoch", start_epoch),
        _optional_count("start_step", start_step),
        one_of("stage", stage, ("fit", "validate", "test", "predict")),
        optional_folder("root", root),
    )


def _optional_count(name: str, value: object) -> int | None:
    return None if value is None else whole_number(name, value)


class TrackedRun:
    """What `track` returns."""

    def __init__(
        self,
        monitor: BaseMonitor | None,
        profilers: list[ScheduledProfiler],
        model: Any,
        plan: Plan,
        start_epoch: int,
        start_step: int | None,
        stage: str,
        root: str | None,
    ) -> None:
        self._is_monitored = monitor is not None
        self._monitor = monitor or BaseMonitor()  # One whose run never begins does nothing.
        self._profilers, self._model, self._stage, self._root = profilers, model, stage, root
        self._plan = replace(plan, val_steps=self._monitor.num_val_steps)
        self._epoch, self._start_step = start_epoch, start_step
        self._step = start_step or 0
        self._last_validated: LoopPosition | None = None
        self._has_trained = self._in_batch = self._was_entered = False
        self._is_whole_pass = True  # The first after a resume may be the rest of an epoch.
        self._current_pass: object = None

    def __enter__(self) -> TrackedRun:
        if self._was_entered:
            raise RuntimeError("a tracked run can be entered once: call track() again")
        self._was_entered = True
        if self._is_monitored:
            parameter = None if self._model is None else next(self._model.parameters(), None)
            self._monitor.begin_run(
                None,
                framework=_FRAMEWORK,
                stage=self._stage,
                root=self._root,
                device=getattr(parameter, "device", None),
                model=self._model,
                mark_phases=True,
                sinks=sinks_from_environment(self._monitor.sinks),
            )
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
        if not failed:
            self._end_epoch()
        profilers, self._profilers, self._model = self._profilers, [], None
        for profiler in profilers:
            profiler.stop_recording()
        self._monitor.end_run("failed" if failed else "finished")
        for profiler in profilers:
            profiler.end_run(failed)

    def train(self, loader: Iterable[_Batch]) -> Iterable[_Batch]:
        """Each pass over the result is an epoch, and each turn of its loop a step."""
        if self._stage != "fit":
            raise ValueError(f"train() needs stage='fit', not {self._stage!r}: use evaluate()")
        return self._wrap(loader, self._train)

    def evaluate(self, loader: Iterable[_Batch]) -> Iterable[_Batch]:
        """Each pass over the result is a validation, between epochs or inside a step."""
        return self._wrap(loader, self._evaluate)

    def checkpoint(self) -> AbstractContextManager[None]:
        """Time a write apart from the steps, so that a long one is no stall."""
        return open_section(Section(phases.CHECKPOINT))

    def figures(self) -> dict[str, float]:
        """Step time, phases, percentage and ETA for a logger. Empty except on rank 0."""
        return self._monitor.figures()

    def _wrap(
        self, loader: Iterable[_Batch], walk: Callable[[Iterable[_Batch]], Iterator[_Batch]]
    ) -> Iterable[_Batch]:
        if not self._was_entered:
            raise RuntimeError("a tracked run must be entered: `with track(...) as run:`")
        if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
            raise TypeError(f"loader must be an iterable of batches, not {loader!r}")
        return _Wrapped(loader, walk)

    def _train(self, loader: Iterable[_Batch]) -> Iterator[_Batch]:
        self._begin_epoch(length_of(loader))
        this_pass = self._current_pass = object()
        enter = self._monitor.enter
        try:
            for batch in loader:
                self._in_batch = True
                enter(phases.OTHER)  # Until the model's hooks know better.
                yield batch
                self._end_batch(phases.DATA)
        except GeneratorExit:
            # A `break` and an exception look alike here, so the step is counted by what follows.
            if self._current_pass is this_pass:
                self._current_pass = _LEFT
                enter(phases.EPOCH_END)
            raise
        if self._current_pass is this_pass:
            self._end_epoch()

    def _begin_epoch(self, length: int | None) -> None:
        self._end_epoch()
        self._plan, start = replace(self._plan, epoch_steps=length), None
        done, self._is_whole_pass = 0, True
        if not self._has_trained:
            self._has_trained = True
            if self._start_step is None:
                self._step = self._epoch * (length or 0)
            if length and 0 < self._step - self._epoch * length < length:
                done = self._step - self._epoch * length
            self._is_whole_pass = self._step == self._epoch * (length or 0)
            start = self._last_validated = LoopPosition(self._step, self._epoch, done)
            for profiler in self._profilers:
                profiler.begin_run(framework=_FRAMEWORK, root=self._root, step=self._step)
        self._leave_out(False)
        self._monitor.set_plan(self._plan, start)
        self._monitor.begin_epoch(self._epoch, done)
        self._monitor.begin_fetch()

    def _end_batch(self, then: str) -> None:
        self._in_batch = False
        self._step += 1
        self._monitor.end_batch(1, then)
        for profiler in self._profilers:
            profiler.mark_step(self._step)

    def _end_epoch(self) -> None:
        if self._current_pass is not None:
            if self._in_batch:
                self._end_batch(phases.EPOCH_END)
            self._current_pass = None
            self._epoch += 1
            self._monitor.end_epoch(self._is_whole_pass)
            self._leave_out(True)  # Until the next epoch.

    def _evaluate(self, loader: Iterable[_Batch]) -> Iterator[_Batch]:
        if self._current_pass is _LEFT:
            self._end_epoch()
        self._plan_evaluation(length_of(loader))
        self._monitor.begin_validation()
        self._leave_out(True)
        try:
            for batch in loader:
                try:
                    yield batch
                finally:
                    self._monitor.end_eval_batch()
        finally:
            self._leave_out(False)
            self._monitor.end_validation()
            self._go_back()

    def _plan_evaluation(self, length: int | None) -> None:
        """A loop does not say when it will validate, so the last interval is taken to repeat."""
        plan, last = self._plan, self._last_validated
        if self._stage != "fit":
            done = self._monitor.current_step
            plan = replace(plan, test_steps=None if length is None else done + length)
        elif last is None or self._step == last.step:
            return
        elif self._in_batch:
            self._last_validated = LoopPosition(self._step, self._epoch)
            plan = replace(
                plan,
                val_steps=length,
                val_every_epochs=None,
                val_every_steps=self._step - last.step,
            )
        else:
            self._last_validated = LoopPosition(self._step, self._epoch)
            every = max(self._epoch - last.epoch, 1)
            plan = replace(plan, val_steps=length, val_every_epochs=every, val_every_steps=None)
        self._plan = plan
        self._monitor.set_plan(plan)

    def _leave_out(self, begins: bool) -> None:
        for profiler in self._profilers:
            profiler.leave_out(begins)

    def _go_back(self) -> None:
        in_step = self._in_batch and self._current_pass is not _LEFT
        self._monitor.enter(phases.OTHER if in_step else phases.EPOCH_END)


_LEFT = object()


class _Wrapped(Generic[_Batch]):
    """Has its loader's length and attributes, for progress bars and `sampler.set_epoch`."""

    def __init__(
        self, loader: Iterable[_Batch], walk: Callable[[Iterable[_Batch]], Iterator[_Batch]]
    ) -> None:
        self._loader: Any = loader
        self._walk = walk

    def __iter__(self) -> Iterator[_Batch]:
        return self._walk(self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)
