"""What users see of every TimeMonitor: its arguments and its readings."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from ...common.arguments import number, optional_callable, optional_folder, whole_number
from ...common.guard import shielded
from ...formats.progress import Progress
from ...formats.stall_report import StallReport
from ...runtime.progress.sink_worker import Sink
from ...runtime.progress.tracker import Readings
from ...runtime.pytorch.flight_recorder import switch_on
from ...runtime.stalls.timer import Limits
from ...runtime.stalls.watch import check_on_stall
from ..loop_events import LoopEvents
from .monitored_run import MonitoredRun, MonitorSettings
from .start_up import is_one_of_several_ranks


class MonitorSurface(LoopEvents):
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
    hears_of_pauses: ClassVar[bool] = True
    """False where nothing marks a validation or a checkpoint."""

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

    def __copy__(self) -> MonitorSurface:
        twin = super().__copy__()
        twin._run, twin._kept = None, self._read()
        return twin


def _check_sinks(sinks: object) -> tuple[Sink, ...]:
    complaint = "sinks must be a list of callables that take a Progress, not {!r}"
    if isinstance(sinks, str | bytes) or not isinstance(sinks, Iterable):
        raise TypeError(complaint.format(sinks))
    checked = tuple(sinks)
    for sink in checked:
        if not callable(sink) or isinstance(sink, type):
            raise TypeError(complaint.format([sink]))
    return checked
