"""Turns Lightning's hooks into LoopEvents, for the monitor and the profilers."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, ClassVar

from torch.compiler import is_dynamo_compiling

from ...callbacks.loop_events import LoopEvents, RunSetup
from ...callbacks.monitor.base import BaseMonitor
from ...callbacks.profiler import dist_profiler, scheduled_profiler
from ...common.guard import guarded, shielded
from ...common.log import warn_once
from ...runtime.progress.plan import Plan
from ...runtime.run.loop import Loop
from ...runtime.steps import phases
from ...runtime.steps.phases import BACKWARD, FORWARD, OPTIMIZER, OTHER
from .._patching import apply_patches
from . import _plan
from ._base import LightningCallback
from ._patches import PATCHES

_CHECKPOINT_KEY = "stepwatch"
_PLAIN_HOOKS = {  # The phase that each only marks, if any.
    "on_before_zero_grad": None,
    "on_validation_batch_start": None,
    "on_before_backward": BACKWARD,
    "on_after_backward": FORWARD,
    "on_before_optimizer_step": OPTIMIZER,
}


class LightningAdapter(LoopEvents, LightningCallback):
    _live: ClassVar[tuple[str, ...]] = ("_trainer", "_restored", "_after_batch", *_PLAIN_HOOKS)
    _trainer: Any = None
    _restored: Any = None
    _after_batch = phases.DATA
    _between_passes = OTHER
    _figures_are_due = False
    _steps_at_start = _updates_at_start = 0
    _loaders: tuple[tuple[int | None, str, str], ...] = ()
    """For each evaluation loader: its last batch's index, its phase, and the phase after it."""

    # These run at every step, so each only leaves a mark.

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self.enter(FORWARD)
        self.count_work(batch)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        self.enter(BACKWARD)

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        self.enter(self._between_passes)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self.enter(OPTIMIZER)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.end_batch(1, self._after_batch)

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx < len(self._loaders):
            last, phase, after = self._loaders[dataloader_idx]
            self.end_eval_batch(1, after if batch_idx == last else phase)
        else:
            self.end_eval_batch()

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.begin_start_up()

    @guarded
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        # Not in `setup`: a Tuner's trial runs come between the two, and are no progress.
        self._begin(trainer, "fit")

    @guarded
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        start = _plan.position_of(trainer)
        self.stay_in(phases.TRAINING_START)
        self.begin_training(start, self._restored)
        if (undo := self.undo) is None:
            return
        self._steps_at_start, self._updates_at_start = start.step, trainer.global_step
        self._between_passes = OTHER if pl_module.automatic_optimization else FORWARD
        self._replan(start.epoch_step)
        self.wake_after(1)
        apply_patches(undo, self, trainer, PATCHES["checkpoints"])
        if self.leads:
            self._mark_what_has_no_hook(undo, trainer)
        elif not self.times_phases:
            apply_patches(undo, self, trainer, PATCHES["whole validations"])
        # Lightning spends more on calling a hook than a mark costs, but passes over None.
        # In automatic optimization, the optimizer or the batch's end follows backward at once.
        idle = {"on_after_backward": None} if pl_module.automatic_optimization else {}
        for name, phase in (_PLAIN_HOOKS | idle).items():
            if getattr(type(self), name) is getattr(LightningAdapter, name):
                setattr(self, name, phase and self.marker(phase))

    @guarded
    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        position = _plan.position_of(trainer)
        self.begin_epoch(position.epoch, position.epoch_step)
        self._replan(position.epoch_step)
        self.wake_after(1)  # A later callback may change the accumulation for this epoch.

    @guarded
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self.end_epoch(whole=not _plan.was_cut_short(trainer))

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        self.stay_in(phases.SANITY_CHECK)

    @guarded
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn != "fit":
            self._begin_evaluation(trainer, "validate", phases.VALIDATION)
            return
        self._loaders = _plan.loader_phases(trainer, phases.VALIDATION, phases.VALIDATION_END)
        if not trainer.sanity_checking:
            self._replan()
        self.begin_validation(sanity=trainer.sanity_checking)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # The module's own hook follows, where metrics can take long to compute.
        if self.evaluating != phases.SANITY_CHECK:
            self.stay_in(phases.VALIDATION_END if self.stage == "fit" else phases.ENDING)

    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self.end_validation()

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin_evaluation(trainer, "test", phases.TEST)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin_evaluation(trainer, "predict", phases.PREDICT)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.stay_in(phases.ENDING)
        self.end_training()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.end_run()  # The last hook, so that the log ends with a profiler's verdict.

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # Lightning raises this on the ranks that did not get the signal too.
        self.end_run("interrupted" if type(exception).__name__ == "SIGTERMException" else "failed")

    # Not `state_dict`: Lightning would refuse two monitors, and miss this one in a later resume.

    @guarded
    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if learned := self.learned():
            self.stay_in(phases.CHECKPOINT)
            checkpoint[_CHECKPOINT_KEY] = learned

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._restored = checkpoint.get(_CHECKPOINT_KEY)

    def on_wake(self) -> None:
        if (trainer := self._trainer) is None:
            return
        if _plan.batches_into_epoch(trainer) == 1:
            self._replan()
        if self._between_passes == FORWARD and trainer.max_steps >= 0:
            # How often a manual training_step steps its optimizers can only be watched.
            self._replan()
            self.wake_after((self.steps_done() - self._steps_at_start) // 8 + 1)
        if self.is_logging_rank and trainer.loggers and trainer.log_every_n_steps:
            self._figures_are_due, batches_to_go = _plan.logging_is_due(trainer)
            self.wake_after(batches_to_go)

    def _log_with_figures(self, log: Any, /, metrics: Any, *args: Any, **kwargs: Any) -> None:
        figures = self.figures() if self._figures_are_due else {}
        self._figures_are_due = False
        log({**metrics, **figures} if figures else metrics, *args, **kwargs)
        if figures:
            self._forget_logged(figures)

    @guarded
    def _forget_logged(self, names: Iterable[str]) -> None:
        """Those who read `trainer.logged_metrics` expect only tensors."""
        for name in names:
            self._trainer._logger_connector._logged_metrics.pop(name, None)

    def _log_without_figures(self, log: Any, /, metrics: Any, *args: Any, **kwargs: Any) -> None:
        log({k: v for k, v in metrics.items() if not k.startswith("stepwatch/")}, *args, **kwargs)

    def _begin(self, trainer: Any, stage: str) -> None:
        loop = Loop(
            owner=trainer,
            framework="Lightning",
            stage=stage,
            root=trainer.default_root_dir,
            rank=trainer.global_rank,
            world_size=trainer.world_size,
        )
        device = trainer.strategy.root_device if stage == "fit" else None
        why, restored = _why_no_traces(trainer), self._restored
        setup = RunSetup(device=device, model=trainer.strategy.model, why_no_traces=why)
        self.begin_run(loop, setup)
        self._restored = restored  # A checkpoint can be loaded before the run begins.
        self._trainer = trainer if self.stage == "fit" and self.times_phases else None

    @guarded
    def _begin_evaluation(self, trainer: Any, stage: str, phase: str) -> None:
        self._begin(trainer, stage)
        self.set_plan(Plan(test_steps=_plan.evaluation_steps(trainer)))
        self._loaders = _plan.loader_phases(trainer, phase, phases.ENDING)

    @guarded
    def _replan(self, epoch_step: int | None = None) -> None:
        if (trainer := self._trainer) is None:
            return
        step, updates_per_batch = self.steps_done(), float(len(trainer.optimizers))
        if updates := trainer.global_step - self._updates_at_start:
            updates_per_batch = updates / max(step - self._steps_at_start, 1)
        length = self.expected_epoch_steps(_plan.epoch_steps(trainer))
        self.set_plan(_plan.fit_plan(trainer, step, epoch_step, length, updates_per_batch))

    def _mark_what_has_no_hook(self, undo: ExitStack, trainer: Any) -> None:
        def patch(purpose: str) -> bool:
            return apply_patches(undo, self, trainer, PATCHES[purpose])

        def optimizer_step_has_ended(optimizer: Any, args: Any, kwargs: Any) -> None:
            if not is_dynamo_compiling():
                self.enter(self._between_passes)

        has_profiler = type(trainer.profiler).__name__ != "PassThroughProfiler"
        if patch("fetches under a profiler" if has_profiler else "fetches"):
            self._after_batch = OTHER
            if type(trainer.fit_loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher":
                patch("fetches inside the step")
        else:
            warn_once("this Lightning announces no fetch, so time between batches counts as data")
        patch("loaders")
        if self.is_logging_rank and trainer.loggers:
            patch("logs")
        for logger in trainer.loggers if self.has_sink_for("mlflow") else ():
            if any(kind.__name__ == "MLFlowLogger" for kind in type(logger).__mro__):
                apply_patches(undo, self, logger, PATCHES["MLFlowLogger"])
        for optimizer in trainer.optimizers:
            if hasattr(optimizer, "_optimizer_step_post_hooks"):  # Some wrappers have none.
                undo.callback(optimizer.register_step_post_hook(optimizer_step_has_ended).remove)

    def _do_nothing(self) -> None:
        pass

    @guarded
    def _before_train_setup(self) -> None:
        if self._trainer.fit_loop._should_reload_train_dl:
            self.enter(phases.LOADER_RELOAD)

    def _set_up_validation(self, setup: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        with shielded("marking a loader's reload"):
            loop = self._trainer.fit_loop.epoch_loop.val_loop
            if loop._combined_loader is None or loop._should_reload_val_dl:
                self.enter(f"{phases.LOADER_RELOAD} ({phases.VALIDATION})")
        setup(*args, **kwargs)
        self.enter(phases.VALIDATION_START)  # Its loader's workers start before its first hook.


class TimeMonitor(BaseMonitor, LightningAdapter):
    __doc__ = BaseMonitor.__doc__
    state_key = "TimeMonitor"  # Lightning's property is computed at every hook.

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self.end_run()


class ScheduledProfiler(scheduled_profiler.ScheduledProfiler, LightningAdapter):
    __doc__ = scheduled_profiler.ScheduledProfiler.__doc__


class DistProfiler(ScheduledProfiler, dist_profiler.DistProfiler):
    __doc__ = dist_profiler.DistProfiler.__doc__


def _why_no_traces(trainer: Any) -> str | None:
    if any(kind.__name__ == "PyTorchProfiler" for kind in type(trainer.profiler).__mro__):
        return "the Trainer has another profiler (profiler='pytorch'), and a process can have one"
    if trainer.strategy.root_device.type == "xla":
        return "torch.profiler cannot see XLA devices"
    return None
