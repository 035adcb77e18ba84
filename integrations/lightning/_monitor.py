"""The TimeMonitor as a Lightning callback."""

from __future__ import annotations

from typing import Any

from ...callbacks.monitor.base import BaseMonitor
from ...common.guard import guarded
from ...formats.progress import State
from ...formats.version import FORMAT
from ...runtime.progress.plan import LoopPosition, Plan
from ...runtime.steps import phases
from ...runtime.steps.phases import BACKWARD, FORWARD, OPTIMIZER, OTHER
from ..sinks import sinks_from_environment
from . import _patches, _plan
from ._base import LightningCallback, run_place

_CHECKPOINT_KEY = "stepwatch"
_IDLE_HOOKS = ("on_before_zero_grad", "on_validation_batch_start", "on_after_backward")


class TimeMonitor(BaseMonitor, LightningCallback):
    __doc__ = BaseMonitor.__doc__

    _live = (*BaseMonitor._live, "_trainer")
    state_key = "TimeMonitor"  # Lightning's property is computed at every hook.
    _trainer: Any = None
    _restored: Any = None
    _after_batch = phases.DATA
    _between_passes = OTHER
    _updates_at_start = 0
    _loaders: tuple[tuple[int | None, str, str], ...] = ()
    """For each evaluation loader: its last batch's index, its phase, and the phase after it."""

    # These run at every step, so each only leaves a mark.

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._enter(FORWARD)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        self._enter(BACKWARD)

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        self._enter(self._between_passes)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._enter(OPTIMIZER)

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

    @guarded
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        # Not in `setup`: a Tuner's trial runs come between the two, and are no progress.
        self._begin(trainer, "fit", None)

    @guarded
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not (run := self._open_run):
            return
        self._stay_in(phases.TRAINING_START)
        self._between_passes = OTHER if pl_module.automatic_optimization else FORWARD
        self._updates_at_start, self._until_due = trainer.global_step, 1
        saved, self._restored = self._restored, None
        if isinstance(saved, dict) and saved.get("format") == FORMAT:
            run.tracker.plans.restore_lengths(saved)
        self._replan(_plan.place_of(trainer))
        self._after_batch = phases.DATA
        if run.leads:
            if _patches.mark_fetches(run.undo, trainer, self):
                self._after_batch = OTHER
            _patches.mark_pauses(run.undo, trainer, self)
            _patches.mark_optimizer_ends(run.undo, trainer, self._enter, self._between_passes)
            if trainer.world_size > 1:
                _patches.mark_waiting(run.undo, trainer, self)
        # In automatic optimization, the optimizer or the batch's end follows backward at once.
        idle = _IDLE_HOOKS if pl_module.automatic_optimization else _IDLE_HOOKS[:-1]
        _patches.skip_hooks(run.undo, self, TimeMonitor, idle)

    @guarded
    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        place = _plan.place_of(trainer)
        self.begin_epoch(place.epoch, place.epoch_step)
        self._replan(epoch_step=place.epoch_step)
        self._until_due = 1  # A later callback may change the accumulation for this epoch.

    @guarded
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self.end_epoch(whole=not _plan.was_cut_short(trainer))

    @guarded
    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        self._stay_in(phases.SANITY_CHECK)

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
        if self._evaluating != phases.SANITY_CHECK:
            self._stay_in(phases.VALIDATION_END if self._trainer else phases.ENDING)

    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self.end_validation()

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin_evaluation(trainer, "test", phases.TEST)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin_evaluation(trainer, "predict", phases.PREDICT)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._stay_in(phases.ENDING)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._end("finished")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end("finished")

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end("failed")

    # Not `state_dict`: Lightning would refuse two monitors, and miss this one in a later resume.

    @guarded
    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if run := self._open_run:
            self.begin_checkpoint()
            checkpoint[_CHECKPOINT_KEY] = {"format": FORMAT, **run.tracker.plans.lengths()}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._restored = checkpoint.get(_CHECKPOINT_KEY)

    def _portable_state(self) -> dict[str, Any]:
        state = super()._portable_state()
        return {name: value for name, value in state.items() if name not in _IDLE_HOOKS}

    def _begin(self, trainer: Any, stage: str, plan: Plan | None) -> None:
        trains = stage == "fit"
        self.begin_run(
            plan,
            stage=stage,
            framework="Lightning",
            device=trainer.strategy.root_device if trains else None,
            model=trainer.strategy.model,
            sinks=sinks_from_environment(besides=self.sinks),
            **run_place(trainer),
        )
        self._trainer = trainer if trains else None

    @guarded
    def _begin_evaluation(self, trainer: Any, stage: str, phase: str) -> None:
        self._begin(trainer, stage, Plan(test_steps=_plan.evaluation_steps(trainer)))
        self._loaders = _plan.loader_phases(trainer, phase, phases.ENDING)

    def _end(self, state: State) -> None:
        self.end_run(state)
        self._trainer = self._restored = None

    @guarded
    def _replan(self, start: LoopPosition | None = None, epoch_step: int | None = None) -> None:
        run, trainer = self._open_run, self._trainer
        if run is None or trainer is None:
            return
        plans, step = run.tracker.plans, run.tracker.train_step
        updates_per_batch = float(len(trainer.optimizers))
        if start is not None:
            step, epoch_step = start.step, start.epoch_step
        elif updates := trainer.global_step - self._updates_at_start:
            updates_per_batch = updates / max(step - plans.start.step, 1)
        plans.epoch_length.declare(self.num_train_steps or _plan.epoch_steps(trainer))
        length = plans.epoch_length.expected()
        self.set_plan(_plan.fit_plan(trainer, step, epoch_step, length, updates_per_batch), start)

    @guarded
    def _on_due(self) -> None:
        super()._on_due()
        run, trainer = self._open_run, self._trainer
        if run is None or trainer is None:
            return
        if _plan.batches_into_epoch(trainer) == 1:
            self._replan()
        if self._between_passes == FORWARD and trainer.max_steps >= 0:
            # How often a manual training_step steps its optimizers can only be watched.
            self._replan()
            done = run.tracker.train_step - run.tracker.plans.start.step
            self._until_due = min(self._until_due, done // 8 + 1)
        if run.is_logging_rank and trainer.loggers and trainer.log_every_n_steps:
            step, batches_to_go = _plan.logger_step(trainer)
            self._until_due = min(self._until_due, batches_to_go)
            if step is not None:
                figures = self.figures()
                for logger in trainer.loggers:
                    logger.log_metrics(figures, step=step)
