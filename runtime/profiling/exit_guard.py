"""Ways to reach the training thread when no hook says that its run is over.

Only the thread that started torch's profiler may stop it, and a process that ends while it
records crashes.
"""

import atexit
import ctypes
import os
import threading
import weakref
from collections.abc import Callable

import psutil

from ...common.guard import shielded
from ...common.polling import comes_true

_THREAD_END_SECONDS = 2.0

_for_main_thread: list[Callable[[], None]] = []
_outlived: set[int | None] = set()


class _ThreadToken:
    """Lives in a thread's local storage, which that thread itself clears as it ends."""


class ExitGuard:
    """Made on the training thread. Calls `stop` there if that thread ends."""

    def __init__(self, stop: Callable[[], None]) -> None:
        self._stop = stop
        self._pid = os.getpid()
        self._on_main_thread = threading.current_thread() is threading.main_thread()
        self._asked = False
        self._local = threading.local()
        self._local.token = _ThreadToken()
        self._at_thread_end = weakref.finalize(self._local.token, self._stop_here)
        self._at_thread_end.atexit = False
        self.thread_has_ended = False

    def interrupt(self) -> None:
        """From any thread: have the main thread call `stop` between two of its instructions."""
        if self._on_main_thread and not self._asked:
            self._asked = True
            on_main_thread(self._stop)

    def cancel(self) -> None:
        self._at_thread_end.detach()

    def _stop_here(self) -> None:
        if os.getpid() == self._pid:
            with shielded("stopping the profiler"):
                self._stop()
            self.thread_has_ended = True


def outlive_this_thread() -> None:
    """For a thread whose C++ storage holds Python objects. It frees them after `join` has
    returned, and aborts the process if Python has begun to shut down by then."""
    _outlived.add(threading.get_native_id())


@atexit.register
def _wait_for_ended_threads() -> None:
    if ended := _outlived - {thread.native_id for thread in threading.enumerate()}:
        with shielded("waiting for the profiled thread's end"):
            process = psutil.Process()
            comes_true(
                lambda: ended.isdisjoint(each.id for each in process.threads()), _THREAD_END_SECONDS
            )


def on_main_thread(call: Callable[[], None]) -> None:
    _for_main_thread.append(call)
    ctypes.pythonapi.Py_AddPendingCall(_run_on_main_thread, None)


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)  # type: ignore[untyped-decorator]
def _run_on_main_thread(_: object) -> int:
    with shielded("stopping the profiler"):
        _for_main_thread.pop(0)()
    return 0
