"""Feeds the watch on a run's pace with all that this rank knows of its steps."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from ...common.guard import shielded
from ...formats.events import Loss
from ...runtime.progress.tracker import Tracker
from ...runtime.pytorch.backend import TorchBackend
from ...runtime.run.output import Output
from ...runtime.run.run import Run
from ...runtime.steps.recorder import Recorder, Step
from ...runtime.stragglers.cpu_time import CpuTime
from ...runtime.stragglers.layout import PipelineRole
from ...runtime.stragglers.step_log import RankFacts
from ...runtime.stragglers.watch import PaceWatch
from ...runtime.stragglers.wording import losses_line

if TYPE_CHECKING:
    from ...runtime.pytorch.pipelines import PipelineWatch


class RunPace:
    """Make it on the training thread. None of its methods raises."""

    def __init__(self, run: Run, output: Output, recorder: Recorder, tracker: Tracker) -> None:
        self._run, self._recorder, self._tracker = run, recorder, tracker
        self.losses: list[Loss] = []
        """The largest of the whole run, once it has ended. Only rank 0 knows them."""
        self._cpu = CpuTime(recorder.clock)
        self._pipeline: PipelineWatch | None = None
        self._first_steps: list[Step] = []
        self._role = PipelineRole()
        self._is_watching = False
        self.watch = PaceWatch(
            run.link, self._facts, lambda finding: run.report(finding, output), recorder.clock
        )

    def start(self, model: Any, undo: ExitStack) -> None:
        """Call it after the hooks that last: its own are then on top, and can come off early."""
        run = self._run
        with shielded("learning the job's layout"):
            if (
                self._tracker.trains
                and run.link.has_store
                and isinstance(run.backend, TorchBackend)
            ):
                from ...runtime.pytorch.pipelines import PipelineWatch  # It imports torch.

                self._pipeline = PipelineWatch(model, self._recorder.clock, undo)
        self._is_watching = run.link.has_store or run.rank == 0
        if self._is_watching and self._tracker.trains:
            undo.enter_context(self.watch.collections)

    def follow(self, steps: list[Step], is_profiling: bool, final: bool) -> None:
        if not self._is_watching:
            return
        if steps and self._pipeline and not final:
            with shielded("learning the job's layout"):
                self._learn_role(self._pipeline, steps)
        with shielded("watching the pace"):
            if steps:
                self._add(steps, is_profiling)
            if final:
                self._conclude()
            elif self._run.link.has_store:
                self.watch.exchange(self._recorder.position())

    def _add(self, steps: list[Step], is_profiling: bool) -> None:
        pauses, (running, starved) = self._tracker.pauses, self._cpu.shares()
        computing = running if self._recorder.device_type in (None, "cpu") else None
        spans = [pauses.popleft() for _ in range(len(pauses))]
        self.watch.add(steps, starved, is_profiling, computing, spans)

    def _conclude(self) -> None:
        self.losses = self.watch.losses() if self._run.rank == 0 else []
        if self.losses:
            self._run.last_lines.append(losses_line(self.losses))

    def _learn_role(self, pipeline: "PipelineWatch", steps: list[Step]) -> None:
        """From the second step: in the first, stages also exchange their shapes."""
        self._first_steps += steps[:2]
        if len(self._first_steps) >= 2:
            self._pipeline = None
            self._role = pipeline.role(self._first_steps[0].ended, self._first_steps[1])

    def _facts(self) -> RankFacts:
        sees_waiting = self._recorder.sees_waiting or self._run.world_size == 1
        return RankFacts(self._run.host, self._role, sees_waiting, self._tracker.work.recent_work())
