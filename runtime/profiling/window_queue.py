"""The windows that are still to come: scheduled ones, and those that the ranks agreed on."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable

from .schedule import Schedule, Window


class Offer:
    """An extra window that this rank can record if all the others can."""

    def __init__(self, window: Window) -> None:
        self.window = window
        self.agreed = False
        self.decided = threading.Event()


class WindowQueue:
    """Shared by the training thread and the thread that listens for triggers.

    At each step the training thread sets `step`, and then goes on unless it has reached `due`.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.step = schedule.origin
        self.due = -math.inf
        self.await_decision: Callable[[Offer], None] = lambda offer: None
        self._scheduled = schedule.ending_after(self.step)
        self._offers: list[Offer] = []
        self._lock = threading.Lock()

    def upcoming(self) -> Window | None:
        with self._lock:
            return self._first()

    def take(self, step: int) -> Window | None:
        """The window that begins at `step`, if any. Every step is due until `rest`."""
        with self._lock:
            self.due = -math.inf
            window = self._first()
            if window is None or step < window.begin:
                return None
            if window is self._scheduled:
                self._scheduled = self.schedule.ending_after(max(step, window.stop))
                return window
            offer = self._offers.pop(0)
        if not offer.decided.is_set():
            self.await_decision(offer)
        return window if offer.agreed else None

    def rest(self) -> None:
        """Nothing is due before the next window."""
        with self._lock:
            window = self._first()
            self.due = math.inf if window is None else window.begin

    def offer(self, window: Window) -> Offer | None:
        """Hold steps for an extra window. None if this rank is already past its beginning."""
        offer = Offer(window)
        with self._lock:
            # In this order, either the training thread sees `due` or we see its step.
            self.due = min(self.due, window.begin)
            if self.step >= window.begin:
                return None
            self._offers.append(offer)
        return offer

    def decide(self, offer: Offer, agreed: bool) -> None:
        with self._lock:
            if not agreed and offer in self._offers:
                self._offers.remove(offer)
        offer.agreed = agreed
        offer.decided.set()

    def _first(self) -> Window | None:
        windows = [offer.window for offer in self._offers[:1]]
        if self._scheduled:
            windows.append(self._scheduled)
        return min(windows, key=lambda window: window.begin, default=None)
