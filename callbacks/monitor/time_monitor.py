"""The TimeMonitor for any loop, driven by Keras-style calls."""

from typing import Any

from ...runtime.progress.plan import Plan
from ...runtime.run.loop import Loop
from ..loop_events import RunSetup
from .base import BaseMonitor


class TimeMonitor(BaseMonitor):
    """Answers the calls of OpenVINO Training Extensions' TimeMonitorCallback.

    The `num_*` arguments are the plan. Test batches between `on_train_begin` and `on_train_end`
    are validation. The `num_test_steps` that follow belong to the same percentage.
    """

    def on_train_begin(self, logs: Any = None) -> None:
        self.begin_run(Loop(owner=self, framework="calls"), RunSetup())
        self.set_plan(Plan(test_steps=self.num_test_steps))

    def on_train_end(self, logs: Any = None) -> None:
        self.end_validation()
        self.end_run()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._keep_training()
        self.begin_epoch(epoch)
        self.begin_fetch()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.end_validation()
        self.end_epoch()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self.stage is None or self.evaluating:
            self._keep_training()
        self.begin_batch()
        self.count_work(batch)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.end_batch()

    def on_test_begin(self, logs: Any = None) -> None:
        if self.stage is None:
            last = self.progress
            follows_training = last.run_id and last.stage == "fit" and not last.ended
            before = last.step if follows_training else 0
            loop = Loop(owner=self, framework="calls", stage="test")
            self.begin_run(loop, RunSetup(steps_before=before))
            self.set_plan(Plan(test_steps=None))
        else:
            self.begin_validation()

    def on_test_end(self, logs: Any = None) -> None:
        if self.stage == "test":
            self.end_run()
        self.end_validation()

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self.evaluating and (self.stage is not None or not self.progress.ended):
            self.on_test_begin()

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self.end_eval_batch()
        # These callers need not say when a test ends.
        if self.stage == "test":
            progress = self.progress
            if progress.step == progress.steps:
                self.end_run()

    def _keep_training(self) -> None:
        if self.stage != "fit":
            self.end_run()
            self.on_train_begin()
        self.end_validation()
