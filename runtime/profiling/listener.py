"""Turns triggers and slowdowns into windows that all ranks record."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ...common.guard import shielded
from ...common.log import info
from ..run.run import Run
from .agreement import Agreement
from .requests import Answer, Inbox
from .schedule import Window
from .window_queue import WindowQueue

_REMOTE_SECONDS = 5.0


class _Wish(NamedTuple):
    reason: str
    request: str | None = None  # The name to answer under, if a command asked.


class Listener:
    """Each rank calls `tick` from one thread, every `poll_seconds`."""

    def __init__(
        self,
        run: Run,
        name: str,
        queue: WindowQueue,
        inbox: Inbox | None,
        cooldown_seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        # Large jobs ask less often, so that the store never sees over 1,000 requests a second.
        self.poll_seconds = 0.25 + run.world_size / 1000
        self._run = run
        self._name = name
        self._queue = queue
        self._inbox = inbox
        self._cooldown_seconds = cooldown_seconds
        self._clock = clock
        self._agreement: Agreement | None = None
        self._deaf = False
        self._wishes: deque[_Wish] = deque()
        self._proposed: Window | None = None
        self._refusals = 0
        self._booked_until = 0
        self._cool_from = -math.inf
        self._next_look = -math.inf
        self._recent = deque([(clock(), queue.step)], maxlen=8)

    def on_slowdown(self, finding: str) -> None:
        if self._clock() >= self._cool_from:
            self._cool_from = self._clock() + self._cooldown_seconds
            self._wishes.append(_Wish(f"slowdown: {finding}"))

    def tick(self) -> None:
        if self._deaf:
            return
        self._recent.append((self._clock(), self._queue.step))
        self._look_for_requests()
        self._deaf = True  # Stays so if the store raises: torch prints a stack for each attempt.
        if self._agreement is None:
            store = self._run.connect(self._name)
            self._agreement = Agreement(self._queue, store, self._run.world_size)
        if self._proposed or self._run.rank != 0:
            self._settle(self._agreement.advance())
        while self._wishes and self._proposed is None:
            self._proposed = window = self._choose(self._wishes[0].reason)
            self._settle(window.reason == "schedule" or self._agreement.propose(window))
        self._deaf = False

    def close(self) -> None:
        if self._inbox:
            self._inbox.close()

    def _look_for_requests(self) -> None:
        if self._inbox is None or self._clock() < self._next_look:
            return
        if not self._run.folder.is_local:
            self._next_look = self._clock() + _REMOTE_SECONDS
        with shielded(f"writing to {self._run.folder.location}"):
            self._inbox.beat()
            self._wishes.extend(_Wish("trigger", name) for name in self._inbox.new_requests())

    def _choose(self, reason: str) -> Window:
        """Far enough ahead for every rank to vote and hear the decision; further after a no."""
        (then, old_step), (now, step) = self._recent[0], self._recent[-1]
        rate = (step - old_step) / max(now - then, 1e-3)
        seconds, steps = (4 * self.poll_seconds, 2) if self._run.has_store else (0.0, 1)
        lead = (steps + int(rate * seconds)) * 2**self._refusals
        return self._queue.schedule.fit(max(self._queue.step + lead, self._booked_until), reason)

    def _settle(self, agreed: bool | None) -> None:
        window = self._proposed
        if agreed is None or window is None:
            return
        self._proposed = None
        self._refusals = 0 if agreed else self._refusals + 1
        if not agreed:
            return
        wish = self._wishes.popleft()
        self._booked_until = window.stop
        info(f"profiling {window} ({wish.reason})")
        if self._inbox and wish.request:
            folder = self._run.folder.url(f"traces/{window.name(self._run.id)}")
            answer = Answer(list(range(window.start, window.stop)), folder)
            with shielded(f"writing to {self._run.folder.location}"):
                self._inbox.answer(wish.request, answer)
