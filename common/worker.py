"""A thread for calls that may never return, such as a write to a dead mount or a full pipe."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from .forks import fork_safe

_Result = TypeVar("_Result")
_MOST_WAITING = 1_000


class Worker:
    """Runs jobs in order. Its thread lives only while there are any, and blocks no exit."""

    def __init__(self, name: str) -> None:
        self._name = f"stepwatch-{name}"
        self._lock = fork_safe(threading.RLock())
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._jobs: deque[tuple[Callable[[], Any], float, futures.Future[Any]]] = deque(
            maxlen=_MOST_WAITING
        )
        self._thread: threading.Thread | None = None
        self._is_serving = False
        self._serving_thread: int | None = None
        self._overdue_from = math.inf

    @property
    def is_stuck(self) -> bool:
        """Whether the running job has outlasted the seconds that it was given."""
        return time.monotonic() > self._overdue_from

    @property
    def is_this_thread(self) -> bool:
        return self._serving_thread == threading.get_ident()

    def submit(
        self, job: Callable[[], _Result], seconds: float = math.inf
    ) -> futures.Future[_Result]:
        """Never waits. A job that is already waiting for its turn is not added again."""
        with self._lock:
            if self._pid != os.getpid():
                self._reset()  # A forked child has neither the thread nor its duties.
            for waiting, _, future in list(self._jobs):
                if waiting == job:
                    return future
            future = futures.Future()
            self._jobs.append((job, seconds, future))
            if self._is_serving:
                return future
            self._is_serving = True
            thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            try:
                thread.start()
            except RuntimeError:  # Python 3.12 starts no thread in an exit handler.
                self._serve()
            else:
                self._thread = thread
            return future

    def call(self, job: Callable[[], _Result], seconds: float) -> _Result:
        """The job's result. Raises TimeoutError after `seconds`, or at once behind a stuck job."""
        if self.is_this_thread:
            return job()
        future = self.submit(job, seconds)
        if not futures.wait([future], 0.0 if self.is_stuck else seconds).done:
            raise TimeoutError(f"no answer within {seconds:.0f} s")
        return future.result()

    def wait(self, seconds: float) -> bool:
        """Return whether all jobs are done. It does not wait for one that is stuck."""
        thread = self._thread
        if thread and not self.is_this_thread and not self.is_stuck:
            thread.join(max(seconds, 0.0))
        return not self._is_serving

    def cancel(self) -> None:
        """Drop the jobs that have not begun."""
        with self._lock:
            self._jobs.clear()

    def _serve(self) -> None:
        self._serving_thread = threading.get_ident()
        while True:
            with self._lock:
                self._overdue_from = math.inf
                if not self._jobs:
                    self._is_serving, self._serving_thread = False, None
                    return
                job, seconds, future = self._jobs.popleft()
                self._overdue_from = time.monotonic() + seconds
            try:
                future.set_result(job())
            except BaseException as error:  # noqa: BLE001  (raised again in whoever waits for it)
                future.set_exception(error)
