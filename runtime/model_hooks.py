"""Hooks on a torch model: the phases that a framework does not announce, and DDP's waiting."""

import functools
import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from .communication import from_reducer
from .guard import report_fault, shielded
from .log import warn_once
from .phases import BACKWARD, FORWARD, OPTIMIZER, OTHER, STEP_PHASES
from .recorder import Recorder

_READ_REDUCER_EVERY = 10


def watch_model(
    recorder: Recorder, model: Any, *, mark_phases: bool = False, after_backward: str = OTHER
) -> Callable[[], None]:
    """Hook `model`, which may be a DDP wrapper, and return the function that unhooks it.

    `mark_phases` also marks forward, backward and the steps of torch's optimizers, for
    frameworks without such hooks. `after_backward` is the phase that then follows backward.
    """
    import torch

    undo = ExitStack()
    with shielded("hooking the model"):
        model = _without_wrappers(model)
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            _watch_ddp(recorder, model, undo)
        if mark_phases:
            _mark_phases(recorder, model, after_backward, undo)
    return undo.close


class _Hook:
    """Never raises, is nothing to torch.compile, and does nothing in a copy of the model."""

    def __init__(self, action: Callable[..., object]) -> None:
        import torch

        self._action = action
        self._is_compiling = torch.compiler.is_compiling

    def __call__(self, *arguments: Any) -> None:
        if self._is_compiling():
            return
        try:
            self._action(*arguments)
        except Exception as error:  # noqa: BLE001
            report_fault("a hook on the model", error)

    def __deepcopy__(self, memo: object) -> Callable[..., None]:
        return _ignore

    def __reduce__(self) -> tuple[Any, ...]:
        # A saved model must load without stepwatch. Logging at level 0 takes anything and is mute.
        return functools.partial, (logging.getLogger("stepwatch").log, logging.NOTSET)


def _ignore(*_: object) -> None:
    pass


def _without_wrappers(model: Any) -> Any:
    """Look through Fabric's and torch.compile's wrappers for DDP's; else keep the outermost."""
    import torch

    inner = model
    while not isinstance(inner, torch.nn.parallel.DistributedDataParallel):
        children = getattr(inner, "_modules", {})
        inner = children.get("_forward_module", children.get("_orig_mod"))
        if inner is None:
            return model
    return inner


def _after_backward_compute(callback: Callable[[], None]) -> None:
    """From inside a backward pass: run `callback` when it ends, after those queued before."""
    import torch

    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _watch_ddp(recorder: Recorder, ddp: Any, undo: ExitStack) -> None:
    # DDP waits for its all-reduces in a callback that it queues after the last gradient. One
    # queued at any gradient runs just before it, where this rank's own backward work has ended.
    trained = [parameter for parameter in ddp.parameters() if parameter.requires_grad]
    at_gradient = _Hook(lambda gradient: _after_backward_compute(wait_for_reducer))

    def wait_for_reducer() -> None:
        recorder.begin_wait()
        _after_backward_compute(recorder.end_wait)

    for parameter in trained[:1] + trained[1:][-1:]:
        undo.callback(parameter.register_hook(at_gradient).remove)
    if ddp.broadcast_buffers and next(ddp.buffers(), None) is not None:
        begin, end = _Hook(lambda *_: recorder.begin_wait()), _Hook(lambda *_: recorder.end_wait())
        undo.enter_context(ddp.register_forward_pre_hook(begin))
        undo.enter_context(ddp.module.register_forward_pre_hook(end, prepend=True))
    _read_reducer(recorder, ddp, undo)


def _read_reducer(recorder: Recorder, ddp: Any, undo: ExitStack) -> None:
    import torch

    if not hasattr(ddp, "_get_ddp_logging_data"):
        warn_once("this torch does not give DDP's timers, so communication time is not reported")
        return
    on_host = ddp.device_type == "cpu"
    if on_host:  # On a GPU each sample makes DDP wait for its events, so its own rate stays.
        ddp._set_ddp_runtime_logging_sample_rate(_READ_REDUCER_EVERY)
    calls = 0

    def read(module: Any, *_: object) -> None:
        nonlocal calls
        # Not `module.training`: Lightning leaves the wrapper in eval mode after a validation.
        if torch.is_grad_enabled() and module.require_backward_grad_sync:
            calls += 1  # A sample is ready in the forward pass that follows it.
            if calls <= _READ_REDUCER_EVERY or calls % _READ_REDUCER_EVERY == 1:
                recorder.communication = from_reducer(module._get_ddp_logging_data(), on_host)

    undo.enter_context(ddp.register_forward_hook(_Hook(read)))


def _mark_phases(recorder: Recorder, model: Any, after_backward: str, undo: ExitStack) -> None:
    import torch
    from torch.optim.optimizer import (
        register_optimizer_step_post_hook,
        register_optimizer_step_pre_hook,
    )

    def mark(phase: str) -> None:
        # A model is also called during validation, and by hooks between steps.
        if recorder.phase_now in STEP_PHASES:
            recorder.enter(phase)

    def forward_begins(*_: object) -> None:
        if torch.is_grad_enabled():
            mark(FORWARD)

    def forward_ends(module: Any, inputs: Any, output: Any) -> None:
        for tensor in _first_with_gradient(output):
            tensor.register_hook(backward_hook)

    def backward_begins(gradient: Any) -> None:
        mark(BACKWARD)
        # Queued twice over, so that it comes after DDP's wait.
        _after_backward_compute(lambda: _after_backward_compute(lambda: mark(after_backward)))

    backward_hook = torch.utils.hooks.unserializable_hook(_Hook(backward_begins))
    undo.enter_context(model.register_forward_pre_hook(_Hook(forward_begins), prepend=True))
    undo.enter_context(model.register_forward_hook(_Hook(forward_ends)))
    undo.enter_context(register_optimizer_step_pre_hook(_Hook(lambda *_: mark(OPTIMIZER))))
    undo.enter_context(register_optimizer_step_post_hook(_Hook(lambda *_: mark(OTHER))))


def _first_with_gradient(output: Any) -> list[Any]:
    if getattr(output, "grad_fn", None) is not None:
        return [output]
    parts = output.values() if isinstance(output, Mapping) else output
    if isinstance(output, Mapping | list | tuple):
        return next(filter(None, map(_first_with_gradient, parts)), [])
    return []
