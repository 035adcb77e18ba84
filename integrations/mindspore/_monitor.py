"""Turns MindSpore's hooks into LoopEvents."""

import os
import sys
from collections.abc import Callable
from typing import Any, ClassVar

from mindspore import train

from ...callbacks.loop_events import LoopEvents, RunSetup
from ...callbacks.monitor.base import BaseMonitor
from ...common.frames import find_call
from ...common.guard import guarded
from ...runtime.progress.plan import Plan
from ...runtime.run.loop import Loop
from ...runtime.run.sections import open_section
from ...runtime.steps import phases
from ...runtime.steps.timeline import Section
from .._patching import apply_patches
from ._patches import PATCHES
from ._plan import training_plan


# `Model.fit` hides its evaluations from any class named TimeMonitor that is not one of its own.
class MindSporeAdapter(LoopEvents, train.TimeMonitor):  # type: ignore[misc]
    _live: ClassVar[tuple[str, ...]] = ("_trained", "_after_batch")
    _trained = 0  # MindSpore's count of steps. In sink mode it jumps by a sink's size.
    _after_batch = phases.DATA

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """An exception skips the hooks, and comes here. So does the end of each evaluation."""
        if error_type is not None:
            self.end_run("failed")

    @guarded
    def on_train_begin(self, run_context: Any) -> None:
        state = run_context.original_args()
        self._begin("fit", state)
        call = find_call("_train", package="mindspore").variables
        plan, start = training_plan(state, call)
        self.begin_training(start)
        self.set_plan(plan)
        self._trained = state.cur_step_num
        if not self.undo:
            return
        saver = sys.modules[train.ModelCheckpoint.__module__]
        apply_patches(self.undo, self, saver, PATCHES["ModelCheckpoint's module"])
        # In sink mode the device fetches its own data.
        if state.dataset_sink_mode or apply_patches(
            self.undo, self, call.get("list_callback"), PATCHES["CallbackManager"]
        ):
            self._after_batch = phases.OTHER

    @guarded
    def on_train_epoch_begin(self, run_context: Any) -> None:
        state = run_context.original_args()
        self.begin_epoch(state.cur_epoch_num - 1)
        if not state.dataset_sink_mode:
            self.begin_fetch()

    @guarded
    def on_train_step_begin(self, run_context: Any) -> None:
        self.enter(phases.OTHER)  # One call runs forward, backward and the optimizer.
        if not (state := run_context.original_args()).dataset_sink_mode:
            self.count_work(state.train_dataset_element)

    @guarded
    def on_train_step_end(self, run_context: Any) -> None:
        before, self._trained = self._trained, run_context.original_args().cur_step_num
        self.end_batch(self._trained - before, self._after_batch)

    @guarded
    def on_train_epoch_end(self, run_context: Any) -> None:
        self.end_epoch(whole=not run_context.get_stop_requested())

    def on_train_end(self, run_context: Any) -> None:
        self.end_run()

    @guarded
    def on_eval_begin(self, run_context: Any) -> None:
        if self.stage != "fit":
            state = run_context.original_args()
            self._begin("test", state)
            self.set_plan(Plan(test_steps=state.batch_num))
        self.begin_validation()

    def on_eval_epoch_begin(self, run_context: Any) -> None:
        """The base class would start its own clock."""

    def on_eval_step_end(self, run_context: Any) -> None:
        self.end_eval_batch()

    def on_eval_epoch_end(self, run_context: Any) -> None:
        """The base class would print its own times."""

    def on_eval_end(self, run_context: Any) -> None:
        if self.stage == "fit":
            self.end_validation()
        else:
            self.end_run()

    def _begin(self, stage: str, state: Any) -> None:
        # msrun sets these for every worker, and so does a launch from a rank table.
        size = int(os.environ.get("RANK_SIZE") or os.environ.get("MS_WORKER_NUM") or 1)
        rank = _own_rank() if size > 1 else 0
        loop = Loop(
            owner=state.network, framework="MindSpore", stage=stage, rank=rank, world_size=size
        )
        self.begin_run(loop, RunSetup())

    def _fetch_afterwards(self, hooks: Callable[[Any], None], run_context: Any) -> None:
        hooks(run_context)
        self.begin_fetch(only_after=phases.OTHER)

    def _save(self, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with open_section(Section(phases.CHECKPOINT)):
            return save(*args, **kwargs)


def _own_rank() -> int:
    """Without `--node_rank`, msrun leaves the ranks to be given out as the job connects."""
    from mindspore import communication

    joined = communication.GlobalComm.INITED
    return int(communication.get_rank() if joined else os.environ.get("RANK_ID", 0))


class TimeMonitor(BaseMonitor, MindSporeAdapter):
    __doc__ = BaseMonitor.__doc__
