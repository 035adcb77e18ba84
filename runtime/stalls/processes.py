"""Other processes on this machine: whether they run, and their stacks. Linux only.

A process that cannot run Python still dumps its stacks on DUMP_SIGNAL, into a nameless file that
its forked children share. This leaves faulthandler's only timer to pytest and to the user.
"""

import faulthandler
import functools
import os
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from ...analysis.hangs.snapshot import Frames
from ...common.processes import ProcessState, pid_namespace, state_of
from .stacks import read_dump

# No launcher uses it, and a process that has lost its handler ignores it.
DUMP_SIGNAL = int(getattr(signal, "SIGURG", 0))
_DUMP_GLANCES = 15


class Process(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Names a process beyond doubt: ids are reused, and containers share host names."""

    pid: int
    machine: str | None = None
    born: str | None = None
    dump_descriptor: int | None = None
    training_thread: int = 0
    native_thread: int = 0  # The same thread, by the system's id.

    def state(self) -> ProcessState | None:
        """None for a process on another machine."""
        if self.machine is None or self.machine != _machine():
            return None
        return state_of(self.pid) if _birth(self.pid) == self.born else "dead"

    def dump_stacks(self, through: int) -> str:
        """Have this process, a thread of it or its forked child dump its stacks; return them."""
        dump = ""
        with suppress(OSError):
            os.truncate(self._dump_path, 0)
            os.kill(through, DUMP_SIGNAL)
            for _ in range(_DUMP_GLANCES):
                time.sleep(0.05)
                before, dump = dump, self._dump_path.read_text(errors="replace")
                if dump and dump == before:
                    break
        return dump

    def dumped_stack(self) -> Frames:
        """The training thread's stack, if the process is on this machine and has dumped it."""
        with suppress(OSError):
            if self.state() == "alive":
                dump = self._dump_path.read_text(errors="replace")
                return read_dump(dump).get(self.training_thread, ())
        return ()

    def forget_dumps(self) -> None:
        with suppress(OSError):
            os.truncate(self._dump_path, 0)

    def forked_childs_stack(self, pid: int) -> Frames:
        """Empty unless the child inherited our handler."""
        if state_of(pid) != "alive" or not handles_signal(pid, DUMP_SIGNAL):
            return ()
        stacks = read_dump(self.dump_stacks(pid))
        self.forget_dumps()
        return stacks.get(0, ())

    @property
    def _dump_path(self) -> Path:
        return Path(f"/proc/{self.pid}/fd/{self.dump_descriptor}")

    def kill(self) -> None:
        if self.state() in ("alive", "stopped"):
            with suppress(OSError):
                os.kill(self.pid, signal.SIGKILL)


def this_process() -> Process:
    """Call on the training thread."""
    pid, threads = os.getpid(), (threading.get_ident(), threading.get_native_id())
    return Process(pid, _machine(), _birth(pid), _register_dumps(), *threads)


def _register_dumps() -> int | None:
    """The file for dumps, or None. Done for each run, since Lightning resets every handler."""
    if sys.platform != "linux" or signal.getsignal(DUMP_SIGNAL) != signal.SIG_DFL:
        return None
    faulthandler.unregister(DUMP_SIGNAL)
    if handles_signal(os.getpid(), DUMP_SIGNAL):
        return None
    descriptor = _dump_file(os.getpid())
    faulthandler.register(DUMP_SIGNAL, file=descriptor, all_threads=True)
    return descriptor


@functools.cache
def _dump_file(pid: int) -> int:
    import fcntl

    descriptor = nameless_file()
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    return descriptor


def nameless_file() -> int:
    try:
        return os.memfd_create("stepwatch")
    except (AttributeError, OSError):
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())


def handles_signal(pid: int, number: int) -> bool:
    """Also where a native library has set the handler."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines():
            if line.startswith("SigCgt:"):
                return bool(int(line.split()[1], 16) >> (number - 1) & 1)
    return False


def _machine() -> str | None:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{pid_namespace()}"
    except OSError:
        return None


def _birth(pid: int) -> str | None:
    """In seconds since the boot, so that a change of the wall clock changes nothing."""
    with suppress(psutil.Error):
        return f"{psutil.Process(pid).create_time() - psutil.boot_time():.2f}"
    return None
