"""What every TimeMonitor does at a loop's events."""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

from ...common.guard import guarded
from ...formats.progress import State
from ...formats.version import FORMAT
from ...runtime.progress.plan import LoopPosition, Plan
from ...runtime.progress.platform_sinks import sinks_from_environment
from ...runtime.progress.sink_worker import PercentSink
from ...runtime.progress.tracker import Tracker
from ...runtime.run.loop import Loop
from ...runtime.run.run import close_abandoned_runs, run_of
from ...runtime.steps import phases
from ...runtime.steps.recorder import Recorder
from ..loop_events import RunSetup
from .monitored_run import MonitoredRun
from .start_up import begin_start_up, end_start_up
from .surface import MonitorSurface

_STEPS_BEFORE_FIRST_LINE = 5
_NEVER = 1 << 29
_EVALUATION_PHASES = {"test": phases.TEST, "predict": phases.PREDICT}


class BaseMonitor(MonitorSurface):
    __doc__ = MonitorSurface.__doc__

    times_phases = True
    _live: ClassVar[tuple[str, ...]] = (
        "enter",
        "count_work",
        "_end_step",
        "_fetch_phase",
        "_until_wake",
    )
    _clock: Callable[[], float] | None = None
    _end_step: Callable[[int, str], None] | None = None
    _until_wake = _NEVER
    _fetch_phase = phases.DATA
    _first_line_is_due = False

    @guarded
    def begin_start_up(self) -> None:
        begin_start_up(self, self._settings(), self.sinks)

    @guarded
    def begin_run(self, loop: Loop, setup: RunSetup) -> None:
        end_start_up()
        self.end_run("failed")
        recorder = Recorder(self._clock or time.monotonic)
        if setup.device is not None:
            recorder.use_device(setup.device)
        run = run_of(loop)
        recorder.may_fold = run.world_size == 1
        histories = self.step_history, self.epoch_history
        tracker = Tracker(recorder, loop.stage, run.id, *histories, setup.steps_before)
        self._run = monitored = MonitoredRun(run, self._settings(), recorder, tracker)
        monitored.undo.callback(self._forget_run)
        self.stage, self.undo = loop.stage, monitored.undo
        sinks = list(self.sinks)
        if monitored.leads:
            sinks += sinks_from_environment(self.sinks, setup.served_platforms)
        if self.update_progress_callback is not None:
            sinks.append(PercentSink(self.update_progress_callback))
        monitored.start(sinks, setup)
        self.leads, self.is_logging_rank = monitored.leads, monitored.is_logging_rank
        vars(self)["enter"] = recorder.enter  # So that a mark costs a single call.
        tracker.work.work, vars(self)["count_work"] = self.work, tracker.work.count
        self._end_step = recorder.end_step
        self._until_wake, self._first_line_is_due = _STEPS_BEFORE_FIRST_LINE, True
        if loop.stage != "fit":
            self.evaluating = _EVALUATION_PHASES.get(loop.stage, phases.VALIDATION)
        elif "torch" in sys.modules:
            from ...runtime.pytorch.model_hooks import watch_model  # It imports torch.

            unhook = watch_model(
                recorder,
                setup.model,
                mark_phases=setup.mark_phases,
                after_backward=setup.after_backward,
            )
            monitored.undo.callback(unhook)
        if monitored.leads:
            monitored.pace.start(setup.model, monitored.undo)

    @guarded
    def begin_training(self, start: LoopPosition, learned: object = None) -> None:
        if run := self._open_run:
            run.tracker.begin_training(start)
            if isinstance(learned, dict) and learned.get("format") == FORMAT:
                run.tracker.plans.restore_lengths(learned)
                run.job.resume_from(learned)

    @guarded
    def set_plan(self, plan: Plan) -> None:
        if run := self._open_run:
            given = {
                "epochs": self.num_epoch,
                "epoch_steps": self.num_train_steps,
                "val_steps": self.num_val_steps,
            }
            if self.stage != "fit":
                by_phase = {phases.VALIDATION: self.num_val_steps, phases.TEST: self.num_test_steps}
                given = {"test_steps": by_phase.get(self.evaluating or "", 0)}
            is_first = run.tracker.plans.plan is None
            overrides: dict[str, Any] = {name: count for name, count in given.items() if count}
            run.tracker.set_plan(replace(plan, **overrides))
            if is_first:
                run.send_first()

    @guarded
    def end_run(self, state: State = "finished") -> None:
        end_start_up(failed=state == "failed")
        if run := self._run:
            run.close(state)
            self._kept, self._run = run.read(), None
        self._forget_run()

    @guarded
    def end_abandoned_runs(self) -> None:
        close_abandoned_runs()

    @guarded
    def begin_epoch(self, epoch: int, epoch_step: int = 0) -> None:
        if run := self._open_run:
            # The first epoch may find its loader started, so it says nothing about later ones.
            is_first = run.tracker.train_step == run.tracker.plans.start.step
            self.stay_in(phases.TRAINING_START if is_first else phases.EPOCH_START)
            self._fetch_phase = phases.DATA if is_first else phases.FIRST_FETCH
            run.tracker.begin_epoch(epoch, epoch_step)

    @guarded
    def end_epoch(self, whole: bool = True) -> None:
        if run := self._open_run:
            self.stay_in(phases.EPOCH_END)
            if not run.job.was_signalled():  # The rest of an epoch that it cuts short is not done.
                run.tracker.end_epoch(whole)

    def marker(self, phase: str) -> Callable[..., None] | None:
        return run.recorder.marker(phase) if (run := self._open_run) else None

    def begin_fetch(self, only_after: str | None = None) -> None:
        if only_after is None or (self._run and self._run.recorder.phase_now == only_after):
            self.enter(self._fetch_phase)

    def end_batch(self, count: int = 1, then: str = phases.DATA) -> None:
        if count > 0 and self._end_step:
            self._end_step(count, then)
        else:
            self.enter(then)
        self._fetch_phase = phases.DATA
        self._until_wake -= count
        if self._until_wake <= 0:
            self._wake()

    @guarded
    def begin_validation(self, sanity: bool = False) -> None:
        run = self._open_run
        if run and run.tracker.trains:
            self.end_validation()
            self.evaluating = phases.SANITY_CHECK if sanity else phases.VALIDATION
            self.stay_in(phases.SANITY_CHECK if sanity else phases.VALIDATION_START)
            run.tracker.begin_round(run.recorder.position().since, sanity)

    def end_eval_batch(self, count: int = 1, then: str | None = None) -> None:
        run, phase = self._run, self.evaluating
        if run is None or phase is None or count < 1:
            return
        run.tracker.evaluated.append((count, run.recorder.clock()))
        if phase is not phases.SANITY_CHECK:
            self.enter(then or phase)
        if not run.tracker.trains:
            self._until_wake -= count
            if self._until_wake <= 0:
                self._wake()

    @guarded
    def end_validation(self) -> None:
        run, phase = self._open_run, self.evaluating
        if run and run.tracker.trains and phase is not None:
            self.evaluating = None
            is_sanity = phase is phases.SANITY_CHECK
            self.stay_in(phases.TRAINING_START if is_sanity else phases.VALIDATION_END)
            run.tracker.end_round()

    @guarded
    def stay_in(self, phase: str) -> None:
        phase = self._fetch_phase if phase == phases.DATA else phase
        # Entering twice would split one long stay in two, and the short part would become usual.
        if (run := self._open_run) and run.recorder.phase_now != phase:
            self.enter(phase)
            if not phases.is_regular(phase):
                run.recorder.before_pause()

    def wake_after(self, batches: int) -> None:
        self._until_wake = min(self._until_wake, batches)

    def steps_done(self) -> int:
        return self._run.tracker.train_step if self._run else 0

    def expected_epoch_steps(self, declared: int | None) -> int | None:
        if self._run is None:
            return declared
        length = self._run.tracker.plans.epoch_length
        length.declare(self.num_train_steps or declared)
        return length.expected()

    def learned(self) -> dict[str, Any] | None:
        run = self._open_run
        if run is None:
            return None
        return {"format": FORMAT, **run.tracker.plans.lengths(), **run.job.identity()}

    def has_sink_for(self, platform: str) -> bool:
        return any(getattr(sink, "platform", None) == platform for sink in self.sinks)

    def figures(self) -> dict[str, float]:
        run = self._open_run
        return (run.figures() or {}) if run else {}

    @guarded
    def _wake(self) -> None:
        self._until_wake = _NEVER
        if self._first_line_is_due and (run := self._open_run):
            to_go = _STEPS_BEFORE_FIRST_LINE - run.tracker.batches_seen
            if to_go > 0:
                self._until_wake = to_go
            else:
                self._first_line_is_due = False
                run.log_soon()
        self.on_wake()
