"""The TimeMonitor for Keras.

It has no batch-end hook. With one, Keras would wait for the device after every step; and in a
bare `callbacks=monitor` it would come late, from a pool thread. A batch ends when the model's
step function returns instead, or at the latest when the next hook comes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import keras

from ...callbacks.monitor.base import BaseMonitor
from ...callbacks.monitor.monitored_run import close_abandoned_runs
from ...common.guard import guarded
from ...runtime.progress.plan import Plan
from ...runtime.run.sections import open_section
from ...runtime.steps import phases
from ...runtime.steps.timeline import Section
from .._callers import calling_locals
from .._intercept import intercept
from ..sinks import sinks_from_environment
from ._plan import Passes, liveness_of, passes_of, training_plan

_LOGGED = [f"stepwatch/{name}_seconds" for name in ("step", *phases.STEP_PHASES)]
_NO_PASSES = Passes(None, None, 1)


class TimeMonitor(BaseMonitor, keras.callbacks.Callback):  # type: ignore[misc]
    __doc__ = BaseMonitor.__doc__

    _live = (*BaseMonitor._live, "_round_undo")
    _round_undo: ExitStack | None = None
    _plan: Plan | None = None
    _training = _round = _NO_PASSES
    _first_epoch = _pass = 0
    _batch = _unfinished = 0
    _length: int | None = None
    _fetches_in_step = False
    _after_batch = phases.DATA

    @guarded
    def on_train_begin(self, logs: Any = None) -> None:
        model = self._keras_model()
        self._begin("fit", "fit", None)
        self._training = passes_of("fit", model, self.params)
        if (run := self._open_run) and model is not None:
            self._intercept_steps(run.undo, "train_function")
            intercept(run.undo, model, "save", _save)
            intercept(run.undo, model, "save_weights", _save)
            self._intercept_callbacks(run.undo)

    @guarded
    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._plan is None:  # Only now is the first epoch known: BackupAndRestore moves it.
            self._first_epoch = epoch
            self._plan, start = training_plan(self._training, self.params, epoch)
            self.set_plan(self._plan, start)
        self._pass = epoch - self._first_epoch
        self._length = self._training.length(self._pass)
        self.begin_epoch(epoch)
        self.begin_fetch()

    @guarded
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._begin_batches(self._training, self._pass, batch)
        if self._fetches_in_step:
            self._stay_in(self._fetch_phase)
        else:
            self._enter(phases.OTHER)  # Until the model's hooks know better.

    @guarded
    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._end_batches()
        self.end_epoch(whole=self._training.length(self._pass) == self._training.longest)
        if logs is not None and (figures := self.figures()):
            # The same keys each time, because CSVLogger takes its columns from the first epoch.
            logs.update({name: figures.get(name, math.nan) for name in _LOGGED})

    @guarded
    def on_train_end(self, logs: Any = None) -> None:
        self._end_batches()
        self.end_run()

    @guarded
    def on_test_begin(self, logs: Any = None) -> None:
        self._begin_round("test", "evaluate")

    @guarded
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
        if (run := self._open_run) and run.tracker.trains:
            self.end_validation()
        else:
            self.end_run()

    on_predict_batch_begin = on_test_batch_begin
    on_predict_end = on_test_end

    def _keras_model(self) -> Any:
        # `self.model` would make JAX copy its state back.
        model = self._model
        return model if isinstance(model, keras.Model) else getattr(model, "module", None)

    def _begin(self, stage: str, function: str, plan: Plan | None) -> None:
        model = self._keras_model() if keras.backend.backend() == "torch" else None
        weights = getattr(model, "weights", None)
        self._plan, self._unfinished, self._fetches_in_step = None, 0, False
        self._after_batch = phases.DATA
        self.begin_run(
            plan,
            framework=f"Keras on {keras.backend.backend()}",
            stage=stage,
            device=weights[0].value.device if weights else None,
            model=getattr(model, "ddp_model", None) or model,
            mark_phases=True,
            after_backward=phases.OPTIMIZER,  # Keras's optimizers have no hooks.
            still_running=liveness_of(function),
            sinks=sinks_from_environment(self.sinks),
        )
        self._round_undo = self._run.undo.enter_context(ExitStack()) if self._run else None

    def _begin_round(self, stage: str, function: str) -> None:
        close_abandoned_runs()
        self._end_batches()
        run = self._open_run
        validates = run is not None and run.tracker.trains
        self._round = passes_of(function, self._keras_model(), None if validates else self.params)
        if not validates:
            self._begin(stage, function, Plan(test_steps=self._round.longest))
        elif self._plan and self._plan.val_steps == 0:  # A callback or a custom loop validates.
            self._plan = replace(self._plan, val_steps=self._round.longest)
            self.set_plan(self._plan)
        self.begin_validation()
        if self._round_undo:
            self._intercept_steps(self._round_undo, f"{stage}_function")

    def _intercept_steps(self, undo: ExitStack, name: str) -> None:
        model, backend = self._keras_model(), keras.backend.backend()
        if backend in ("torch", "jax") and getattr(model, name, None) is not None:
            self._fetches_in_step |= backend == "jax" and name == "train_function"
            around = self._torch_step if backend == "torch" else self._jax_step
            intercept(undo, model, name, around)

    def _intercept_callbacks(self, undo: ExitStack) -> None:
        callbacks = calling_locals("keras", "fit")[1].get("callbacks")
        if not isinstance(callbacks, keras.callbacks.CallbackList):
            return
        self._after_batch = phases.OTHER
        intercept(undo, callbacks, "on_train_batch_end", self._fetch_afterwards)
        for callback in callbacks.callbacks:
            if isinstance(callback, keras.callbacks.ProgbarLogger):
                intercept(undo, callback, "on_epoch_end", _print_without_figures)

    def _fetch_afterwards(self, hooks: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        hooks(*args, **kwargs)
        if (run := self._open_run) and run.recorder.phase_now == phases.OTHER:
            self.begin_fetch()

    def _begin_batches(self, passes: Passes, index: int, batch: int) -> None:
        self._end_batches()
        self._batch = batch
        self._unfinished = (
            1 if passes.per_execution == 1 else passes.done_after(index, batch) - batch
        )

    def _end_batches(self) -> None:
        count, self._unfinished = self._unfinished, 0
        if count and self._evaluating:
            self.end_eval_batch(count)
        elif count:
            # JAX waits for all the steps that it has queued at an epoch's end. That is no fetch.
            is_last = self._batch + count == self._length
            self.end_batch(count, phases.EPOCH_END if is_last else self._after_batch)

    def _torch_step(self, step: Callable[..., Any], data: Any) -> Any:
        result = step(data)
        if self._unfinished and isinstance(data, list):
            self._unfinished = len(data)
        self._end_batches()
        return result

    def _jax_step(self, step: Callable[..., Any], state: Any, data: Any) -> Any:
        if self._unfinished and not self._evaluating:
            data = self._marking_the_fetch(data)
        try:
            result = step(state, data)
        except StopIteration:  # Data of unknown length ends inside a step that has begun.
            self._unfinished = 0
            if not self._evaluating:
                self._enter(phases.EPOCH_END)
            raise
        self._end_batches()
        return result

    def _marking_the_fetch(self, batches: Iterator[Any]) -> Iterator[Any]:
        # No `yield from`: dropping this generator would then close Keras's.
        for index, batch in enumerate(batches):
            if index == 0:
                self._enter(phases.OTHER)
            yield batch


def _save(save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with open_section(Section(phases.CHECKPOINT)):
        return save(*args, **kwargs)


def _print_without_figures(on_epoch_end: Callable[..., Any], epoch: int, logs: Any = None) -> None:
    """The console has our own progress lines."""
    on_epoch_end(epoch, logs and {key: logs[key] for key in logs if key not in _LOGGED})
