"""ScheduledProfiler: records torch.profiler windows, whatever the training framework."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from ...common import arguments
from ...common.guard import guarded, report_fault
from ...common.log import warn, warn_once
from ...formats.progress import State
from ...runtime.profiling import settings
from ...runtime.profiling.schedule import Schedule
from ...runtime.progress.plan import LoopPosition
from ...runtime.pytorch.backend import backend_for
from ...runtime.run.loop import Loop
from ...runtime.run.run import run_of
from ...runtime.steps import phases
from ..loop_events import LoopEvents, RunSetup

if TYPE_CHECKING:
    from .profiler_run import ProfilerRun


class ScheduledProfiler(LoopEvents):
    """Records windows of training steps: on a schedule, or when triggered.

    Args:
        skip_first, wait, warmup, active, repeat: As in `torch.profiler.schedule`, counted in
            batches from where this run starts or resumes. `repeat=0` goes on to the end.
        skip_first_wait: True leaves out the `wait` before the first window.
        scheduled: False leaves only the windows of `stepwatch trigger` and `on_slowdown`.
        level: "comm" keeps the sizes of communication only, "ops" the shapes of every
            operator, and "full" adds memory and Python stacks.
        record_shapes, profile_memory, with_stack, with_flops, with_modules: Each overrides the
            level, with torch.profiler's meaning.
        max_events: A window ends early once it holds this many operators and annotations.
        ranks: Those that record, or "all". By default all of a small job, and 64 of a larger one.
        export_type: The forms of DistProfiler's analysis: "text", "db" or a list of both.
        worker_name: Begins each trace's file name. By default the host and the process id.
        metadata: Stored in every trace. Anything that JSON can hold.
        on_trace_ready: Called with each finished trace's path, on a background thread.
        on_slowdown: Record a window when the TimeMonitor finds a slowdown or a straggler.
        cooldown_seconds: The least time between two such windows.
        keep_last: Keep only this many of the run's windows.
        keep_traces: False deletes each trace once DistProfiler has analysed it.
        gather_seconds: How long rank 0 waits for the other ranks' summaries of a window.
        finish_seconds: How long the end of the run waits for traces and their analysis.
        output_dir: The run folder, as a path or an fsspec URL.
    """

    _live: ClassVar[tuple[str, ...]] = ("_loop", "_profiling")
    _loop: Loop | None = None
    _profiling: ProfilerRun | None = None
    _done = 0
    _user_callables = ("on_trace_ready",)
    _analyses: ClassVar[bool] = False

    def __init__(
        self,
        *,
        skip_first: int = 5,
        wait: int = 0,
        warmup: int = 2,
        active: int = 3,
        repeat: int = 1,
        skip_first_wait: bool = False,
        scheduled: bool = True,
        level: str = "comm",
        record_shapes: bool | None = None,
        profile_memory: bool | None = None,
        with_stack: bool | None = None,
        with_flops: bool | None = None,
        with_modules: bool | None = None,
        max_events: int = 200_000,
        ranks: Iterable[int] | Literal["all"] | None = None,
        export_type: str | Sequence[str] = ("text",),
        worker_name: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        on_trace_ready: Callable[[str], object] | None = None,
        on_slowdown: bool = False,
        cooldown_seconds: float = 600.0,
        keep_last: int | None = None,
        keep_traces: bool = True,
        gather_seconds: float = 120.0,
        finish_seconds: float = 300.0,
        output_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        export_types = settings.export_types(export_type)
        if self._analyses and record_shapes is False:
            warn("the analysis needs the sizes of collectives, so only those are recorded")
        if not self._analyses and not arguments.flag("keep_traces", keep_traces):
            warn("ScheduledProfiler makes no analysis, so keep_traces=True is used")
        if not self._analyses and "db" in export_types:
            warn("ScheduledProfiler writes traces only; use DistProfiler for export_type='db'")
        overrides = {
            "record_shapes": None if self._analyses and record_shapes is False else record_shapes,
            "profile_memory": profile_memory,
            "with_stack": with_stack,
            "with_flops": with_flops,
            "with_modules": with_modules,
        }
        options = settings.torch_options(level, overrides)
        wants_shapes = level != "comm" if record_shapes is None else record_shapes
        if skip_first_wait in (0, 1):  # As torch takes it.
            skip_first_wait = bool(skip_first_wait)
        if keep_last is not None:
            keep_last = arguments.whole_number("keep_last", keep_last, 1)
        self._settings = settings.Settings(
            schedule=Schedule(
                arguments.whole_number("skip_first", skip_first),
                arguments.whole_number("wait", wait),
                arguments.whole_number("warmup", warmup),
                arguments.whole_number("active", active, 1),
                arguments.whole_number("repeat", repeat),
                arguments.flag("skip_first_wait", skip_first_wait),
                arguments.flag("scheduled", scheduled),
            ),
            level=level,
            torch_options=options,
            operator_shapes=wants_shapes or options["with_flops"],
            export_types=export_types,
            worker_name=settings.worker_name(worker_name),
            metadata=settings.plain_metadata(metadata),
            on_slowdown=arguments.flag("on_slowdown", on_slowdown),
            cooldown_seconds=arguments.number("cooldown_seconds", cooldown_seconds),
            max_events=arguments.whole_number("max_events", max_events, 1),
            ranks=settings.ranks(ranks),
            keep_last=keep_last,
            keep_traces=arguments.flag("keep_traces", keep_traces) or not self._analyses,
            gather_seconds=arguments.number("gather_seconds", gather_seconds, above=True),
            finish_seconds=arguments.number("finish_seconds", finish_seconds, above=True),
            output_dir=arguments.optional_folder("output_dir", output_dir),
        )
        self.on_trace_ready = arguments.optional_callable("on_trace_ready", on_trace_ready)

    @guarded
    def begin_run(self, loop: Loop, setup: RunSetup) -> None:
        self.end_run("failed")
        self.stage, reason = loop.stage, setup.why_no_traces
        if reason is None:
            self._loop = loop
        elif loop.stage == "fit" and backend_for(loop.rank, loop.world_size).rank == 0:
            warn_once(f"{type(self).__name__} records nothing in {loop.framework}: {reason}")

    @guarded
    def begin_training(self, start: LoopPosition, learned: object = None) -> None:
        """Only now is the run joined, since the schedule counts from `start`."""
        loop, self._loop, self._done = self._loop, None, start.step
        if loop is None:
            return
        from .profiler_run import ProfilerRun  # It imports torch.

        self._profiling = ProfilerRun(
            run_of(loop), self._settings, start.step, self.on_trace_ready, self._analyses
        )
        self.undo = self._profiling.undo
        self.end_batch(0)

    def end_batch(self, count: int = 1, then: str = phases.DATA) -> None:
        profiling = self._profiling
        if profiling is not None:
            self._done += count
            try:
                profiling.mark_step(self._done)
            except Exception as error:  # noqa: BLE001  (too hot for @guarded)
                report_fault("profiling", error)

    def begin_epoch(self, epoch: int, epoch_step: int = 0) -> None:
        self._leave_out(False)

    def end_epoch(self, whole: bool = True) -> None:
        self._leave_out(True)

    def begin_validation(self, sanity: bool = False) -> None:
        self.evaluating = phases.VALIDATION
        self._leave_out(True)

    def end_validation(self) -> None:
        self.evaluating = None
        self._leave_out(False)

    def begin_checkpoint(self) -> None:
        self._leave_out(True)

    def end_checkpoint(self) -> None:
        self._leave_out(False)

    @guarded
    def end_training(self) -> None:
        if self._profiling is not None:
            self._profiling.windows.stop()

    @guarded
    def end_run(self, state: State = "finished") -> None:
        profiling = self._profiling
        self._forget_run()
        if profiling is not None:
            profiling.end(state != "finished")

    @guarded
    def _leave_out(self, begins: bool) -> None:
        """Work that is no training begins or ends. The next step's end ends it too."""
        if self._profiling is not None:
            self._profiling.windows.leave_out(begins)
