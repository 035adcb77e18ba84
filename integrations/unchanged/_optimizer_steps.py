"""The loop of a plain PyTorch script, of which only the optimizer's steps can be seen."""

import os
import threading
import weakref
from collections.abc import Callable
from importlib import import_module
from typing import Any

from ...callbacks.loop_events import RunSetup
from ...callbacks.monitor.base import BaseMonitor
from ...common.arguments import whole_number
from ...common.frames import find_call
from ...common.guard import guarded
from ...runtime.progress.plan import LoopPosition, Plan
from ...runtime.run.loop import Loop
from ...runtime.run.run import run_of_this_thread
from ...runtime.steps import phases

_STEPS_BEFORE_A_SUCCESSOR = 8


def steps_taken(optimizer: Any) -> int:
    """After its first step here. Adam and its like bring their count along through a resume."""
    counts = (each.get("step", 0) for each in optimizer.state.values() if isinstance(each, dict))
    # Reading a count on a device would wait for that, or spoil a graph's capture.
    on_host = (each for each in counts if isinstance(each, int) or getattr(each, "is_cpu", False))
    return max([1, *(int(each) for each in on_host if getattr(each, "ndim", 0) == 0)])


class _UnmarkedMonitor(BaseMonitor):
    hears_of_pauses = False


class OptimizerSteps:
    """Of several optimizers the first counts, until only others step."""

    def __init__(self, options: dict[str, Any], steps: int | None) -> None:
        self._plan = Plan(max_steps=None if steps is None else whole_number("steps", steps))
        self._monitor = _UnmarkedMonitor(**options)
        self._hooked: weakref.WeakSet[Any] = weakref.WeakSet()
        self._counted = self._steps_of_others = 0
        self._own_run: object = None
        self._thread: int | None = None
        self._pid = os.getpid()
        self._is_compiling: Callable[[], bool] = bool

    def __enter__(self) -> None:
        self._monitor.begin_start_up()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
        self._thread = None
        self._monitor.end_training()
        self._monitor.end_run("failed" if failed else "finished")

    @guarded
    def hook_optimizers(self, torch: Any) -> None:
        self._is_compiling = import_module("torch.compiler").is_compiling
        import_module("torch.optim.optimizer").register_optimizer_step_pre_hook(self._before_step)

    def fetch(self, wrapped: Callable[..., Any], loader: Any, args: Any, kwargs: Any) -> Any:
        if not self._is_in_charge():
            return wrapped(*args, **kwargs)
        # A loader's first batch waits for its workers, or follows a whole validation.
        self._monitor.enter(phases.DATA if loader._num_yielded else phases.FIRST_FETCH)
        try:
            return wrapped(*args, **kwargs)
        finally:
            self._monitor.enter(phases.OTHER)

    def _is_in_charge(self) -> bool:
        return threading.get_ident() == self._thread and run_of_this_thread() is self._own_run

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        # A run adds global hooks as it begins, which torch would not survive inside one of them.
        if not self._is_compiling() and optimizer not in self._hooked:
            self._hooked.add(optimizer)
            optimizer.register_step_post_hook(self._after_step)

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self._is_compiling():
            self._count(optimizer)

    @guarded
    def _count(self, optimizer: Any) -> None:
        if self._own_run is None:
            self._begin(optimizer)
        elif self._is_in_charge():
            self._steps_of_others += 1
            if id(optimizer) == self._counted or self._steps_of_others > _STEPS_BEFORE_A_SUCCESSOR:
                self._counted, self._steps_of_others = id(optimizer), 0
                self._monitor.end_batch(1, phases.OTHER)

    def _begin(self, optimizer: Any) -> None:
        """Not in a framework's run, a Tuner's trials, or a fork, whose end we would not see."""
        if run_of_this_thread() or os.getpid() != self._pid:
            return
        if find_call("_call_and_handle_interrupt").function:
            return
        monitor, parameters = self._monitor, optimizer.param_groups[0]["params"]
        setup = RunSetup(device=parameters[0].device if parameters else None, mark_phases=True)
        monitor.begin_run(Loop(owner=self, framework="an unchanged script"), setup)
        done = steps_taken(optimizer)
        monitor.begin_training(LoopPosition(done, 0, done))
        monitor.set_plan(self._plan)
        monitor.begin_epoch(0, done)
        monitor.enter(phases.OTHER)
        self._own_run, self._thread = run_of_this_thread(), threading.get_ident()
        self._counted = id(optimizer)
