"""The private parts of torch.profiler that tell whether it is safe to use, one function each.

A process has one profiler. A second one takes it over, and the first then crashes at its export.
"""

from __future__ import annotations

import gc
from typing import Any

from ..log import warn_once

_STEP_COUNTER = "ProfilerStep"  # torch.profiler.profile adds it when made, removes it at __exit__.
# Stands for True in torch's flag. Another profiler's start or stop writes a real bool over it.
_OURS = 1


def can_tell() -> bool:
    import torch

    return hasattr(torch._C._autograd, "_profiler_enabled") and hasattr(
        torch.autograd.profiler, "_is_profiler_enabled"
    )


def thread_is_recorded() -> bool:
    import torch

    return bool(torch._C._autograd._profiler_enabled())


def is_claimed() -> bool:
    """Whether a profiler runs on any thread. Whichever profiler stops next clears this."""
    import torch

    return bool(torch.autograd.profiler._is_profiler_enabled)


def claim_is_ours() -> bool:
    import torch

    flag: object = torch.autograd.profiler._is_profiler_enabled
    return flag is _OURS


def claim(claimed: bool) -> None:
    import torch

    torch.autograd.profiler._is_profiler_enabled = claimed and _OURS  # type: ignore[assignment]


def pass_events(enabled: bool) -> None:
    """Let this thread's operators reach the profiler, or not. Events already open still close."""
    import torch

    switch = getattr(torch.autograd, "_enable_record_function", None)
    if switch is None:
        warn_once("this torch cannot pause its profiler, so traces may hold extra steps")
    else:
        switch(enabled)


def new_profiler(**options: Any) -> Any:
    """One that leaves no step counter behind, which would look like someone else's."""
    import torch

    counters = _step_counters()
    had_counter = _STEP_COUNTER in counters
    profiler = torch.profiler.profile(**options)
    if not had_counter:
        counters.pop(_STEP_COUNTER, None)
    return profiler


def another_is_unfinished(ours: Any, *, or_waiting: bool) -> bool:
    """Whether another profiler has begun and not stopped, or is in the wait of a schedule.

    No flag shows one that waits or warms up. The search runs only if one has been made.
    """
    import torch

    if _STEP_COUNTER not in _step_counters():
        return False
    for other in gc.get_objects():
        # isinstance() would wake lazy objects and dead weak proxies.
        if issubclass(type(other), torch.profiler.profile) and other is not ours:
            inner = getattr(other, "profiler", None)
            if inner is not None and getattr(inner, "kineto_results", None) is None:
                return True
            if or_waiting and getattr(other, "step_rec_fn", None) is not None:
                return True
    return False


def _step_counters() -> dict[str, int]:
    import torch

    tracker = getattr(torch.autograd.profiler, "KinetoStepTracker", None)
    return getattr(tracker, "_step_dict", {_STEP_COUNTER: 0})  # Without it, always search.
