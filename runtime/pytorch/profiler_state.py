"""The private parts of torch.profiler that make it safe to use, one function each.

A profiler has two parts: a state on the thread that started it, which holds the operators' events,
and a session of Kineto's, of which a process has one.
"""

import ctypes
import functools
import gc
import importlib
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType
from typing import Any

import psutil
import torch
import torch.autograd.profiler_legacy
import torch.distributed as dist

from ..profiling.exit_guard import outlive_this_thread

_STEP_COUNTER = "ProfilerStep"  # torch.profiler.profile adds it when made, removes it at __exit__.
_ATTACHED = "stepwatch.attached"
# Each of torch's profilers calls one of these before it changes anything.
_STARTS = (
    "_run_on_profiler_start",
    "_prepare_profiler",
    "_enable_profiler",
    "_enable_profiler_legacy",
)
# torch numbers the blocks in which it stores events with this counter, in its collection.cpp.
_BLOCK_COUNTER = (
    "_ZZN5torch8profiler4impl19ThreadLocalSubqueue14TorchOpStorage10EventBlockINS1_"
    "21KinetoObserverContext5EventELm512EEC4EvE8counter_"
)
_BLOCK_EVENTS = 512
_BYTES_AN_EVENT = 1000  # Twice the truth, since the job's own memory counts too.


def can_tell() -> bool:
    needed = {
        torch._C: ("_stash_obj_in_tls", "_is_key_in_tls", "_get_obj_in_tls"),
        torch._C._autograd: ("_profiler_enabled", "_ProfilerDisableOptions"),
        torch.autograd: ("_enable_record_function", "_disable_profiler_legacy"),
        torch.autograd.profiler: ("_is_profiler_enabled", "_run_on_profiler_start"),
    }
    return all(hasattr(module, name) for module, names in needed.items() for name in names)


def thread_is_recorded() -> bool:
    return bool(torch._C._autograd._profiler_enabled())


def is_claimed() -> bool:
    """Whether a profiler runs on any thread. Whichever profiler stops next clears this."""
    return bool(torch.autograd.profiler._is_profiler_enabled)


def claim(claimed: bool) -> None:
    torch.autograd.profiler._is_profiler_enabled = claimed


def pass_events(enabled: bool) -> None:
    """Let this thread's operators reach the profiler, or not. Events already open still close."""
    torch._C._autograd._enable_record_function(enabled)


def keep_in_thread_state(key: str, value: object) -> None:
    """torch copies it with the profiler's state, into all that this thread starts. None removes."""
    binding: Any = torch._C
    if value is None and hasattr(binding, "_remove_obj_from_tls"):
        binding._remove_obj_from_tls(key)
        return
    outlive_this_thread()
    # Older torch releases a reference that it never took. A fresh list shows whether it did.
    holder = [value]
    references = sys.getrefcount(holder)
    binding._stash_obj_in_tls(key, holder)
    if sys.getrefcount(holder) == references:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))


def mark_attached(attached: bool) -> None:
    keep_in_thread_state(_ATTACHED, attached or None)


def is_attached() -> bool:
    """Whether the profiler's state on this thread is ours."""
    return torch._C._is_key_in_tls(_ATTACHED) and bool(torch._C._get_obj_in_tls(_ATTACHED)[0])


def stop(profiler: Any) -> None:
    """As `stop_trace`, which also waits for the device and, in older torch, parses every event."""
    profiler.profiler.kineto_results = torch._C._autograd._disable_profiler()
    claim(False)
    mark_attached(False)
    pass_events(True)


def detach(again: bool) -> None:
    """Take our state off this thread, whole. It is freed with the last call that has a copy."""
    binding: Any = torch._C._autograd
    # Told not to consolidate, the legacy stop does only what all kinds of state have in common.
    binding._disable_profiler_legacy(binding._ProfilerDisableOptions(True, False))
    if again:  # The state has forgotten its callback, which would slow every operator for good.
        binding._clear_callbacks()
    mark_attached(False)
    pass_events(True)


def end_session() -> None:
    """End Kineto's session through an empty state, on a thread that has none. No device wait."""
    binding: Any = torch._C._autograd
    config = torch.autograd.profiler.profile().config()
    binding._enable_profiler(config, {torch.profiler.ProfilerActivity.CPU})
    binding._disable_profiler()


def before_each_start(undo: ExitStack, call: Callable[[], None]) -> None:
    """Until `undo` closes, any profiler that starts, on any thread, first calls `call`."""

    def announced(start: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call()
        return start(*args, **kwargs)

    for module in (torch.autograd, torch.autograd.profiler, torch.autograd.profiler_legacy):
        for name in _STARTS:
            if start := getattr(module, name, None):
                undo.callback(setattr, module, name, start)
                setattr(module, name, functools.partial(announced, start))


def events_so_far() -> int:
    """Grows with the events of all threads. Where torch hides its count, memory stands in."""
    counter = _block_counter()
    if counter is None:
        return int(psutil.Process().memory_info().rss // _BYTES_AN_EVENT)
    return counter.value * _BLOCK_EVENTS


@functools.cache
def _block_counter() -> ctypes.c_uint64 | None:
    try:
        library = ctypes.CDLL(torch._C.__file__, os.RTLD_NOLOAD)
        return ctypes.c_uint64.in_dll(library, _BLOCK_COUNTER)
    except (AttributeError, OSError, ValueError):
        return None


def new_profiler(**options: Any) -> Any:
    """One that leaves no step counter behind, which would look like someone else's."""
    _import_inductor_without_pinning_the_group()
    counters = _step_counters()
    had_counter = _STEP_COUNTER in counters
    profiler = torch.profiler.profile(**options)
    if not had_counter:
        counters.pop(_STEP_COUNTER, None)
    return profiler


def _import_inductor_without_pinning_the_group() -> None:
    """torch's profiler imports it, and with it functions whose default argument is the default
    group. That would keep the group's store, and its port, from the job's next group."""
    if "torch._inductor.config" in sys.modules or not (
        dist.is_available() and dist.is_initialized()
    ):
        return
    before = set(sys.modules)
    importlib.import_module("torch._inductor.config")
    for each in gc.get_objects():
        if type(each) is FunctionType and each.__defaults__ and each.__module__ not in before:
            each.__defaults__ = tuple(
                None if d is dist.group.WORLD else d for d in each.__defaults__
            )


def another_is_unfinished(ours: Any) -> bool:
    """Whether another profiler has begun and not stopped, or is in the wait of a schedule.

    No flag shows one that waits or warms up. The search runs only if one has been made.
    """
    if _STEP_COUNTER not in _step_counters():
        return False
    for other in gc.get_objects():
        # isinstance() would wake lazy objects and dead weak proxies.
        if issubclass(type(other), torch.profiler.profile) and other is not ours:
            inner = getattr(other, "profiler", None)
            if inner is not None and getattr(inner, "kineto_results", None) is None:
                return True
            if getattr(other, "step_rec_fn", None) is not None:
                return True
    return False


def _step_counters() -> dict[str, int]:
    tracker = getattr(torch.autograd.profiler, "KinetoStepTracker", None)
    return getattr(tracker, "_step_dict", {_STEP_COUNTER: 0})  # Without it, always search.
