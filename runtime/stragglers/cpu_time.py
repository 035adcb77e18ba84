"""How much of the time the training thread runs, and waits for a CPU. Only Linux says."""

import os
import threading
from collections.abc import Callable
from typing import NamedTuple


class CpuShares(NamedTuple):
    running: float | None = None
    starved: float = 0.0


class CpuTime:
    """Make it on the training thread; ask it from any."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._path = f"/proc/self/task/{threading.get_native_id()}/schedstat"
        self._clock = clock
        self._last = (clock(), self._read())

    def shares(self) -> CpuShares:
        """Of the time since the last call."""
        (then, before), self._last = self._last, (self._clock(), self._read())
        now, after = self._last
        if now <= then or not before or not after:
            return CpuShares()
        running, starved = ((after[at] - before[at]) / 1e9 / (now - then) for at in (0, 1))
        return CpuShares(min(running, 1.0), min(starved, 1.0))

    def _read(self) -> list[int]:
        try:
            file = os.open(self._path, os.O_RDONLY)
            try:
                return [int(field) for field in os.read(file, 128).split()]
            finally:
                os.close(file)
        except OSError:
            return []
