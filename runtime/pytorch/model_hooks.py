"""Hooks on a torch model: the phases that a framework does not announce, and DDP's waiting."""

import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ...common.guard import shielded
from ...common.log import warn_once
from ..steps.phases import BACKWARD, FORWARD, OPTIMIZER, OTHER, STEP_PHASES
from ..steps.recorder import Recorder
from .communication import from_reducer
from .module_hooks import Hook, around_forward

_READ_REDUCER_EVERY = 10


def watch_model(
    recorder: Recorder, model: Any, *, mark_phases: bool = False, after_backward: str = OTHER
) -> Callable[[], None]:
    """Hook `model`, which may be a DDP wrapper, and return the function that unhooks it.

    `mark_phases` also marks forward, backward and the steps of torch's optimizers, for
    frameworks without such hooks. `after_backward` is the phase that then follows backward.
    """
    undo = ExitStack()
    with shielded("hooking the model"):
        model = _without_wrappers(model)
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            _watch_ddp(recorder, model, undo)
        if mark_phases:  # Hooked last, so it runs first: its mark would end DDP's wait.
            _mark_phases(recorder, model, after_backward, undo)
    return undo.close


def _without_wrappers(model: Any) -> Any:
    """Look through Fabric's and torch.compile's wrappers for DDP's; else keep the outermost."""
    inner = model
    while not isinstance(inner, torch.nn.parallel.DistributedDataParallel):
        children = getattr(inner, "_modules", {})
        inner = children.get("_forward_module", children.get("_orig_mod"))
        if inner is None:
            return model
    return inner


def _after_backward_compute(callback: Callable[[], None]) -> None:
    """From inside a backward pass: run `callback` when it ends, after those queued before."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _watch_ddp(recorder: Recorder, ddp: Any, undo: ExitStack) -> None:
    # DDP waits for its all-reduces in a callback that it queues after the last gradient. One
    # queued at any gradient runs just before it, where this rank's own backward work has ended.
    trained = [parameter for parameter in ddp.parameters() if parameter.requires_grad]
    at_gradient = Hook(lambda gradient: _after_backward_compute(wait_for_reducer))

    def wait_for_reducer() -> None:
        recorder.begin_wait()
        _after_backward_compute(recorder.end_wait)

    for parameter in trained[:1] + trained[1:][-1:]:
        undo.callback(parameter.register_hook(at_gradient).remove)
    if ddp.broadcast_buffers and next(ddp.buffers(), None) is not None:
        around_forward(undo, ddp, before=recorder.begin_wait)
        around_forward(undo, ddp.module, before=recorder.end_wait)
    recorder.sees_waiting = True
    _read_reducer(recorder, ddp, undo)


def _read_reducer(recorder: Recorder, ddp: Any, undo: ExitStack) -> None:
    if not hasattr(ddp, "_get_ddp_logging_data"):
        warn_once("this torch does not give DDP's timers, so communication time is not reported")
        return
    on_host = ddp.device_type == "cpu"
    if on_host:  # On a GPU each sample makes DDP wait for its events, so its own rate stays.
        ddp._set_ddp_runtime_logging_sample_rate(_READ_REDUCER_EVERY)
    calls = 0

    def read(output: object) -> None:
        nonlocal calls
        # Not `ddp.training`: Lightning leaves the wrapper in eval mode after a validation.
        if torch.is_grad_enabled() and ddp.require_backward_grad_sync:
            calls += 1  # A sample is ready in the forward pass that follows it.
            if calls <= _READ_REDUCER_EVERY or calls % _READ_REDUCER_EVERY == 1:
                recorder.communication = from_reducer(ddp._get_ddp_logging_data(), on_host)

    around_forward(undo, ddp, after=read)


def _mark_phases(recorder: Recorder, model: Any, after_backward: str, undo: ExitStack) -> None:
    training_thread = threading.get_ident()

    def mark(phase: str) -> None:
        # A model is also called during validation, and by hooks between steps.
        if recorder.phase_now in STEP_PHASES:
            recorder.enter(phase)

    def mark_if_ours(phase: str) -> None:
        if threading.get_ident() == training_thread:  # These hooks are on every optimizer.
            mark(phase)

    def forward_begins() -> None:
        if torch.is_grad_enabled():
            mark(FORWARD)

    def forward_ends(output: Any) -> None:
        for tensor in _first_with_gradient(output):
            tensor.register_hook(backward_hook)

    def backward_begins(gradient: Any) -> None:
        mark(BACKWARD)
        # Queued twice over, so that it comes after DDP's wait.
        _after_backward_compute(lambda: _after_backward_compute(lambda: mark(after_backward)))

    backward_hook = torch.utils.hooks.unserializable_hook(Hook(backward_begins))
    around_forward(undo, model, forward_begins, forward_ends)
    undo.enter_context(register_optimizer_step_pre_hook(Hook(lambda *_: mark_if_ours(OPTIMIZER))))
    undo.enter_context(register_optimizer_step_post_hook(Hook(lambda *_: mark_if_ours(OTHER))))


def _first_with_gradient(output: Any) -> list[Any]:
    if getattr(output, "grad_fn", None) is not None:
        return [output]
    parts = output.values() if isinstance(output, Mapping) else output
    if isinstance(output, Mapping | list | tuple):
        return next(filter(None, map(_first_with_gradient, parts)), [])
    return []
