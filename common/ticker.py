"""The shape of all our threads: named, daemonic, asleep on an event, and guarded."""

import threading
from collections.abc import Callable

from .guard import shielded


class Ticker:
    """Calls `tick` every `seconds` on its own thread, and `finish` there once it is stopped."""

    def __init__(
        self,
        name: str,
        seconds: float,
        tick: Callable[[], object],
        finish: Callable[[], object] | None = None,
    ) -> None:
        self.seconds = seconds
        self._name = name
        self._tick = tick
        self._finish = finish
        self._woken = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name=f"stepwatch-{name}", daemon=True)

    @property
    def stopped(self) -> bool:
        return self._stopped

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        """Tick now instead of at the end of the interval."""
        self._woken.set()

    def stop(self, wait_seconds: float = 5.0) -> bool:
        """Return whether the thread has ended. One stuck in a call is left, and blocks no exit."""
        self._stopped = True
        self._woken.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(wait_seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        while not self._stopped:
            self._woken.wait(self.seconds)
            self._woken.clear()
            if not self._stopped:
                self._call(self._tick)
        if self._finish:
            self._call(self._finish)

    def _call(self, work: Callable[[], object]) -> None:
        with shielded(f"the {self._name} thread"):
            work()
