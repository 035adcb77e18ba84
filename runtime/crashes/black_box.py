"""What a rank keeps in memory that its helper process can still read once the rank is dead."""

import faulthandler
import mmap
import os
import signal
import threading
import weakref

from ...common.forks import at_fork, fork_safe
from ...common.processes import handler_in_c
from ..stalls.processes import nameless_file

# PAUSED_AFTER: the steps done when the rank was last seen outside a step, or -1 while it is in one.
STEPS_DONE, PAUSED_AFTER, IS_STALLED, IS_OPEN = range(4)
_BYTES = 32
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGILL", "SIGFPE")


def cells_of(descriptor: int) -> "memoryview[int]":
    return memoryview(mmap.mmap(descriptor, _BYTES)).cast("q")


class BlackBox:
    """`cells` is shared with the helper. A fatal signal writes the stacks into `last_stacks`."""

    def __init__(self) -> None:
        self.shared = open(nameless_file(), "r+b", 0)  # noqa: SIM115
        self.shared.truncate(_BYTES)
        self.cells = cells_of(self.shared.fileno())
        self.cells[IS_OPEN] = True
        self.last_stacks = _fault_log.open_for(self)

    def close(self) -> None:
        self.cells[IS_OPEN] = False
        _fault_log.close_for(self)
        self.shared.close()


class _Target:
    """faulthandler holds the only reference, until the job gives it a file of its own."""

    def __init__(self, descriptor: int) -> None:
        self.fileno = lambda: descriptor


class _FaultLog:
    """faulthandler has one file for the process, and runs overlap, as a start-up and a fit do."""

    def __init__(self) -> None:
        self._lock = fork_safe(threading.Lock())
        self._boxes: set[BlackBox] = set()
        self._descriptor: int | None = None
        self._target: weakref.ref[_Target] | None = None
        self._handlers: set[int | None] = set()

    def open_for(self, box: BlackBox) -> int:
        with self._lock:
            if self._descriptor is None:
                self._descriptor = nameless_file()
            # The job's own faulthandler stays, and a JVM needs SIGSEGV for itself.
            if not (faulthandler.is_enabled() or handler_in_c(signal.SIGSEGV)):
                faulthandler.enable(target := _Target(self._descriptor))
                self._target, self._handlers = weakref.ref(target), _fault_handlers()
            self._boxes.add(box)
            return self._descriptor

    def close_for(self, box: BlackBox) -> None:
        with self._lock:
            self._boxes.discard(box)
            if not self._boxes:
                self._stop()

    def leave_to_the_parent(self) -> None:
        self._boxes.clear()
        self._stop()

    def _stop(self) -> None:
        is_ours = bool(self._target and self._target())
        # Disabling would also take away a handler that has come since, such as a JVM's.
        # Lightning, though, only puts every signal back to its default.
        if is_ours and _fault_handlers() <= {*self._handlers, None}:
            faulthandler.disable()
            is_ours = False
        if self._descriptor is not None and not is_ours:
            os.close(self._descriptor)
            self._descriptor = None


def _fault_handlers() -> set[int | None]:
    return {handler_in_c(getattr(signal, name)) for name in _FAULTS}


_fault_log = _FaultLog()
at_fork(after_in_child=_fault_log.leave_to_the_parent)
