"""The windows that are still to come: scheduled ones, and those that rank 0 has added."""

import math
import threading

from .schedule import PlannedWindow, Schedule


class WindowQueue:
    """Shared by the training thread and the run's thread.

    At each step the training thread sets `step`, and then goes on unless it has reached `due`.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.step = schedule.origin
        self.due = -math.inf
        self._scheduled = schedule.ending_after(self.step)
        self._booked: set[PlannedWindow] = set()
        self._lock = threading.RLock()

    def upcoming(self) -> PlannedWindow | None:
        with self._lock:
            windows = filter(None, [*self._booked, self._scheduled])
            return min(windows, key=lambda window: window.begin, default=None)

    def take(self, step: int) -> PlannedWindow | None:
        """The window that begins at `step`, if any. Every step is due until `rest`."""
        with self._lock:
            self.due = -math.inf
            window = self.upcoming()
            if window is None or step < window.begin:
                return None
            if window is self._scheduled:
                self._scheduled = self.schedule.ending_after(max(step, window.stop))
            self._booked.discard(window)
            return window

    def rest(self) -> None:
        """Nothing is due before the next window."""
        with self._lock:
            window = self.upcoming()
            self.due = math.inf if window is None else window.begin

    def book(self, window: PlannedWindow) -> bool:
        """Add a window. False if this rank is already past its beginning."""
        with self._lock:
            # In this order, either the training thread sees `due` or we see its step.
            self.due = min(self.due, window.begin)
            if self.step < window.begin:
                self._booked.add(window)
            return window in self._booked

    def cancel(self, window: PlannedWindow) -> None:
        with self._lock:
            self._booked.discard(window)
