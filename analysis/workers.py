"""Read many traces at once, on this machine's cores or through the caller's executor.

multiprocessing's spawn would run the caller's script again, and fork is unsafe beside threads.
So a process with threads gets side processes, which import only the reader.
"""

import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor, as_completed
from contextlib import suppress

from ..common.errors import InputError
from ..formats.analysis import Unreadable
from .readers.reader import reader_of
from .summary import RankSummary

Outcome = list[RankSummary] | Unreadable  # A file can hold several ranks.
Read = tuple[str, Outcome]
# How much JSON pays for starting one more process.
BYTES_PER_FORK = 4 << 20
BYTES_PER_INTERPRETER = 48 << 20
GZIP_RATIO = 15
REMOTE_THREADS = 8


def read(path: str) -> Read:
    """Whatever is wrong with one file must not cost the others."""
    try:
        return path, reader_of(path).summarize(path)
    except InputError as error:
        return path, Unreadable(path=path, reason=str(error).removeprefix(f"{path}: "))
    except Exception as error:  # noqa: BLE001
        return path, Unreadable(path=path, reason=f"could not be read: {error!r}")


def read_all(paths: list[str], executor: Executor | None) -> Generator[Read, None, None]:
    """Each path's outcome, as they finish."""
    can_start_python = sys.executable and not getattr(sys, "frozen", False)
    if executor is not None:
        yield from _through(executor, read, paths)
    elif any("://" in path for path in paths):
        # A file system's settings, and all of memory://, live in this process.
        with ThreadPoolExecutor(REMOTE_THREADS, "stepwatch-read") as threads:
            yield from _through(threads, read, paths)
    elif (count := _worth_starting(paths, BYTES_PER_FORK)) > 1 and _can_fork():
        yield from _in_forks(paths, count)
    elif (count := _worth_starting(paths, BYTES_PER_INTERPRETER)) > 1 and can_start_python:
        yield from _in_side_processes(paths, count)
    else:
        yield from map(read, paths)


def _through(executor: Executor, task: Callable[[str], Read], paths: list[str]) -> Iterator[Read]:
    futures = [executor.submit(task, path) for path in paths]
    try:
        for future in as_completed(futures):
            yield future.result()
    finally:
        for future in futures:
            future.cancel()


def _worth_starting(paths: list[str], bytes_each: int) -> int:
    total = 0
    for path in paths:
        with suppress(OSError):  # Reading the file will report the error.
            for file in [each.path for each in os.scandir(path)] if os.path.isdir(path) else [path]:
                ratio = GZIP_RATIO if file.endswith((".gz", ".zst")) else 1
                total += os.path.getsize(file) * ratio
    if (count := min(len(paths), total // bytes_each)) < 2:
        return count
    from ..common.cores import usable_cores  # Importing psutil would slow a small analysis.

    return min(count, len(usable_cores()))


def _can_fork() -> bool:
    import psutil

    alone = sys.platform == "linux" and psutil.Process().num_threads() == 1
    module = sys.modules.get("multiprocessing")
    return alone and not (module and module.current_process().daemon)


def _in_forks(paths: list[str], count: int) -> Iterator[Read]:
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    left = dict.fromkeys(paths)
    # A killed worker breaks the whole pool, and a sandbox may have no semaphores for one.
    with (
        suppress(BrokenExecutor, OSError, NotImplementedError),
        ProcessPoolExecutor(count, get_context("fork")) as pool,
    ):
        for path, outcome in _through(pool, read, paths):
            del left[path]
            yield path, outcome
    yield from _in_side_processes(list(left), count)


def _in_side_processes(paths: list[str], count: int) -> Iterator[Read]:
    from ..common.side_process import SideProcess, SideProcessError

    sides: dict[int, SideProcess] = defaultdict(SideProcess)  # Each thread feeds one.

    def ask(path: str) -> Read:
        try:
            return sides[threading.get_ident()].call(read, path)
        except SideProcessError as error:
            return path, Unreadable(path=path, reason=f"could not be read: {error}")

    threads = ThreadPoolExecutor(count, "stepwatch-read")
    try:
        yield from _through(threads, ask, paths)
    finally:
        # The first round frees the threads, and the second ends a process started in between.
        for wait in (False, True):
            threads.shutdown(wait)
            for side in list(sides.values()):
                side.end()
