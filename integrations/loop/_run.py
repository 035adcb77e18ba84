"""Turns the iteration of wrapped loaders into LoopEvents."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast, overload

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
from ._sources import TrackedIterator, TrackedLoader, TrackedSource

_Batch = TypeVar("_Batch")
_Source = TypeVar("_Source")


def track(
    *callbacks: BaseMonitor | ScheduledProfiler,
    model: Any = None,
    epochs: int | None = None,
    steps: int | None = None,
    accumulate: int = 1,
    start_epoch: int = 0,
    start_step: int | None = None,
    stage: str = "fit",
    root: str | os.PathLike[str] | None = None,
) -> TrackedRun:
    """A context manager for one run. Wrap its loaders in `.train()` and `.evaluate()`.

    Args:
        callbacks: At most one TimeMonitor, and any profilers. By default `TimeMonitor()`.
        model: The torch module that is called, or a list or dict of them. It gives the forward
            phase, and so the productive share.
        epochs, steps: The run's length, in passes over the loader or in steps. They stop nothing.
        accumulate: The batches of one optimizer step. Steps are then optimizer steps.
        start_epoch, start_step: The epochs and steps that were done before a resume.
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
    return TrackedRun(
        # The monitor comes first, so that the log ends with a profiler's verdict.
        [*monitors, *(each for each in callbacks if isinstance(each, ScheduledProfiler))],
        _modules_of(model),
        whole_number("accumulate", accumulate, least=1),
        Plan(epochs=_optional_count("epochs", epochs), max_steps=_optional_count("steps", steps)),
        whole_number("start_epoch", start_epoch),
        _optional_count("start_step", start_step),
        one_of("stage", stage, ("fit", "validate", "test", "predict")),
        optional_folder("root", root),
    )


def _is_iterable(source: object) -> bool:
    return hasattr(source, "__iter__") or hasattr(source, "__getitem__")


def _modules_of(model: Any) -> list[Any]:
    if isinstance(model, Mapping):
        model = list(model.values())
    modules = [] if model is None else list(model) if isinstance(model, list | tuple) else [model]
    for module in modules:
        if not hasattr(module, "register_forward_hook"):
            raise TypeError(f"model must be a torch.nn.Module, several or None, not {module!r}")
    return modules


def _optional_count(name: str, value: object) -> int | None:
    return None if value is None else whole_number(name, value)


