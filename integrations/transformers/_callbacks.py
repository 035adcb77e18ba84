"""Turns the Hugging Face Trainer's hooks into LoopEvents, for monitor and profilers."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar

from transformers import PrinterCallback, ProgressCallback, TrainerCallback

from ...callbacks.loop_events import LoopEvents, RunSetup
from ...callbacks.monitor.base import BaseMonitor
from ...callbacks.profiler import dist_profiler, scheduled_profiler
from ...common.frames import find_call
from ...common.guard import guarded
from ...common.log import warn_once
from ...runtime.progress.plan import Plan
from ...runtime.run.loop import Loop
from ...runtime.run.sections import open_section
from ...runtime.steps import phases
from ...runtime.steps.timeline import Section
from .._lengths import length_of
from .._patching import apply_patches
from ._patches import PATCHES
from ._plan import training_plan

_TRAINING_LOOP = "_inner_training_loop"


class TrainerAdapter(LoopEvents, TrainerCallback):
    _live: ClassVar[tuple[str, ...]] = ("_trainer", "_evaluations_under_way", "_in_epoch")
    _trainer: Any = None
    _epoch = _epoch_step = _evaluations_under_way = _to_skip = 0
    _in_epoch = _sees_fetch = False

    @guarded
    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        trainer = find_call(_TRAINING_LOOP, package="transformers").variables.get("self")
        self.end_abandoned_runs()
        if trainer is not None and trainer is self._trainer:
            self.end_run("running")  # `auto_find_batch_size` tries again, in the same `train`.
        eval_dataset = getattr(trainer, "eval_dataset", None)
        plan, start = training_plan(args, state, objects.get("train_dataloader"), eval_dataset)
        model = getattr(trainer, "model_wrapped", objects.get("model"))
        retries = args.auto_find_batch_size and trainer is not None
        self._begin(args, state, "fit", "train" if retries else _TRAINING_LOOP, model)
        self.begin_training(start)
        self.set_plan(plan)
        self._trainer, self._epoch, self._epoch_step = trainer, start.epoch, start.epoch_step
        self._to_skip = start.epoch_step * args.gradient_accumulation_steps
        self._sees_fetch = hasattr(trainer, "get_batch_samples")
        if trainer is None:
            warn_once("this Trainer's loop is unknown, so saving and logging count as loading data")
        elif self.undo:
            self._mark_what_has_no_hook(self.undo, trainer)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._in_epoch = True
        self.begin_epoch(self._epoch, self._epoch_step)
        self.begin_fetch()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.enter(phases.OTHER)  # Until the model's hooks know better.

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.end_batch(1, phases.OTHER if self._sees_fetch else phases.DATA)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "train_loss" in (logs or ()):  # Loading the best model follows.
            self.enter(phases.ENDING)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._epoch, self._epoch_step, self._in_epoch = self._epoch + 1, 0, False
        self.end_epoch(whole=not control.should_training_stop or (state.epoch or 0) % 1 == 0)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.end_run()

    @guarded
    def on_prediction_step(
        self, args: Any, state: Any, *_: Any, eval_dataloader: Any = None, **__: Any
    ) -> None:
        """It follows a batch, and is the first that we hear of an evaluation outside training."""
        if not self._evaluations_under_way:
            self.end_abandoned_runs()
        if self.stage is None:
            function = find_call("evaluate", "predict", package="transformers").function
            stage = "predict" if function == "predict" else "validate"
            self._begin(args, state, stage, function)
            self.set_plan(Plan(test_steps=length_of(eval_dataloader)))
        elif not self.evaluating:
            self.begin_validation()
        self.end_eval_batch()

    @guarded
    def on_evaluate(self, *_: Any, **__: Any) -> None:
        if self.stage != "fit":
            self.end_run()
        elif not self._evaluations_under_way:
            self.end_validation()
            self._resume_fetching()

    on_predict = on_evaluate

    def _begin(self, args: Any, state: Any, stage: str, function: str, model: Any = None) -> None:
        call = find_call(function)
        resumed = call.variables.get("resume_from_checkpoint")
        loop = Loop(
            owner=call.variables.get("self", state),
            framework="Hugging Face Trainer",
            stage=stage,
            # What is in output_dir is uploaded with the model. Stacks and host names must not be.
            root=None if args.push_to_hub else args.output_dir,
            rank=args.process_index,
            world_size=args.world_size,
            still_running=call.still_running,
        )
        on_xla = args.device.type == "xla"
        setup = RunSetup(
            device=args.device,
            model=model,
            mark_phases=True,
            resumed_from=os.fspath(resumed) if isinstance(resumed, str | os.PathLike) else None,
            served_platforms=args.report_to if stage == "fit" else (),
            why_no_traces="torch.profiler cannot see XLA devices" if on_xla else None,
        )
        self.begin_run(loop, setup)

    def _mark_what_has_no_hook(self, undo: ExitStack, trainer: Any) -> None:
        apply_patches(undo, self, trainer, PATCHES["pauses"])
        if not self.times_phases:
            return
        apply_patches(undo, self, trainer, PATCHES["steps"])
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, PrinterCallback | ProgressCallback):
                apply_patches(undo, self, callback, PATCHES["printers"])

    def _fetch(self, fetch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.stay_in(phases.DATA)
        to_skip, self._to_skip = self._to_skip, 0
        with ExitStack() as replay:
            if to_skip and args:
                status = partial(_skipped, args[0], to_skip)
                replay.enter_context(open_section(Section(phases.REPLAY, status=status)))
            fetched = fetch(*args, **kwargs)
        for batch in fetched[0] if isinstance(fetched, tuple) else ():
            self.count_work(batch)
        return fetched

    def _begin_evaluation(self) -> None:
        # `evaluate` calls itself for each of several data sets, which together are one validation.
        if not self._evaluations_under_way:
            self.begin_validation()
        self._evaluations_under_way += 1

    def _end_evaluation(self) -> None:
        self._evaluations_under_way -= 1
        if not self._evaluations_under_way:
            self.end_validation()
            self._resume_fetching()

    def _end_save(self) -> None:
        self.end_checkpoint()
        self._resume_fetching()

    def _resume_fetching(self) -> None:
        """Where fetches are not marked, the time until the next step counts as one."""
        if self._in_epoch and not self._sees_fetch:
            self.begin_fetch()

    def _log_figures(self, log: Callable[..., Any], /, logs: Any, *args: Any, **kwargs: Any) -> Any:
        # In `on_log` it would be too late: the Trainer's reporters come before our callback.
        return log({**logs, **self.figures()} if "loss" in logs else logs, *args, **kwargs)

    def _print_without_figures(self, show: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The console has our own progress lines."""
        if logs := kwargs.get("logs"):
            kwargs["logs"] = {k: logs[k] for k in logs if not str(k).startswith("stepwatch/")}
        return show(*args, **kwargs)


class TimeMonitor(BaseMonitor, TrainerAdapter):
    __doc__ = BaseMonitor.__doc__


class ScheduledProfiler(scheduled_profiler.ScheduledProfiler, TrainerAdapter):
    __doc__ = scheduled_profiler.ScheduledProfiler.__doc__


class DistProfiler(ScheduledProfiler, dist_profiler.DistProfiler):
    __doc__ = dist_profiler.DistProfiler.__doc__


def _skipped(batches: Any, total: int) -> str:
    """A resume reads a stream's batches and drops them. Only accelerate's loop counts those."""
    variables = getattr(getattr(batches, "gi_frame", None), "f_locals", {})
    done = variables.get("batch_index", variables.get("index"))
    return f"skipping {total} batches" + ("" if done is None else f", {min(done, total)} done")
