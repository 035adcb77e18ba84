"""Read many traces at once, on this machine's cores or through the caller's executor.

multiprocessing's spawn would run the caller's script again, and fork is unsafe beside threads.
So a process with threads gets plain `python -c` children, which import only the reader.
"""

from __future__ import annotations

import os
import pickle
import sys
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from ..common.errors import InputError
from ..formats.analysis import Unreadable
from .summary import RankSummary, summarize

if TYPE_CHECKING:
    from subprocess import Popen

Outcome = RankSummary | Unreadable
# How much JSON pays for starting one more process.
BYTES_PER_FORK = 4 << 20
BYTES_PER_INTERPRETER = 48 << 20
GZIP_RATIO = 15
REMOTE_THREADS = 8
_CHILD = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


def read(path: str) -> Outcome:
    """Whatever is wrong with one file must not cost the others."""
    try:
        return summarize(path)
    except InputError as error:
        return Unreadable(path=path, reason=str(error).removeprefix(f"{path}: "))
    except Exception as error:  # noqa: BLE001
        return Unreadable(path=path, reason=f"could not be read: {error!r}")


def read_all(paths: list[str], executor: Executor | None) -> Generator[Outcome, None, None]:
    """Each path's outcome, as they finish."""
    if executor is not None:
        yield from _through(executor, paths)
    elif any("://" in path for path in paths):
        # A file system's settings, and all of memory://, live in this process.
        with ThreadPoolExecutor(REMOTE_THREADS, "stepwatch-read") as threads:
            yield from _through(threads, paths)
    elif _can_fork() and (count := _worth_starting(paths, BYTES_PER_FORK)) > 1:
        yield from _in_forks(paths, count)
    elif (count := _worth_starting(paths, BYTES_PER_INTERPRETER)) > 1 and _can_start_python():
        yield from _in_interpreters(paths, count)
    else:
        yield from map(read, paths)


def _through(executor: Executor, paths: list[str]) -> Iterator[Outcome]:
    futures = [executor.submit(read, path) for path in paths]
    try:
        for future in as_completed(futures):
            yield future.result()
    finally:
        for future in futures:
            future.cancel()


def _worth_starting(paths: list[str], bytes_each: int) -> int:
    total = 0
    for path in paths:
        with suppress(OSError):  # Reading it will say what is wrong.
            total += os.path.getsize(path) * (GZIP_RATIO if path.endswith(".gz") else 1)
    return min(_cores(), len(paths), total // bytes_each)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _can_fork() -> bool:
    alone = os.path.isdir("/proc/self/task") and len(os.listdir("/proc/self/task")) == 1
    module = sys.modules.get("multiprocessing")
    return alone and not (module and module.current_process().daemon)


def _can_start_python() -> bool:
    return bool(sys.executable) and not getattr(sys, "frozen", False)


def _in_forks(paths: list[str], count: int) -> Iterator[Outcome]:
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    left = dict.fromkeys(paths)
    # A killed worker breaks the whole pool, and a sandbox may have no semaphores for one.
    with (
        suppress(BrokenExecutor, OSError, NotImplementedError),
        ProcessPoolExecutor(count, get_context("fork")) as pool,
    ):
        for outcome in _through(pool, paths):
            del left[outcome.path]
            yield outcome
    yield from _in_interpreters(list(left), count)


def _in_interpreters(paths: list[str], count: int) -> Iterator[Outcome]:
    from subprocess import PIPE, Popen

    children: dict[int, Popen[bytes]] = {}

    def ask(path: str) -> Outcome:
        thread = threading.get_ident()
        if thread not in children:
            children[thread] = Popen(
                [sys.executable, "-c", _CHILD, *map(str, sys.path)],
                stdin=PIPE,
                stdout=PIPE,
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            )
        child = children[thread]
        assert child.stdin and child.stdout
        try:
            pickle.dump(path, child.stdin)
            child.stdin.flush()
            outcome: Outcome = pickle.load(child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            status = _end(children.pop(thread))
            return Unreadable(path=path, reason=f"its reader ended with status {status}")
        return outcome

    def kill_children() -> None:
        for child in list(children.values()):
            child.kill()

    with ExitStack() as stack:  # Unwinds from the last to the first.
        threads = ThreadPoolExecutor(count, "stepwatch-read")
        stack.callback(lambda: [_end(child) for child in children.values()])
        stack.callback(threads.shutdown)
        stack.callback(kill_children)
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        for future in as_completed([threads.submit(ask, path) for path in paths]):
            yield future.result()


def _end(child: Popen[bytes]) -> int:
    with suppress(OSError), child:
        child.kill()
    return child.wait()


def serve() -> None:
    """A child's life: answer each path on stdin, until the parent closes it or is gone."""
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            pickle.dump(read(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()
