"""DDP waits inside its C++ reducer, where no call can be wrapped. Its timers are there too."""

import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from threading import get_ident
from typing import Any

import torch

from ...common.log import warn_once
from ..steps.recorder import Recorder
from .communication import from_reducer
from .stand_ins import around_calls, hook

_STEPS_BETWEEN_SAMPLES = 10
_MOST_SECONDS_BETWEEN_READINGS = 1.0


class DdpWatch:
    """Watches each DDP model that this thread calls, whether or not we were told of it."""

    def __init__(
        self, recorder: Recorder, undo: ExitStack, on_forward: Callable[[], None] | None
    ) -> None:
        self._recorder, self._undo, self._on_forward = recorder, undo, on_forward
        self._thread = get_ident()
        self._adopted: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._to_read: Any = None
        self._first_call: float | None = None
        self._next_reading = 0.0
        wrapper = torch.nn.parallel.DistributedDataParallel
        around_calls(undo, wrapper, "_pre_forward", self._forward_begins, self._read_reducer)

    def _forward_begins(self, ddp: Any, /, *args: Any, **kwargs: Any) -> bool:
        # Not `ddp.training`: Lightning leaves the wrapper in eval mode after a validation.
        if get_ident() != self._thread or not torch.is_grad_enabled():
            return False
        if self._on_forward:
            self._on_forward()
        if id(ddp) not in self._adopted:
            self._adopted[id(ddp)] = ddp
            self._adopt(ddp)
        now = time.monotonic()
        if now < self._next_reading or not ddp.require_backward_grad_sync:
            return False
        self._first_call = self._first_call or now
        self._next_reading = now + min(
            (now - self._first_call) / 10, _MOST_SECONDS_BETWEEN_READINGS
        )
        self._to_read = ddp  # This call makes the last sample ready.
        return True

    def _adopt(self, ddp: Any) -> None:
        # DDP waits for its all-reduces in a callback that it queues after the last gradient. One
        # queued at any gradient runs just before it, where this rank's own backward work has ended.
        after_backward = torch.autograd.Variable._execution_engine.queue_callback
        begin_wait, end_wait = self._recorder.begin_wait, self._recorder.end_wait

        def wait_for_reducer() -> None:
            begin_wait()
            after_backward(end_wait)

        at_gradient = hook(lambda gradient: after_backward(wait_for_reducer))
        trained = [parameter for parameter in ddp.parameters() if parameter.requires_grad]
        may_skip_some = ddp.find_unused_parameters or ddp.static_graph or ddp.parameters_to_ignore
        for parameter in trained[:1] + (trained[1:][-1:] if may_skip_some else []):
            self._undo.callback(parameter.register_hook(at_gradient).remove)
        if ddp.device_type == "cpu":  # On a GPU each sample makes DDP wait, so its own rate stays.
            ddp._set_ddp_runtime_logging_sample_rate(_STEPS_BETWEEN_SAMPLES)

    def _read_reducer(self) -> None:
        ddp, self._to_read = self._to_read, None
        if hasattr(ddp, "_get_ddp_logging_data"):
            record = ddp._get_ddp_logging_data()
            self._recorder.communication = from_reducer(record, ddp.device_type == "cpu")
        else:
            warn_once("this torch does not give DDP's timers, so communication time is not shown")
