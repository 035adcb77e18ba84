"""The shape of all our threads: named, daemonic, asleep on an event, and guarded."""

import sys
import threading
from collections.abc import Callable

from .guard import shielded


def leave_python_traces() -> None:
    """For a thread of ours that is about to sleep.

    Older torch loses a trace with stacks in which a thread wakes from a sleep that it began
    in an earlier one.
    """
    if sys.getprofile():
        sys.setprofile(None)


class Ticker:
    """Calls `tick` every `seconds` on its own thread, and `finish` there once it is stopped."""

    def __init__(
        self,
        name: str,
        seconds: float,
        tick: Callable[[], object],
        finish: Callable[[], object] = lambda: None,
    ) -> None:
        self.seconds = seconds
        self._tick, self._finish = map(shielded(f"the {name} thread"), (tick, finish))
        self._woken = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name=f"stepwatch-{name}", daemon=True)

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
            leave_python_traces()
            self._woken.wait(self.seconds)
            self._woken.clear()
            if not self._stopped:
                self._tick()
        self._finish()
