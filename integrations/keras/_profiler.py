"""The profiler callbacks for Keras. Only begin hooks are sure to run on the training thread."""

from __future__ import annotations

from typing import Any

import keras

from ...callbacks.profiler import dist_profiler, scheduled_profiler
from ...common.guard import guarded
from .._intercept import intercept
from ._plan import Passes, first_step, liveness_of, passes_of


class ScheduledProfiler(scheduled_profiler.ScheduledProfiler, keras.callbacks.Callback):  # type: ignore[misc]
    __doc__ = scheduled_profiler.ScheduledProfiler.__doc__

    _passes: Passes | None = None
    _first_epoch = _pass = _before_epoch = 0
    _batch: int | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self.end_run(failed=True)
        self._passes = self._batch = None

    @guarded
    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._passes is None:  # Only now is the first epoch known: BackupAndRestore moves it.
            backend = keras.backend.backend()
            self._passes = passes_of("fit", self._model, self.params)
            self._first_epoch, self._before_epoch = epoch, first_step(self._passes, epoch)
            self.begin_run(
                framework=f"Keras on {backend}",
                step=self._before_epoch,
                unavailable=None
                if backend == "torch"
                else "torch.profiler cannot see that backend",
                still_running=liveness_of("fit"),
            )
            if self._profiling:
                for name in ("save", "save_weights"):
                    intercept(self._profiling.undo, self._model, name, self.call_left_out)
        self._pass = epoch - self._first_epoch
        self.leave_out(False)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._batch = batch
        self.mark_step(self._before_epoch + batch)

    def on_test_begin(self, logs: Any = None) -> None:
        self.mark_step(self._done())
        self.leave_out(True)

    def on_test_end(self, logs: Any = None) -> None:
        self.leave_out(False)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._before_epoch, self._batch = self._done(), None
        self.mark_step(self._before_epoch)
        self.leave_out(True)

    def on_train_end(self, logs: Any = None) -> None:
        self.end_run()

    def _done(self) -> int:
        if self._passes is None or self._batch is None:
            return self._before_epoch
        return self._before_epoch + self._passes.done_after(self._pass, self._batch)


class DistProfiler(ScheduledProfiler, dist_profiler.DistProfiler):
    __doc__ = dist_profiler.DistProfiler.__doc__
