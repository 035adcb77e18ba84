"""Turns Keras's hooks into LoopEvents, for the monitor and the profilers.

There is no batch-end hook. With one, Keras would wait for the device after every step; and in a
bare `callbacks=monitor` it would come late, from a pool thread. A batch ends when the model's
step function returns instead, or at the latest when the next hook comes.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, ClassVar

import keras

from ...callbacks.loop_events import LoopEvents, RunSetup
from ...callbacks.monitor.base import BaseMonitor
from ...callbacks.profiler import dist_profiler, scheduled_profiler
from ...common.frames import find_call
from ...common.guard import guarded
from ...runtime.progress.plan import Plan
from ...runtime.run.loop import Loop
from ...runtime.run.sections import open_section
from ...runtime.steps import phases
from ...runtime.steps.timeline import Section
from .._patching import apply_patches
from ._jax_batches import batches_in
from ._patches import PATCHES
from ._plan import Passes, passes_of, training_plan

_LOGGED = [f"stepwatch/{name}_seconds" for name in ("step", *phases.STEP_PHASES)]
_RATES = ["stepwatch/samples_per_second", "stepwatch/tokens_per_second"]
_NO_PASSES = Passes(None, None, 1)


class KerasAdapter(LoopEvents, keras.callbacks.Callback):  # type: ignore[misc]
    _live: ClassVar[tuple[str, ...]] = (
        "_round_undo",
        "_plan",
        "_unfinished",
        "_fetches_in_step",
        "_after_batch",
        "_logs_figures",
        "_step_undo",
    )
    _round_undo: ExitStack | None = None
    _step_undo: ExitStack
    _plan: Plan | None = None
    _training = _round = _NO_PASSES
    _first_epoch = _pass = 0
    _batch = _unfinished = 0
    _length: int | None = None
    _fetches_in_step = False
    _logs_figures = True
    _after_batch = phases.DATA

    @guarded
    def on_train_begin(self, logs: Any = None) -> None:
        self._begin("fit", "fit")
        self._training = passes_of("fit", self._keras_model(), self.params)

    @guarded
    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._plan is None:  # Only now is the first epoch known: BackupAndRestore moves it.
            self._first_epoch = epoch
            self._plan, start = training_plan(self._training, self.params, epoch)
            self.begin_training(start)
            self.set_plan(self._plan)
            if self.undo and (model := self._keras_model()) is not None:
                self._mark_what_has_no_hook(self.undo, model)
        self._pass = epoch - self._first_epoch
        self._length = self._training.length(self._pass)
        self.begin_epoch(epoch)
        self.begin_fetch()

    @guarded
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._begin_batches(self._training, self._pass, batch)
        if self._fetches_in_step:
            self.stay_in(phases.DATA)
        else:
            self.enter(phases.OTHER)  # Until the model's hooks know better.

    @guarded
    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._end_batches()
        self.end_epoch(whole=self._training.length(self._pass) == self._training.longest)
        if logs is not None and self._logs_figures and (figures := self.figures()):
            # The same keys each time, because CSVLogger takes its columns from the first epoch.
            logs.update({name: figures.get(name, math.nan) for name in _LOGGED})
            logs.update({name: figures[name] for name in _RATES if name in figures})

    @guarded
    def on_train_end(self, logs: Any = None) -> None:
        self._end_batches()
        self.end_run()

    def on_test_begin(self, logs: Any = None) -> None:
        self._begin_round("test", "evaluate")

    def on_predict_begin(self, logs: Any = None) -> None:
        self._begin_round("predict", "predict")

    @guarded
    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._begin_batches(self._round, 0, batch)

    @guarded
    def on_test_end(self, logs: Any = None) -> None:
        self._end_batches()
        if self._round_undo:
            self._round_undo.close()
        if self.stage == "fit":
            self.end_validation()
        else:
            self.end_run()

    on_predict_batch_begin = on_test_batch_begin
    on_predict_end = on_test_end

    def _keras_model(self) -> Any:
        # `self.model` would make JAX copy its state back.
        model = self._model
        return model if isinstance(model, keras.Model) else getattr(model, "module", None)

    def _begin(self, stage: str, function: str) -> None:
        backend, owner = keras.backend.backend(), self._keras_model()
        model = owner if backend == "torch" else None
        weights = getattr(model, "weights", None)
        # It is None in a custom loop that calls the hooks itself.
        running = find_call(function, package="keras").still_running
        loop = Loop(
            owner=owner, framework=f"Keras on {backend}", stage=stage, still_running=running
        )
        setup = RunSetup(
            device=weights[0].value.device if weights else None,
            model=getattr(model, "ddp_model", None) or model,
            mark_phases=True,
            after_backward=phases.OPTIMIZER,  # Keras's optimizers have no hooks.
            why_no_traces=None if backend == "torch" else "torch.profiler cannot see that backend",
        )
        self.begin_run(loop, setup)
        self._round_undo = self.undo.enter_context(ExitStack()) if self.undo else None

    @guarded
    def _begin_round(self, stage: str, function: str) -> None:
        self.end_abandoned_runs()
        self._end_batches()
        validates = self.stage == "fit"
        self._round = passes_of(function, self._keras_model(), None if validates else self.params)
        if not validates:
            self._begin(stage, function)
            self.set_plan(Plan(test_steps=self._round.longest))
        elif self._plan and self._plan.val_steps == 0:  # A callback or a custom loop validates.
            self._plan = replace(self._plan, val_steps=self._round.longest)
            self.set_plan(self._plan)
        self.begin_validation()
        if self._round_undo:
            self._patch_steps(self._round_undo, stage)

    def _patch_steps(self, undo: ExitStack, stage: str) -> bool:
        is_known = keras.backend.backend() in ("torch", "jax", "tensorflow")
        return is_known and apply_patches(undo, self, self._keras_model(), PATCHES[stage])

    def _mark_what_has_no_hook(self, undo: ExitStack, model: Any) -> None:
        self._fetches_in_step = self._patch_steps(undo, "fit") and keras.backend.backend() == "jax"
        saves = PATCHES["timed saves" if self.times_phases else "untraced saves"]
        apply_patches(undo, self, model, saves)
        callbacks = find_call("fit", package="keras").variables.get("callbacks")
        if self.times_phases and isinstance(callbacks, keras.callbacks.CallbackList):
            self._after_batch = phases.OTHER
            apply_patches(undo, self, callbacks, PATCHES["CallbackList"])
            for callback in callbacks.callbacks:
                if isinstance(callback, keras.callbacks.ProgbarLogger):
                    apply_patches(undo, self, callback, PATCHES["ProgbarLogger"])
                elif type(callback).__module__.startswith("mlflow") and self.has_sink_for("mlflow"):
                    self._logs_figures = False

    def _fetch_afterwards(self, hooks: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        hooks(*args, **kwargs)
        self.begin_fetch(only_after=phases.OTHER)

    def _begin_batches(self, passes: Passes, index: int, batch: int) -> None:
        self._end_batches()
        self._batch = batch
        self._unfinished = (
            1 if passes.per_execution == 1 else passes.done_after(index, batch) - batch
        )

    def _end_batches(self) -> None:
        count, self._unfinished = self._unfinished, 0
        if count and self.evaluating:
            self.end_eval_batch(count)
        elif count:
            # JAX waits for all the steps that it has queued at an epoch's end. That is no fetch.
            is_last = self._batch + count == self._length
            self.end_batch(count, phases.EPOCH_END if is_last else self._after_batch)

    def _run_step(self, step: Callable[..., Any], *arguments: Any) -> Any:
        if len(arguments) == 2:  # Only JAX passes its state along.
            return self._jax_step(step, *arguments)
        (data,) = arguments
        if not isinstance(data, list):
            return self._tensorflow_step(step, data)
        if self._unfinished:
            self._unfinished = len(data)
            for batch in () if self.evaluating else data:
                self.count_work(batch)
        return self._step_that_may_find_no_data(step, data)

    def _tensorflow_step(self, step: Callable[..., Any], iterator: Any) -> Any:
        self._step_undo = ExitStack()
        with self._step_undo as undo:
            if self.times_phases and not self.evaluating and self._training.per_execution == 1:
                apply_patches(undo, self, iterator, PATCHES["tf.data.Iterator"])
            return self._step_that_may_find_no_data(step, iterator)

    def _tensorflow_fetch(self, fetch: Callable[[], Any]) -> Any:
        if not sys.modules["tensorflow"].executing_eagerly():
            return fetch()  # It becomes part of the step's graph, where it cannot be timed.
        self.stay_in(phases.DATA)
        optional = fetch()
        self.enter(phases.OTHER)
        if hasattr(optional, "__dict__"):  # Opening it ourselves would take 0.4 ms.
            apply_patches(self._step_undo, self, optional, PATCHES["tf.Optional"])
        return optional

    def _counted(self, get_batch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.count_work(batch := get_batch(*args, **kwargs))
        return batch

    def _jax_step(self, step: Callable[..., Any], state: Any, data: Any) -> Any:
        if self._unfinished:
            data = self._marking_the_fetch(data)
        return self._step_that_may_find_no_data(step, state, data)

    def _step_that_may_find_no_data(self, step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            result = step(*arguments)
        except StopIteration:  # Data of unknown length ends inside a step that has begun.
            self._unfinished = 0
            if not self.evaluating:
                self.enter(phases.EPOCH_END)
            raise
        self._end_batches()
        return result

    def _marking_the_fetch(self, fetches: Iterator[Any]) -> Iterator[Any]:
        per_execution = (self._round if self.evaluating else self._training).per_execution
        needs_values = bool(getattr(self, "work", None)) and not self.evaluating
        count = 0
        # No `yield from`: dropping this generator would then close Keras's.
        for fetched in fetches:
            batches = batches_in(fetched, per_execution, needs_values)
            if not (count or self.evaluating):
                self.enter(phases.OTHER)
            count += len(batches)
            self._unfinished = count  # Data of unknown length can end inside an execution.
            for batch in () if self.evaluating else batches:
                self.count_work(batch)
            yield fetched

    def _save(self, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with open_section(Section(phases.CHECKPOINT)):
            return save(*args, **kwargs)

    def _print_without_figures(
        self, show: Callable[..., Any], epoch: int, logs: Any = None
    ) -> None:
        """The console has our own progress lines."""
        show(epoch, logs and {key: logs[key] for key in logs if key not in _LOGGED + _RATES})


class TimeMonitor(BaseMonitor, KerasAdapter):
    __doc__ = BaseMonitor.__doc__


class ScheduledProfiler(scheduled_profiler.ScheduledProfiler, KerasAdapter):
    __doc__ = scheduled_profiler.ScheduledProfiler.__doc__


class DistProfiler(ScheduledProfiler, dist_profiler.DistProfiler):
    __doc__ = dist_profiler.DistProfiler.__doc__
