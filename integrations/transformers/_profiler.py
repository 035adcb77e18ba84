"""The profiler callbacks for the Hugging Face Trainer."""

from __future__ import annotations

from typing import Any

from transformers import TrainerCallback

from ...callbacks.liveness import frame_liveness
from ...callbacks.profiler import dist_profiler, scheduled_profiler
from ...common.guard import guarded
from .._callers import calling_locals
from .._intercept import intercept
from ._plan import FRAMEWORK, TRAINING_LOOP, run_place


class ScheduledProfiler(scheduled_profiler.ScheduledProfiler, TrainerCallback):
    __doc__ = scheduled_profiler.ScheduledProfiler.__doc__

    @guarded
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        on_xla = args.device.type == "xla"
        self.begin_run(
            framework=FRAMEWORK,
            step=state.global_step,
            unavailable="torch.profiler cannot see XLA devices" if on_xla else None,
            still_running=frame_liveness(TRAINING_LOOP),
            **run_place(args),
        )
        trainer = calling_locals("transformers", TRAINING_LOOP)[1].get("self")
        if self._profiling and trainer is not None:
            for name in ("evaluate", "predict", "_save_checkpoint"):
                intercept(self._profiling.undo, trainer, name, self.call_left_out)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.leave_out(False)

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.leave_out(True)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.mark_step(state.global_step)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.end_run()


class DistProfiler(ScheduledProfiler, dist_profiler.DistProfiler):
    __doc__ = dist_profiler.DistProfiler.__doc__
