"""Whether a CUDA graph is being captured, for threads that cannot ask without spoiling it."""

import sys
import threading
from contextlib import ExitStack

from ...common.forks import fork_safe
from ...common.guard import shielded


class Captures:
    def __init__(self) -> None:
        self.open = 0
        self._may_begin = True
        self._undo, self._lock = ExitStack(), fork_safe(threading.RLock())

    def follow(self) -> None:
        """From any thread, at any time. It begins once the job uses CUDA."""
        cuda = sys.modules.get("torch.cuda")
        if not (self._may_begin and cuda and getattr(cuda, "is_initialized", bool)()):
            return
        with shielded("following CUDA graph captures"), self._lock:
            if self._may_begin:
                self._may_begin, graph = False, cuda.CUDAGraph
                from .stand_ins import around_calls  # It imports torch.

                around_calls(self._undo, graph, "capture_begin", self._begins, lambda: None)
                around_calls(self._undo, graph, "capture_end", lambda graph: True, self._has_ended)

    def close(self) -> None:
        with self._lock:
            self._may_begin = False
            self._undo.close()

    def _begins(self, *args: object, **kwargs: object) -> None:
        self.open += 1

    def _has_ended(self) -> None:
        self.open = max(self.open - 1, 0)