@dataclass(eq=False, repr=False)
class TrackedRun:
    """What `track` returns."""

    _callbacks: list[LoopEvents]
    _models: list[Any]
    _accumulate: int
    _plan: Plan
    _epoch: int
    _start_step: int | None
    _stage: str
    _root: str | None
    _step: int = 0
    _evaluated: int = 0
    _last_validated: LoopPosition | None = None  # At first, where training began.
    _current_pass: object = None
    _stream: TrackedIterator[Any] | None = None
    _is_whole_pass: bool = True  # The first after a resume may be the rest of an epoch.
    _in_batch: bool = False
    _was_entered: bool = False
    _thread: int | None = None
    _evaluations: int = 0  # under way
    _turns: int = 0  # of the training loop, in this step
    _fetched: int = 0  # through `data`, in this step

    def __enter__(self) -> TrackedRun:
        if self._was_entered:
            raise RuntimeError("a tracked run can be entered once: call track() again")
        self._was_entered, self._thread = True, threading.get_ident()
        parameters = (parameter for model in self._models for parameter in model.parameters())
        device = getattr(next(parameters, None), "device", None)
        setup = RunSetup(device=device, model=self._models or None, mark_phases=True)
        loop = Loop(owner=self, framework="a loop", stage=self._stage, root=self._root)
        for each in self._callbacks:
            each.begin_run(loop, setup)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
        if not failed:
            self._end_epoch()
        callbacks, self._callbacks, self._models = self._callbacks, [], []
        self._stream = None
        for each in callbacks:
            each.end_training()
        for each in callbacks:
            each.end_run("failed" if failed else "finished")

    @overload
    def train(self, loader: Iterator[_Batch]) -> Iterator[_Batch]: ...

    @overload
    def train(self, loader: Iterable[_Batch]) -> Iterable[_Batch]: ...

    def train(self, loader: Iterable[_Batch]) -> Iterable[_Batch]:
        """Each pass over the result is an epoch, and each turn of its loop a step or a batch."""
        if self._stage != "fit":
            raise ValueError(f"train() needs stage='fit', not {self._stage!r}: use evaluate()")
        if not isinstance(loader, Iterator):
            return self._wrap(loader, self._train)
        self._check_entered()
        if self._stream is None or self._stream._source is not loader:
            self._stream = TrackedIterator(loader, self._train)
        return self._stream  # The same, for a loop that calls `next(run.train(stream))`.

    def evaluate(self, loader: Iterable[_Batch]) -> Iterable[_Batch]:
        """Each pass over the result is a validation, between epochs or inside a step."""
        return self._wrap(loader, self._evaluate)

    def data(self, source: _Source) -> _Source:
        """An iterator, a loader or a function whose batches are fetched inside a step."""
        self._check_entered()
        if not (callable(source) or _is_iterable(source) or hasattr(source, "__next__")):
            raise TypeError(f"data takes an iterator, a loader or a function, not {source!r}")
        return cast(_Source, TrackedSource(source, self._fetch))

    def checkpoint(self) -> AbstractContextManager[None]:
        """Time a write apart from the steps, so that a long one is no stall."""
        return open_section(Section(phases.CHECKPOINT))

    def figures(self) -> dict[str, float]:
        """Step time, phases, percentage and ETA for a logger. Empty except on rank 0."""
        return self._callbacks[0].figures() if self._callbacks else {}

    def _wrap(
        self, loader: Iterable[_Batch], walk: Callable[[Iterable[_Batch]], Iterator[_Batch]]
    ) -> Iterable[_Batch]:
        self._check_entered()
        if not _is_iterable(loader):
            raise TypeError(f"loader must be an iterable of batches, not {loader!r}")
        return TrackedLoader(loader, walk)

    def _check_entered(self) -> None:
        if not self._was_entered:
            raise RuntimeError("a tracked run must be entered: `with track(...) as run:`")

    def _fetch(self, fetch: Callable[[], _Batch], is_batch: bool) -> _Batch:
        in_step = self._in_batch and self._current_pass is not _LEFT and not self._evaluations
        if not in_step or threading.get_ident() != self._thread:
            return fetch()
        for each in self._callbacks:  # Inside a section, the time stays that section's.
            each.begin_fetch(only_after=phases.OTHER)
            each.begin_fetch(only_after=phases.FORWARD)
        try:
            batch = fetch()
        finally:
            for each in self._callbacks:
                each.enter(phases.OTHER)
        self._fetched += is_batch
        if is_batch:
            self._count_work(batch)
        return batch

    def _count_work(self, batch: object) -> None:
        for each in self._callbacks:
            each.count_work(batch)

    def _train(self, loader: Iterable[_Batch]) -> Iterator[_Batch]:
        self._end_epoch()
        length = length_of(loader)
        if isinstance(loader, range) and self._plan.max_steps in (length, loader.stop):
            self._accumulate = 1  # The loop counts the steps itself.
        self._begin_epoch(length and math.ceil(length / self._accumulate))
        this_pass = self._current_pass = object()
        try:
            for batch in loader:
                self._in_batch = True
                for each in self._callbacks:
                    each.enter(phases.OTHER)  # Until the model's hooks know better.
                fetched, is_a_number = self._fetched, isinstance(batch, int)
                if not is_a_number:
                    self._count_work(batch)
                yield batch
                if is_a_number and self._fetched == fetched:  # It is all that `work` can go by.
                    self._count_work(batch)
                self._end_turn(length)
        except GeneratorExit:
            # A `break` and an exception look alike here, so the step is counted by what follows.
            if self._current_pass is this_pass:
                self._current_pass = _LEFT
                for each in self._callbacks:
                    each.enter(phases.EPOCH_END)
            raise
        if self._current_pass is this_pass:
            self._end_epoch()

    def _end_turn(self, length: int | None) -> None:
        self._turns += 1
        if self._turns == 1 < self._accumulate <= self._fetched:  # One turn took a step's batches.
            self._accumulate, self._plan = 1, replace(self._plan, epoch_steps=length)
            for each in self._callbacks:
                each.set_plan(self._plan)
        if self._turns >= self._accumulate:
            self._end_batch(phases.DATA)
        else:
            for each in self._callbacks:
                each.enter(phases.DATA)

    def _begin_epoch(self, length: int | None) -> None:
        self._plan = replace(self._plan, epoch_steps=length)
        done, self._is_whole_pass = 0, True
        if self._last_validated is None:
            epoch_began = self._epoch * (length or 0)
            self._step = epoch_began if self._start_step is None else self._start_step
            is_all_the_rest = self._step + (length or 0) == self._plan.max_steps
            if 0 < self._step - epoch_began < (length or 0) and not is_all_the_rest:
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
        self._in_batch, self._turns, self._fetched = False, 0, 0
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
        self._evaluations += 1
        try:
            for batch in loader:
                try:
                    yield batch
                finally:
                    self._evaluated += 1
                    for each in self._callbacks:
                        each.end_eval_batch()
        finally:
            self._evaluations -= 1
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
