"""What every TimeMonitor is: its arguments, its readings, and what it does at a loop's events."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, ClassVar

from ...common.arguments import number, optional_callable, optional_folder, whole_number
from ...common.guard import guarded, shielded
from ...formats.progress import Progress, State
from ...formats.stall_report import StallReport
from ...formats.version import FORMAT
from ...runtime.progress.plan import LoopPosition, Plan
from ...runtime.progress.platform_sinks import sinks_from_environment
from ...runtime.progress.sink_worker import PercentSink, Sink
from ...runtime.progress.tracker import Readings, Tracker
from ...runtime.pytorch.flight_recorder import switch_on
from ...runtime.run.loop import Loop
from ...runtime.run.run import close_abandoned_runs, run_of
from ...runtime.stalls.timer import Limits
from ...runtime.stalls.watch import check_on_stall
from ...runtime.steps import phases
from ...runtime.steps.recorder import Recorder
from ..loop_events import LoopEvents, RunSetup
from .monitored_run import MonitoredRun, MonitorSettings
from .start_up import begin_start_up, end_start_up, is_one_of_several_ranks

_STEPS_BEFORE_FIRST_LINE = 5
_NEVER = 1 << 29
_EVALUATION_PHASES = {"test": phases.TEST, "predict": phases.PREDICT}


class BaseMonitor(LoopEvents):
    """Progress, ETA, hangs and stragglers of a training job.

    Args:
        num_epoch, num_train_steps, num_val_steps, num_test_steps: The number of epochs, and the
            batches of an epoch, a validation and a test. 0 asks the framework.
        epoch_history, step_history: How many epochs and batches the averages cover.
        update_progress_callback: Called with the percentage, on rank 0, off the training thread.
        sinks: Each is called with a `Progress`, in the same way.
        progress_seconds: The least time between updates. The first and the last always go out.
        log_seconds: The time between progress lines in the log.
        stall_seconds, stall_factor: A step's phase stalls once it has lasted longer than both
            the seconds and the factor times its usual time. A rare phase is then only slow.
        grace_seconds: The limit for a rare phase, and for one with no usual time yet.
        on_stall: "log", "abort", or a function that takes the `StallReport`.
        abort_seconds: How long a stall lasts before "abort" acts. By default 10 x stall_seconds.
        work: Gives this rank's tokens in a training batch, as a number or a tensor.
        output_dir: The run folder. By default `stepwatch/<run id>` in the framework's folder.
    """

    _user_callables = ("update_progress_callback", "sinks", "on_stall", "work")
    times_phases = True
    hears_of_pauses: ClassVar[bool] = True
    """False where nothing marks a validation or a checkpoint."""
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

    def __init__(
        self,
        num_epoch: int = 0,
        num_train_steps: int = 0,
        num_val_steps: int = 0,
        num_test_steps: int = 0,
        epoch_history: int = 5,
        step_history: int = 50,
        update_progress_callback: Callable[[float], object] | None = None,
        *,
        sinks: Iterable[Sink] = (),
        progress_seconds: float = 1.0,
        log_seconds: float = 60.0,
        stall_seconds: float = 30.0,
        stall_factor: float = 20.0,
        grace_seconds: float = 600.0,
        on_stall: str | Callable[[StallReport], object] = "log",
        abort_seconds: float | None = None,
        work: Callable[[Any], Any] | None = None,
        output_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        self.num_epoch = whole_number("num_epoch", num_epoch)
        self.num_train_steps = whole_number("num_train_steps", num_train_steps)
        self.num_val_steps = whole_number("num_val_steps", num_val_steps)
        self.num_test_steps = whole_number("num_test_steps", num_test_steps)
        self.epoch_history = whole_number("epoch_history", epoch_history, least=1)
        self.step_history = whole_number("step_history", step_history, least=1)
        self.update_progress_callback: Callable[[float], object] | None = optional_callable(
            "update_progress_callback", update_progress_callback
        )
        self.sinks = _check_sinks(sinks)
        self.progress_seconds = number("progress_seconds", progress_seconds)
        self.log_seconds = number("log_seconds", log_seconds)
        self.stall_seconds = number("stall_seconds", stall_seconds, above=True)
        self.stall_factor = number("stall_factor", stall_factor)
        self.grace_seconds = number("grace_seconds", grace_seconds, above=True)
        self.on_stall = check_on_stall(on_stall)
        self.abort_seconds = (
            None if abort_seconds is None else number("abort_seconds", abort_seconds)
        )
        self.work: Callable[[Any], Any] | None = optional_callable("work", work)
        self.output_dir = optional_folder("output_dir", output_dir)
        self._run: MonitoredRun | None = None
        train_steps = self.num_epoch * self.num_train_steps
        steps = train_steps + self.num_epoch * self.num_val_steps + self.num_test_steps
        before_a_run = Progress(
            percent=0.0,
            train_steps=train_steps or None,
            epochs=self.num_epoch or None,
            steps=steps if train_steps else None,
        )
        self._kept = Readings(before_a_run)
        with shielded("preparing to watch"):
            switch_on()
            if is_one_of_several_ranks():
                self.begin_start_up()

    # Steps below are batches of training, validation and test together.

    @property
    def progress(self) -> Progress:
        return self._read().progress

    def get_progress(self) -> float | None:
        """The percentage, or None while the run's length cannot be known."""
        return self.progress.percent

    @property
    def average_step(self) -> float | None:
        return self._read().average_step

    @property
    def average_epoch(self) -> float | None:
        return self._read().average_epoch

    @property
    def current_step(self) -> int:
        return self.progress.step

    @property
    def total_steps(self) -> int | None:
        return self.progress.steps

    @property
    def current_epoch(self) -> int:
        """The epoch under way, from 1."""
        return self.progress.epoch

    @property
    def total_epochs(self) -> int | None:
        return self.progress.epochs

    @property
    def is_running(self) -> bool:
        return self._open_run is not None

    @property
    def is_training(self) -> bool:
        """True during a fit, except in its validations."""
        return self.stage == "fit" and self.evaluating is None

    def is_stalling(self) -> bool:
        return self._run is not None and self._run.is_stalling()

    def _settings(self) -> MonitorSettings:
        abort_seconds = (
            10 * self.stall_seconds if self.abort_seconds is None else self.abort_seconds
        )
        limits = self.stall_seconds, self.stall_factor, self.grace_seconds, abort_seconds
        return MonitorSettings(
            limits=Limits(*limits, self.on_stall == "abort", not self.hears_of_pauses),
            on_stall=self.on_stall,
            progress_seconds=self.progress_seconds,
            log_seconds=self.log_seconds,
            output_dir=self.output_dir,
        )

    def _read(self) -> Readings:
        run = self._run
        return self._kept if run is None else run.read()

    @property
    def _open_run(self) -> MonitoredRun | None:
        run = self._run
        return run if run is not None and run.final is None else None

    def __copy__(self) -> BaseMonitor:
        twin = super().__copy__()
        twin._run, twin._kept = None, self._read()
        return twin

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


def _check_sinks(sinks: object) -> tuple[Sink, ...]:
    complaint = "sinks must be a list of callables that take a Progress, not {!r}"
    if isinstance(sinks, str | bytes) or not isinstance(sinks, Iterable):
        raise TypeError(complaint.format(sinks))
    checked = tuple(sinks)
    for sink in checked:
        if not callable(sink) or isinstance(sink, type):
            raise TypeError(complaint.format([sink]))
    return checked
