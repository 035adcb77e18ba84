"""What a rank keeps in memory that its helper process can still read once the rank is dead."""

import faulthandler
import mmap
import os
import signal
import weakref
from typing import IO, Any

from ..stalls.processes import handles_signal, nameless_file

STEPS_DONE, IS_IN_A_STEP, IS_STALLED, IS_OPEN = range(4)
_BYTES = 32


def cells_of(descriptor: int) -> "memoryview[int]":
    return memoryview(mmap.mmap(descriptor, _BYTES)).cast("q")


class BlackBox:
    """`cells` is shared with the helper. A fatal signal writes the stacks into `last_stacks`."""

    def __init__(self) -> None:
        self.shared, self.last_stacks = (open(nameless_file(), "r+b", 0) for _ in range(2))  # noqa: SIM115
        self.shared.truncate(_BYTES)
        self.cells = cells_of(self.shared.fileno())
        self.cells[IS_OPEN] = True
        self._handler: weakref.ref[Any] | None = None
        # The job's own faulthandler stays, and a JVM needs SIGSEGV for itself.
        if not (faulthandler.is_enabled() or handles_signal(os.getpid(), signal.SIGSEGV)):
            target = _Target(self.last_stacks)
            faulthandler.enable(target)
            self._handler = weakref.ref(target)

    def close(self) -> None:
        self.cells[IS_OPEN] = False
        if self._handler and self._handler():
            faulthandler.disable()
        self.shared.close()
        self.last_stacks.close()


class _Target:
    """faulthandler holds the only reference, until the job gives it a file of its own."""

    def __init__(self, file: IO[bytes]) -> None:
        self.fileno = file.fileno
