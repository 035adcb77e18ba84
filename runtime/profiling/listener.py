"""Turns triggers and slowdowns into windows, with no collective and no wait in training.

Rank 0 announces steps a little ahead, and each rank books them and says so. If a rank that records
is past them, or has not answered as they come near, rank 0 withdraws them and tries later ones.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Container
from dataclasses import replace
from typing import NamedTuple

from ...common.log import info
from ..ranks.link import RankLink, Topic
from .schedule import PlannedWindow
from .window_queue import WindowQueue

_LEAD_ROUNDS = 4
_LEAST_LEAD_SECONDS = 1.0
_MOST_ANNOUNCED = 32


class _Wish(NamedTuple):
    reason: str
    also_ranks: tuple[int, ...] = ()
    on_booked: Callable[[PlannedWindow], object] | None = None


class Listener:
    """Each rank calls `tick` from the run's thread. `recorders` are the ranks that record."""

    def __init__(
        self,
        link: RankLink,
        name: str,
        queue: WindowQueue,
        recorders: Container[int],
        cooldown_seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._link, self._queue, self._recorders = link, queue, recorders
        self._cooldown_seconds, self._clock = cooldown_seconds, clock
        # A rank posts the beginning of each announced window, and whether it has booked it.
        self._topic = Topic(name, dict[int, bool], list[PlannedWindow])
        self._heard: dict[PlannedWindow, bool] = {}
        self._wishes: deque[_Wish] = deque()
        self._agreed: list[PlannedWindow] = []
        self._proposed: PlannedWindow | None = None
        self._withdraw_at = self._refusals = 0
        self._cool_from = -math.inf
        # Sooner, ranks may be still to come, and the pace that gives the lead is not known.
        self._proposes_from = clock() + link.silent_after * link.has_store
        self._recent = deque([(clock(), queue.step)], maxlen=16)
        link.post(self._topic, {}, urgent=link.is_sparing)

    def on_trigger(self, on_booked: Callable[[PlannedWindow], object]) -> None:
        self._wishes.append(_Wish("trigger", on_booked=on_booked))

    def on_slowdown(self, kind: str, ranks: tuple[int, ...] = ()) -> None:
        if self._clock() >= self._cool_from:
            self._cool_from = self._clock() + self._cooldown_seconds
            self._wishes.append(_Wish(f"slowdown: {kind}", ranks))

    def tick(self) -> None:
        self._recent.append((self._clock(), self._queue.step))
        self._follow()
        is_ready = self._clock() >= self._proposes_from
        while is_ready and self._wishes and self._has_settled_the_first_wish():
            wish, window = self._wishes.popleft(), self._agreed[-1]
            info(f"profiling {window} ({wish.reason})")
            if wish.on_booked:
                wish.on_booked(window)

    def _follow(self) -> None:
        announced, before = self._link.announced(self._topic) or [], self._heard
        if announced == list(before):
            return
        for window in before.keys() - announced:
            self._queue.cancel(window)
        self._heard = {w: before[w] if w in before else self._queue.book(w) for w in announced}
        is_asked = any(self._records(self._link.rank, window) for window in announced[-1:])
        answers = {window.begin: is_booked for window, is_booked in self._heard.items()}
        self._link.post(self._topic, answers, urgent=is_asked)

    def _has_settled_the_first_wish(self) -> bool:
        window = self._proposed or self._propose(self._wishes[0])
        answers = {
            booked.get(window.begin)
            for rank, booked, _ in self._link.posts(self._topic)
            if window.reason != "schedule" and self._records(rank, window)
        }
        if answers <= {True}:
            self._agreed.append(window)
            self._proposed, self._refusals = None, 0
            return True
        if False in answers or self._queue.step >= self._withdraw_at:
            self._proposed, self._refusals = None, self._refusals + 1
            self._announce()
        return False

    def _propose(self, wish: _Wish) -> PlannedWindow:
        """Far enough ahead for every rank to hear and answer; further after a refusal."""
        (then, old_step), (now, step) = self._recent[0], self._recent[-1]
        lead = 1
        if self._link.has_store:
            seconds = max(_LEAD_ROUNDS * self._link.round_seconds, _LEAST_LEAD_SECONDS)
            lead = 2 + int(seconds * (step - old_step) / max(now - then, 1e-3))
        lead *= 2**self._refusals
        earliest = max([self._queue.step + lead, *(window.stop for window in self._agreed)])
        window = self._queue.schedule.fit(earliest, wish.reason)
        self._proposed = replace(window, also_ranks=wish.also_ranks)
        self._withdraw_at = window.begin - max(lead // 3, 1)
        self._announce()
        return self._proposed

    def _announce(self) -> None:
        del self._agreed[:-_MOST_ANNOUNCED]
        windows = filter(None, [*self._agreed, self._proposed])
        self._link.announce(self._topic, [each for each in windows if each.reason != "schedule"])
        self._follow()

    def _records(self, rank: int, window: PlannedWindow) -> bool:
        return rank in self._recorders or rank in window.also_ranks
