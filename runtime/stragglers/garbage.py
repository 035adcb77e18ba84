"""Times Python's garbage collections, which hold up every thread of the process."""

import gc
from collections import deque
from collections.abc import Callable
from contextlib import suppress

_SHORTEST_SECONDS = 0.001


class CollectionTimer:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._began: float | None = None
        self._ended: deque[tuple[float, float]] = deque(maxlen=4096)

    def __enter__(self) -> None:
        """One callback comes before the job's own and one after, so that theirs count too."""
        gc.callbacks.insert(0, self._before)
        gc.callbacks.append(self._after)

    def __exit__(self, *_: object) -> None:
        for callback in self._before, self._after:
            with suppress(ValueError):  # The job may have emptied the list.
                gc.callbacks.remove(callback)

    def take(self, until: float) -> float:
        """The seconds of the collections that ended by then and have not been taken yet."""
        seconds, ended = 0.0, self._ended
        while ended and ended[0][0] <= until:
            seconds += ended.popleft()[1]
        return seconds

    def _before(self, phase: str, _: object) -> None:
        if phase == "start":
            self._began = self._clock()

    def _after(self, phase: str, _: object) -> None:
        if phase == "stop" and self._began is not None:
            now = self._clock()
            if now - self._began >= _SHORTEST_SECONDS:
                self._ended.append((now, now - self._began))
