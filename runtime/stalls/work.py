"""Whether a rank that stands in one phase still works. CPU use does not tell: a GPU wait spins."""

import os
import re
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ...analysis.hangs.lines import framework_of
from ...analysis.hangs.snapshot import Frames
from ...common.formatting import byte_size

DEBUGGER = "it sits in a debugger"

# Loggers and system monitors chatter on beside a hang, so the threads and processes that were
# there before the phase must move far more than the phase's own.
_OWN_BYTES_A_SECOND, _OTHER_BYTES_A_SECOND = 500, 1_000_000
_COMPILERS_SHARE_OF_A_CORE = 0.03
_COMPILER = re.compile(r"(cc1\w*|cicc|clang.*|cudafe.*|(.*-)?(gcc|[cg]\+\+|ld)|hipcc|nvcc|ptxas)")
_COMPILER_CODE = re.compile(
    r"/(torch/_inductor/(?!runtime|cudagraph|output_code|utils)|torch/_dynamo/(?!eval_frame)"
    r"|triton/(compiler|backends/\w+/compiler)|jax/_src/compiler)"
)
_LOADER_FILE = os.path.join("utils", "data", "dataloader.py")


class _Traffic(NamedTuple):
    read: int
    written: int


class _Rate:
    """Whether amounts add up to a given rate, over a stretch of 2 to 10 seconds."""

    def __init__(self, a_second: float, clock: Callable[[], float]) -> None:
        self._a_second, self._clock = a_second, clock
        self._since, self._sum = clock(), 0.0

    def is_reached_with(self, amount: float) -> bool:
        self._sum += amount
        seconds = self._clock() - self._since
        is_reached = self._sum >= self._a_second * max(seconds, 2.0)
        if is_reached or seconds > 10.0:
            self._since, self._sum = self._clock(), 0.0
        return is_reached


class WorkWatch:
    """Follows one stay in a phase of a process on this machine, which may be another one.

    `thread` is the system's id of its training thread, and `began` a time of the wall clock.
    """

    def __init__(
        self, pid: int, thread: int, began: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._pid, self._thread, self._began, self._clock = pid, thread, began, clock
        self._seen: str | None = None
        self._seen_at = clock()
        self._traffic: dict[int, _Traffic] = {}
        self._read = self._written = 0
        self._own_rate = _Rate(_OWN_BYTES_A_SECOND, clock)
        self._other_rate = _Rate(_OTHER_BYTES_A_SECOND, clock)
        self._compiler_rate = _Rate(_COMPILERS_SHARE_OF_A_CORE, clock)
        self._compiler_seconds: dict[int, float] = {}
        self._stacks: deque[Frames] = deque(maxlen=2)
        self._resting_stack: Frames | None = None

    def seen_within(self, seconds: float) -> str | None:
        """The newest work, in words, unless it is older than that."""
        return self._seen if self._clock() - self._seen_at <= seconds else None

    def look(self, stack: Frames, our_threads: Collection[int | None] = ()) -> None:
        """Costs milliseconds. `stack` is the training thread's, where it can be had."""
        found: list[str | None] = [self._stack_moved(stack)]
        with suppress(psutil.Error):
            rank = psutil.Process(self._pid)
            children = rank.children(recursive=True)
            found += self._compiling(rank, children, stack), self._moved_data(children, our_threads)
            if rank.status() == psutil.STATUS_TRACING_STOP or is_in_debugger(stack):
                found.append(DEBUGGER)
        if surest := next(filter(None, reversed(found)), None):
            self._seen, self._seen_at = surest, self._clock()

    def _stack_moved(self, stack: Frames) -> str | None:
        """Twice in a row, since one glimpse of another line is what a loop that polls gives."""
        place = tuple(
            frame
            for frame in stack
            if framework_of(frame) != "Python" and not frame.file.endswith(_LOADER_FILE)
        )
        self._stacks.append(place)
        resting = self._resting_stack = self._resting_stack or place
        if resting in self._stacks:
            return None
        self._resting_stack = place
        return "its stack moves on"

    def _compiling(
        self, rank: psutil.Process, children: list[psutil.Process], stack: Frames
    ) -> str | None:
        compilers = [rank] if stack and _COMPILER_CODE.search(stack[-1].file) else []
        before, self._compiler_seconds = self._compiler_seconds, {}
        for child in children:
            with suppress(psutil.Error):
                if _COMPILER.fullmatch(child.name()) or "compile_worker" in str(child.cmdline()):
                    compilers.append(child)
        for compiler in compilers:
            with suppress(psutil.Error):
                self._compiler_seconds[compiler.pid] = sum(compiler.cpu_times()[:2])
        # A pool of compile workers also idles beside a hang, so its CPU time must grow.
        spent = sum(
            now - (before or self._compiler_seconds).get(pid, 0.0)
            for pid, now in self._compiler_seconds.items()
        )
        return "a compiler runs for it" if self._compiler_rate.is_reached_with(spent) else None

    def _moved_data(
        self, children: list[psutil.Process], our_threads: Collection[int | None]
    ) -> str | None:
        before, self._traffic = self._traffic, dict(self._counters(children, our_threads))
        own = other = 0
        for task, now in self._traffic.items():
            then = before.get(task, now)
            read, written = now.read - then.read, now.written - then.written
            self._read, self._written = self._read + read, self._written + written
            if read + written > 0 and self._is_own(task):
                own += read + written
            else:
                other += read + written
        if not self._own_rate.is_reached_with(own) | self._other_rate.is_reached_with(other):
            return None
        verb = "written" if self._written >= self._read else "read"
        return f"it has {verb} {byte_size(max(self._written, self._read))}"

    def _counters(
        self, children: list[psutil.Process], our_threads: Collection[int | None]
    ) -> Iterator[tuple[int, _Traffic]]:
        """By thread and child process. psutil has no figures for threads, and only Linux has."""
        files = [*Path(f"/proc/{self._pid}/task").glob("*/io")]
        for file in files + [Path(f"/proc/{child.pid}/io") for child in children]:
            with suppress(OSError, ValueError):
                if (task := int(file.parent.name)) not in our_threads:
                    counts = [int(word) for word in file.read_bytes().split()[1::2]]
                    # The later pair also grows inside one long call, and for mapped files.
                    yield task, _Traffic(max(counts[0], counts[4]), max(counts[1], counts[5]))

    def _is_own(self, task: int) -> bool:
        with suppress(psutil.Error):  # Linux cuts the time of its boot to whole seconds.
            return task == self._thread or psutil.Process(task).create_time() > self._began - 2
        return False


def is_in_debugger(stack: Frames) -> bool:
    """pdb and its kin stop below one of bdb's dispatchers; debugpy and PyCharm in pydevd's wait."""
    return any(
        frame.function == "do_wait_suspend"
        or (frame.function == "interaction" and framework_of(frame) == "Python")
        or (frame.function.startswith("dispatch_") and frame.file.endswith("bdb.py"))
        for frame in stack
    )
