"""What may still write into a window's events, which torch frees as its profiler stops.

An event is written once more when it ends, if the thread that ends it then has any profiler's
state. An asynchronous call (a send, a receive, a collective, a forked task) brings its own copy of
the caller's state for that. A `record_function` gets the state of whichever profiler runs then.
"""

import gc
import weakref
from typing import Any

import torch

from . import profiler_state

_KEY = "stepwatch.calls"
_MOST_KEPT_WINDOWS = 4


class _Token:
    """Every copy of the thread's state holds it, so it lives exactly as long as those do."""


_tokens: weakref.WeakSet[_Token] = weakref.WeakSet()


class OpenCalls:
    """The asynchronous calls that began while `follow` was on, on any backend."""

    def __init__(self) -> None:
        self._token: weakref.ref[_Token] | None = None

    def follow(self, on: bool) -> None:
        token = None
        if on:
            token = (self._token and self._token()) or _Token()
            self._token = weakref.ref(token)
            _tokens.add(token)
        profiler_state.keep_in_thread_state(_KEY, token)

    def have_ended(self) -> bool:
        """False also while the job keeps the handle of a collective that has ended."""
        return self._token is None or self._token() is None


def too_many_are_open() -> bool:
    """A call that never ends keeps its window's events in memory for good."""
    return len(_tokens) >= _MOST_KEPT_WINDOWS


def live_annotations() -> list[Any]:
    """Each `record_function` that may be open."""
    kinds: list[type] = [torch.profiler.record_function]
    for kind in kinds:
        kinds += kind.__subclasses__()
    found = (each for each in gc.get_referrers(*kinds) if type(each) in kinds)
    records = (getattr(each, "record", None) for each in found)
    return [record for record in records if isinstance(record, torch.ScriptObject)]


def end_annotations(records: list[Any]) -> None:
    """Their own exit, earlier or later, does nothing more."""
    for record in records:
        torch.ops.profiler._record_function_exit._RecordFunction(record)
