"""Hooks into torch for one run: the phases that a framework does not announce, and the waiting."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ...common.guard import shielded
from ..steps.phases import BACKWARD, FORWARD, OPTIMIZER, OTHER, STEP_PHASES
from ..steps.recorder import Recorder
from .cuda_timer import gpu_in_use
from .ddp_hooks import DdpWatch
from .module_hooks import around_forward
from .stand_ins import around_calls, hook
from .waits import Waits


def watch_model(
    recorder: Recorder, model: Any, *, mark_phases: bool = False, after_backward: str = OTHER
) -> Callable[[], None]:
    """Hook into torch, and return the function that unhooks. `model` is None, one or several.

    `mark_phases` also marks forward, backward and the steps of torch's optimizers, for
    frameworks without such hooks. `after_backward` is the phase that then follows backward.
    """
    undo, waits = ExitStack(), None
    is_distributed = dist.is_available() and dist.is_initialized()

    def find_gpu() -> None:
        if not recorder.cuda_timer and (gpu := gpu_in_use()) is not None:
            recorder.use_device(gpu)
            follow_device()

    def follow_device() -> None:
        if recorder.cuda_timer:
            recorder.captures.follow()
            undo.callback(recorder.captures.close)
        if waits is None:
            return
        if recorder.cuda_timer:
            waits.follow_streams(recorder.cuda_timer)
        if why := _why_waits_mean_nothing(recorder):
            recorder.lose_sight_of_waiting(why)
        else:
            recorder.see_waiting()

    with shielded("timing the waits for other ranks"):
        if is_distributed and dist.get_world_size() > 1:
            waits = Waits(recorder, undo)
        follow_device()
    with shielded("hooking the model"):
        find_gpu()
        marks = None
        if mark_phases:
            marks = _PhaseMarks(recorder, undo, after_backward, on_first_backward=find_gpu)
            for module in _called_modules(model):
                marks.watch(module)
        if is_distributed:
            DdpWatch(recorder, undo, marks.forward_begins if marks else None)
    return undo.close


def _why_waits_mean_nothing(recorder: Recorder) -> str | None:
    """Collectives of any other accelerator block neither the host nor a stream that we time."""
    if recorder.cuda_timer:
        return None
    if recorder.device_type not in (None, "cpu", "meta"):
        return f"waiting for other ranks is not timed on {recorder.device_type} devices"
    if "cpu:" not in (backends := dist.get_backend_config()):
        return f"waiting for other ranks is not timed under {backends}"
    return None


def _called_modules(model: Any) -> Iterator[Any]:
    if isinstance(model, Mapping | torch.nn.ModuleDict):
        model = list(model.values())
    if isinstance(model, list | tuple) or type(model) is torch.nn.ModuleList:
        for part in model:
            yield from _called_modules(part)
    elif model is not None:
        yield model


class _PhaseMarks:
    """Backward is marked at autograd's engine, so it is seen however the loss was computed."""

    def __init__(
        self,
        recorder: Recorder,
        undo: ExitStack,
        after_backward: str,
        on_first_backward: Callable[[], None],
    ) -> None:
        self._recorder, self._undo, self._thread = recorder, undo, get_ident()
        self._after_backward = self._after_this_backward = after_backward
        self._on_first_backward: Callable[[], None] | None = on_first_backward
        around_calls(
            undo, torch.autograd, "_engine_run_backward", self._backward_begins, self._backward_ends
        )
        undo.enter_context(register_optimizer_step_pre_hook(hook(lambda *_: self._mark(OPTIMIZER))))
        undo.enter_context(register_optimizer_step_post_hook(hook(lambda *_: self._mark(OTHER))))

    def watch(self, module: Any) -> None:
        was_trained, returns_to = False, None

        def begins() -> None:
            nonlocal was_trained, returns_to
            if torch.is_grad_enabled():  # The loss, which follows, counts with it.
                was_trained, returns_to = True, None
                self.forward_begins()
            elif module.training or not was_trained:  # A teacher's work, and no evaluation.
                returns_to = self._mark(FORWARD)

        def ends() -> None:
            nonlocal returns_to
            if returns_to:
                self._mark(returns_to)
                returns_to = None

        around_forward(self._undo, module, begins, ends)
        self._recorder.infer_forward()

    def forward_begins(self) -> None:
        self._mark(FORWARD)

    def _mark(self, phase: str) -> str | None:
        """Return the phase that this one has ended, if it has."""
        # A model is also called in a validation, and again in backward if it is checkpointed.
        if get_ident() == self._thread and (now := self._recorder.phase_now) in STEP_PHASES:  # noqa: SIM102
            if now not in (phase, BACKWARD):
                self._recorder.enter(phase)
                return now
        return None

    def _backward_begins(self, *args: Any, accumulate_grad: bool = True, **kwargs: Any) -> bool:
        if before := self._mark(BACKWARD):
            # `autograd.grad` can be a part of the loss, as in a gradient penalty.
            self._after_this_backward = self._after_backward if accumulate_grad else before
            if self._on_first_backward:
                action, self._on_first_backward = self._on_first_backward, None
                action()
        return before is not None

    def _backward_ends(self) -> None:
        self._recorder.enter(self._after_this_backward)
