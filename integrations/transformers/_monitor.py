"""The TimeMonitor for the Hugging Face Trainer, which announces no evaluation and no save."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from transformers import PrinterCallback, ProgressCallback, TrainerCallback

from ...callbacks.liveness import frame_liveness
from ...callbacks.monitor.base import BaseMonitor
from ...callbacks.monitor.monitored_run import close_abandoned_runs
from ...common.guard import guarded
from ...common.log import warn_once
from ...runtime.progress.plan import Plan
from ...runtime.run.sections import open_section
from ...runtime.steps import phases
from ...runtime.steps.timeline import Section
from .._callers import calling_locals
from .._intercept import intercept
from .._lengths import length_of
from ..sinks import KubeflowSink, sinks_from_environment
from ._plan import FRAMEWORK, TRAINING_LOOP, run_place, training_plan


class TimeMonitor(BaseMonitor, TrainerCallback):
    __doc__ = BaseMonitor.__doc__

    _epoch = _epoch_step = _evaluations_under_way = _to_skip = 0
    _in_epoch = _sees_fetch = False

    @guarded
    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        trainer = calling_locals("transformers", TRAINING_LOOP)[1].get("self")
        loader, eval_dataset = (
            objects.get("train_dataloader"),
            getattr(trainer, "eval_dataset", None),
        )
        plan, start = training_plan(args, state, loader, eval_dataset)
        self._epoch, self._epoch_step = start.epoch, start.epoch_step
        self._to_skip = start.epoch_step * args.gradient_accumulation_steps
        self._evaluations_under_way, self._in_epoch = 0, False
        self._sees_fetch = hasattr(trainer, "get_batch_samples")
        model = getattr(trainer, "model_wrapped", objects.get("model"))
        self._begin(args, plan, "fit", TRAINING_LOOP, start=start, model=model, mark_phases=True)
        if trainer is None:
            warn_once("this Trainer's loop is unknown, so saving and logging count as loading data")
        elif run := self._open_run:
            self._mark_what_has_no_hook(run.undo, trainer)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._in_epoch = True
        self.begin_epoch(self._epoch, self._epoch_step)
        self.begin_fetch()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._enter(phases.OTHER)  # Until the model's hooks know better.

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.end_batch(1, phases.OTHER if self._sees_fetch else phases.DATA)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "train_loss" in (logs or ()):  # Loading the best model follows.
            self._enter(phases.ENDING)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._epoch, self._epoch_step, self._in_epoch = self._epoch + 1, 0, False
        self.end_epoch(whole=not control.should_training_stop or (state.epoch or 0) % 1 == 0)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.end_run()

    @guarded
    def on_prediction_step(
        self, args: Any, *_: Any, eval_dataloader: Any = None, **__: Any
    ) -> None:
        """It follows a batch, and is the first that we hear of an evaluation outside training."""
        if not self._evaluations_under_way:
            close_abandoned_runs()
        if not self.is_running:
            function = calling_locals("transformers", "evaluate", "predict")[0]
            stage = "predict" if function == "predict" else "validate"
            self._begin(args, Plan(test_steps=length_of(eval_dataloader)), stage, function)
        elif not self._evaluating:
            self.begin_validation()
        self.end_eval_batch()

    @guarded
    def on_evaluate(self, *_: Any, **__: Any) -> None:
        if (run := self._open_run) and not run.tracker.trains:
            self.end_run()
        elif not self._evaluations_under_way:
            self._end_evaluation()

    on_predict = on_evaluate

    def _begin(self, args: Any, plan: Plan, stage: str, function: str, **options: Any) -> None:
        sinks = sinks_from_environment(self.sinks)
        if stage == "fit" and "kubeflow" in args.report_to:  # Two writers would take turns.
            sinks = [sink for sink in sinks if not isinstance(sink, KubeflowSink)]
        self.begin_run(
            plan,
            framework=FRAMEWORK,
            stage=stage,
            device=args.device,
            still_running=frame_liveness(function),
            sinks=sinks,
            **run_place(args),
            **options,
        )

    def _mark_what_has_no_hook(self, undo: ExitStack, trainer: Any) -> None:
        intercept(undo, trainer, "get_batch_samples", self._fetch)
        intercept(undo, trainer, "evaluate", self._evaluate)
        intercept(undo, trainer, "_save_checkpoint", self._save)
        intercept(undo, trainer, "log", self._log_with_figures)
        if trainer.args.world_size > 1:
            # The ranks count their tokens together after the fetch: that is where they meet.
            intercept(undo, trainer.accelerator, "gather", self._wait)
            intercept(undo, trainer, "_maybe_log_save_evaluate", partial(self._pool_loss, trainer))
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, PrinterCallback | ProgressCallback):
                intercept(undo, callback, "on_log", _print_without_figures)

    def _fetch(self, fetch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._stay_in(self._fetch_phase)
        to_skip, self._to_skip = self._to_skip, 0
        if not to_skip or not args:
            return fetch(*args, **kwargs)
        with open_section(Section(phases.REPLAY, status=partial(_skipped, args[0], to_skip))):
            return fetch(*args, **kwargs)

    def _evaluate(self, evaluate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # It calls itself for each of several data sets, which together are one validation.
        if not self._evaluations_under_way:
            self.begin_validation()
        self._evaluations_under_way += 1
        try:
            return evaluate(*args, **kwargs)
        finally:
            self._evaluations_under_way -= 1
            if not self._evaluations_under_way:
                self._end_evaluation()

    def _end_evaluation(self) -> None:
        self.end_validation()
        if self._in_epoch and not self._sees_fetch:
            self.begin_fetch()

    def _save(self, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.begin_checkpoint()
        result = save(*args, **kwargs)
        # Otherwise it lasts until the next fetch, for callbacks upload it in `on_save`.
        if self._in_epoch and not self._sees_fetch:
            self.begin_fetch()
        return result

    def _pool_loss(
        self, trainer: Any, log: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if trainer.control.should_log:  # The ranks gather their losses, and then comes `log`.
            self.begin_wait()
        return log(*args, **kwargs)

    def _wait(self, gather: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.begin_wait()
        result = gather(*args, **kwargs)
        self.end_wait()
        return result

    def _log_with_figures(
        self, log: Callable[..., Any], /, logs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self.end_wait()
        # In `on_log` it would be too late: the Trainer's reporters come before our callback.
        return log({**logs, **self.figures()} if "loss" in logs else logs, *args, **kwargs)


def _skipped(batches: Any, total: int) -> str:
    """A resume reads a stream's batches and drops them. Only accelerate's loop counts those."""
    variables = getattr(getattr(batches, "gi_frame", None), "f_locals", {})
    done = variables.get("batch_index", variables.get("index"))
    return f"skipping {total} batches" + ("" if done is None else f", {min(done, total)} done")


def _print_without_figures(
    on_log: Callable[..., Any], /, *args: Any, logs: Any = None, **kwargs: Any
) -> Any:
    """The console has our own progress lines."""
    if logs is not None:
        kwargs["logs"] = {key: logs[key] for key in logs if not str(key).startswith("stepwatch/")}
    return on_log(*args, **kwargs)
