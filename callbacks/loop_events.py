"""The one interface through which an adapter reports its loop, to monitors and profilers alike."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar

from ..formats.progress import State
from ..runtime.progress.plan import LoopPosition, Plan
from ..runtime.run.loop import Loop
from ..runtime.steps import phases
from .portable import Portable


@dataclass(frozen=True, kw_only=True)
class RunSetup:
    """What a run is watched with, where the adapter has it."""

    device: Any = None
    model: Any = None
    mark_phases: bool = False  # Hooks on the model mark forward, backward and the optimizer.
    after_backward: str = phases.OTHER  # The phase that those hooks mark after backward.
    steps_before: int = 0  # Of a training whose percentage this test continues.
    served_platforms: Collection[str] = ()  # Those that the framework itself reports to.
    why_no_traces: str | None = None
    resumed_from: str | None = None  # A checkpoint in the folder that is its run's `root`.


class LoopEvents(Portable):
    """A callback overrides the events that it needs, and an adapter uses nothing else of it.

    Events come on the training thread. None raises, and outside a run none does anything.
    """

    times_phases: ClassVar[bool] = False
    """False for a profiler, which needs no plan, no phase and no fetch."""

    # The facts that an adapter may ask back. Outside a run they have these values.
    _live: ClassVar[tuple[str, ...]] = ("stage", "evaluating", "undo", "leads", "is_logging_rank")
    stage: str | None = None
    evaluating: str | None = None  # The phase of the validation, test or prediction under way.
    undo: ExitStack | None = None  # Closed as the run ends. It is there once training has begun.
    leads: bool = False  # True for the first of a run's monitors.
    is_logging_rank: bool = False

    def begin_start_up(self) -> None:
        """The framework prepares a run, which may hang before it can begin."""

    def begin_run(self, loop: Loop, setup: RunSetup) -> None:
        """A run that is still open ends as failed."""

    def begin_training(self, start: LoopPosition, learned: object = None) -> None:
        """Steps follow, from `start`. `learned` is what `learned()` gave before a resume."""

    def set_plan(self, plan: Plan) -> None:
        """Give or replace the plan."""

    def end_training(self) -> None:
        """No more steps come. An adapter that ends the run at once need not say so."""

    def end_run(self, state: State = "finished") -> None:
        """Waits, for a bounded time, until the results are delivered.

        "running" says that the framework tries again at once, in a new run.
        """

    def end_abandoned_runs(self) -> None:
        """Call it before relying on `stage`, where an exception ends a loop without a hook."""

    def begin_epoch(self, epoch: int, epoch_step: int = 0) -> None:
        """`epoch` counts from 0. `epoch_step` is the number of its batches done before a resume."""

    def end_epoch(self, whole: bool = True) -> None:
        """An epoch that a limit cut short is not `whole`, and its length is not learned."""

    def enter(self, phase: str) -> None:
        """A phase begins. This is the mark for the hooks of every step."""

    def marker(self, phase: str) -> Callable[..., None] | None:
        """A whole hook that enters the phase, until the run ends. None if no phase is timed."""

    def stay_in(self, phase: str) -> None:
        """A phase begins, unless it is the present one. DATA stands for any kind of fetch."""

    def begin_fetch(self, only_after: str | None = None) -> None:
        """The next batch is being loaded. With `only_after`, any other phase goes on instead."""

    def count_work(self, batch: Any) -> None:
        """Give each training batch before its step ends, for the samples and tokens a second."""

    def begin_batch(self) -> None:
        self.enter(phases.FORWARD)

    def end_batch(self, count: int = 1, then: str = phases.DATA) -> None:
        """`count` training batches have ended, and the phase `then` begins."""

    def begin_validation(self, sanity: bool = False) -> None:
        """An evaluation inside a fit begins."""

    def end_eval_batch(self, count: int = 1, then: str | None = None) -> None: ...

    def end_validation(self) -> None: ...

    def begin_checkpoint(self) -> None:
        """Its phase lasts until the next mark, since hooks after the write may upload it."""
        self.stay_in(phases.CHECKPOINT)

    def end_checkpoint(self) -> None: ...

    def wake_after(self, batches: int) -> None:
        """Ask for a call of `on_wake`, at the latest when this many more batches have ended."""

    def on_wake(self) -> None:
        """An adapter overrides this with work that costs too much for every step."""

    def steps_done(self) -> int:
        """Training batches, with those before a resume."""
        return 0

    def expected_epoch_steps(self, declared: int | None) -> int | None:
        """An epoch's length: as the framework declares it, unless a whole epoch showed another."""
        return declared

    def learned(self) -> dict[str, Any] | None:
        """Plain values for the framework's checkpoint."""

    def has_sink_for(self, platform: str) -> bool:
        return False

    def figures(self) -> dict[str, float]:
        """Numbers for the framework's logger. Empty on other ranks, and for a second monitor."""
        return {}
