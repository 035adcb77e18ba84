"""How much of the time the training thread waits for a CPU. Only Linux says."""

import threading
from collections.abc import Callable


class Starvation:
    """Make it on the training thread; ask it from any."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._path = f"/proc/self/task/{threading.get_native_id()}/schedstat"
        self._clock = clock
        self._last = (clock(), self._seconds_queued())

    def share(self) -> float:
        """Of the time since the last call; 0 where the system does not tell."""
        (then, before), self._last = self._last, (self._clock(), self._seconds_queued())
        now, queued = self._last
        return min(max(queued - before, 0.0) / (now - then), 1.0) if now > then else 0.0

    def _seconds_queued(self) -> float:
        try:
            with open(self._path, "rb", buffering=0) as file:
                return int(file.read().split()[1]) / 1e9
        except (OSError, IndexError):
            return 0.0
