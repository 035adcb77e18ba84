"""Bounds a window's memory and its export, also within a single step."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from ...common.ticker import Ticker
from ..profiling.exit_guard import on_main_thread
from . import profiler_state

_TICK_SECONDS = 0.02
_SLACK_EVENTS = 50_000  # What a thread can add before it is reached.


class EventLimit:
    """Made on the training thread, where it calls `mute` once the limit is reached."""

    def __init__(self, most: int, mute: Callable[[], None]) -> None:
        self.complaint = f"took the window past max_events={most}"
        self._most, self._mute = most, mute
        self._thread = threading.current_thread()
        self._before: int | None = None
        self._ticker = Ticker("event-limit", _TICK_SECONDS, self._tick)
        self._hook: Any = None
        self._asked = False

    def start(self) -> None:
        self._before = profiler_state.events_so_far()
        self._ticker.start()

    def stop(self) -> None:
        self._ticker.stop()
        if self._hook is not None:
            self._hook.remove()

    @property
    def is_reached(self) -> bool:
        return self._count() > self._most

    @property
    def is_far_exceeded(self) -> bool:
        """One call into C++, such as a backward pass, cannot be interrupted."""
        return self._count() > 1.5 * self._most + _SLACK_EVENTS

    def _count(self) -> int:
        return 0 if self._before is None else profiler_state.events_so_far() - self._before

    def _tick(self) -> None:
        # It asks again and again, since the end of a backward pass undoes a `mute` inside it.
        if self._asked or not self.is_reached:
            return
        self._asked = True
        if self._thread is threading.main_thread():
            on_main_thread(self._answer)
        else:
            self._hook = register_module_forward_pre_hook(self._before_forward)

    def _before_forward(self, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        if threading.current_thread() is self._thread and self._hook is not None:
            self._hook.remove()
            self._hook = None
            self._answer()

    def _answer(self) -> None:
        self._mute()
        self._asked = False
