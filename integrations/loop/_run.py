"""Turns the iteration of wrapped loaders into LoopEvents."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from ...callbacks.loop_events import LoopEvents, RunSetup
from ...callbacks.monitor.base import BaseMonitor
from ...callbacks.monitor.time_monitor import TimeMonitor
from ...callbacks.profiler.scheduled_profiler import ScheduledProfiler
from ...common.arguments import one_of, optional_folder, whole_number
from ...runtime.progress.plan import LoopPosition, Plan
from ...runtime.run.loop import Loop
from ...runtime.run.sections import open_section
from ...runtime.steps import phases
from ...runtime.steps.timeline import Section
from .._lengths import length_of

_Batch = TypeVar("_Batch")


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
        # The monitor comes first, so that the log ends with a profiler's verdict.
        [*monitors, *(each for each in callbacks if isinstance(each, ScheduledProfiler))],
        model,
        Plan(epochs=_optional_count("epochs", epochs), max_steps=_optional_count("steps", steps)),
        whole_number("start_epoch", start_epoch),
        _optional_count("start_step", start_step),
        one_of("stage", stage, ("fit", "validate", "test", "predict")),
        optional_folder("root", root),
    )


def _optional_count(name: str, value: object) -> int | None:
    return None if value is None else whole_number(name, value)


@dataclass(eq=False, repr=False)
class TrackedRun:
    """What `track` returns."""

    _callbacks: list[LoopEvents]
    _model: Any
    _plan: Plan
    _epoch: int
    _start_step: int | None
    _stage: str
    _root: str | None
    _step: int = 0
    _evaluated: int = 0
    _last_validated: LoopPosition | None = None  # At first, where training began.
    _current_pass: object = None
    _is_whole_pass: bool = True  # The first after a resume may be the rest of an epoch.
    _in_batch: bool = False
    _was_entered: bool = False

    def __enter__(self) -> TrackedRun:
        if self._was_entered:
            raise RuntimeError("a tracked run can be entered once: call track() again")
        self._was_entered = True
        parameter = None if self._model is None else next(self._model.parameters(), None)
        device = getattr(parameter, "device", None)
        loop = Loop(owner=self, framework="a loop", stage=self._stage, root=self._root)
        for each in self._callbacks:
            each.begin_run(loop, RunSetup(device=device, model=self._model, mark_phases=True))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
        if not failed:
            self._end_epoch()
        callbacks, self._callbacks, self._model = self._callbacks, [], None
        for each in callbacks:
            each.end_training()
        for each in callbacks:
            each.end_run("failed" if failed else "finished")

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
        return self._callbacks[0].figures() if self._callbacks else {}

    def _wrap(
        self, loader: Iterable[_Batch], walk: Callable[[Iterable[_Batch]], Iterator[_Batch]]
    ) -> Iterable[_Batch]:
        if not self._was_entered:
            raise RuntimeError("a tracked run must be entered: `with track(...) as run:`")
        if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
            raise TypeError(f"loader must be an iterable of batches, not {loader!r}")
        return _TrackedLoader(loader, walk)

    def _train(self, loader: Iterable[_Batch]) -> Iterator[_Batch]:
        self._begin_epoch(length_of(loader))
        this_pass = self._current_pass = object()
        try:
            for batch in loader:
                self._in_batch = True
                for each in self._callbacks:
                    each.enter(phases.OTHER)  # Until the model's hooks know better.
                yield batch
                self._end_batch(phases.DATA)
        except GeneratorExit:
            # A `break` and an exception look alike here, so the step is counted by what follows.
            if self._current_pass is this_pass:
                self._current_pass = _LEFT
                for each in self._callbacks:
                    each.enter(phases.EPOCH_END)
            raise
        if self._current_pass is this_pass:
            self._end_epoch()

    def _begin_epoch(self, length: int | None) -> None:
        self._end_epoch()
        self._plan = replace(self._plan, epoch_steps=length)
        done, self._is_whole_pass = 0, True
        if self._last_validated is None:
            epoch_began = self._epoch * (length or 0)
            self._step = epoch_began if self._start_step is None else self._start_step
            if 0 < self._step - epoch_began < (length or 0):
                done = self._step - epoch_began
            self._is_whole_pass = self._step == epoch_began
            self._last_validated = LoopPosition(self._step, self._epoch, done)
            for each in self._callbacks:
                each.begin_training(self._last_validated)
        for each in self._callbacks:
            each.set_plan(self._plan)
            each.begin_epoch(self._epoch, done)
            each.begin_fetch()

    def _end_batch(self, then: str) -> None:
        self._in_batch = False
        self._step += 1
        for each in self._callbacks:
            each.end_batch(1, then)

    def _end_epoch(self) -> None:
        if self._current_pass is not None:
            if self._in_batch:
                self._end_batch(phases.EPOCH_END)
            self._current_pass = None
            self._epoch += 1
            for each in self._callbacks:
                each.end_epoch(self._is_whole_pass)

    def _evaluate(self, loader: Iterable[_Batch]) -> Iterator[_Batch]:
        if self._current_pass is _LEFT:
            self._end_epoch()
        replanned = self._plan_evaluation(length_of(loader))
        for each in self._callbacks:
            if replanned:
                each.set_plan(self._plan)
            each.begin_validation()
        try:
            for batch in loader:
                try:
                    yield batch
                finally:
                    self._evaluated += 1
                    for each in self._callbacks:
                        each.end_eval_batch()
        finally:
            in_step = self._in_batch and self._current_pass is not _LEFT
            for each in self._callbacks:
                each.end_validation()
                each.enter(phases.OTHER if in_step else phases.EPOCH_END)

    def _plan_evaluation(self, length: int | None) -> bool:
        """A loop does not say when it will validate, so the last interval is taken to repeat."""
        if self._stage != "fit":
            total = None if length is None else self._evaluated + length
            self._plan = replace(self._plan, test_steps=total)
            return True
        last = self._last_validated
        if last is None or self._step == last.step:
            return False
        self._last_validated = LoopPosition(self._step, self._epoch)
        self._plan = replace(
            self._plan,
            val_steps=length,
            val_every_epochs=None if self._in_batch else max(self._epoch - last.epoch, 1),
            val_every_steps=self._step - last.step if self._in_batch else None,
        )
        return True


_LEFT = object()


@dataclass(eq=False)
class _TrackedLoader(Generic[_Batch]):
    """Has its loader's length and attributes, for progress bars and `sampler.set_epoch`."""

    _loader: Any
    _walk: Callable[[Iterable[_Batch]], Iterator[_Batch]]

    def __iter__(self) -> Iterator[_Batch]:
        return self._walk(self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)
