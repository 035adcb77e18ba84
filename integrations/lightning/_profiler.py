"""The profiler callbacks for Lightning, in either namespace."""

from __future__ import annotations

from typing import Any

from ...callbacks.profiler import dist_profiler, scheduled_profiler
from ...common.guard import guarded
from .._intercept import intercept
from ._base import LightningCallback, run_place


class ScheduledProfiler(scheduled_profiler.ScheduledProfiler, LightningCallback):
    __doc__ = scheduled_profiler.ScheduledProfiler.__doc__

    _done = 0

    @guarded
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._done = trainer.fit_loop.epoch_loop.batch_progress.total.processed
        self.begin_run(
            framework="Lightning",
            step=self._done,
            unavailable=_why_unavailable(trainer),
            **run_place(trainer),
        )
        if self._profiling:
            undo = self._profiling.undo
            intercept(undo, trainer.fit_loop.epoch_loop.val_loop, "run", self.call_left_out)
            intercept(undo, trainer, "save_checkpoint", self.call_left_out)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self.leave_out(False)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self.leave_out(True)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._done += 1
        self.mark_step(self._done)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.stop_recording()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.end_run()  # The last hook, so that the log ends with the verdict.

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.end_run(failed=True)


class DistProfiler(ScheduledProfiler, dist_profiler.DistProfiler):
    __doc__ = dist_profiler.DistProfiler.__doc__


def _why_unavailable(trainer: Any) -> str | None:
    if any(kind.__name__ == "PyTorchProfiler" for kind in type(trainer.profiler).__mro__):
        return "the Trainer has another profiler (profiler='pytorch'), and a process can have one"
    if trainer.strategy.root_device.type == "xla":
        return "torch.profiler cannot see XLA devices"
    return None
