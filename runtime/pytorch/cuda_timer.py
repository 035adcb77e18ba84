"""A GPU's own clock, read through events and without ever waiting for it."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from .captures import Captures


class CudaTimer:
    """Its events go on the compute stream: the one that was current when the last phase began."""

    def __init__(self, device: Any, captures: Captures) -> None:
        torch = sys.modules["torch"]
        self._cuda = torch.cuda
        self._stream = torch.cuda.current_stream(device)
        self.stream_id: int = self._stream.stream_id
        self.is_capturing: Callable[[], bool] = torch._C._cuda_isCurrentStreamCapturing
        """An event would become part of the job's CUDA graph, and even a query spoils that."""
        # The public function builds a Stream, which takes longer than recording an event.
        self._current = functools.partial(
            torch._C._cuda_getCurrentStream, self._stream.device_index
        )
        self._record = torch._C._CudaEventBase.record
        self._captures = captures
        self._spare: list[Any] = []
        self._last_event: Any = None
        self._last_seconds = 0.0

    def current_stream_id(self) -> int:
        stream_id: int = self._current()[0]
        return stream_id

    def follow_current_stream(self) -> None:
        if self.current_stream_id() != self.stream_id:
            self._stream = self._cuda.current_stream(self._stream.device_index)
            self.stream_id = self._stream.stream_id

    def has_caught_up(self) -> bool:
        return bool(self._stream.query())

    def stamp(self) -> Any:
        event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
        self._record(event, self._stream)
        return event

    def first_unreached(self, stamps: list[Any]) -> int | None:
        """For any thread. None also while a graph is being captured."""
        with self._cuda.device(self._stream.device_index):  # A new thread would be on GPU 0.
            for index, stamp in enumerate(stamps):
                if stamp is not None and not self._captures.open and not stamp.query():
                    return index
        return None

    def read(self, stamp: Any) -> float | None:
        """Seconds on the device's clock, or None until it gets there. Read stamps in order."""
        if stamp is None:
            return self._last_seconds
        if not stamp.query():
            return None
        if self._last_event is not None:
            # Events of different streams can finish out of order.
            self._last_seconds += max(self._last_event.elapsed_time(stamp), 0.0) / 1000
            self._spare.append(self._last_event)
        self._last_event = stamp
        return self._last_seconds


def gpu_in_use() -> Any:
    """The one that holds most of this process's tensors, or None. It creates no context."""
    torch = sys.modules["torch"]
    if not torch.cuda.is_initialized():
        return None
    sizes = [torch.cuda.memory_allocated(index) for index in range(torch.cuda.device_count())]
    return torch.device("cuda", sizes.index(max(sizes))) if any(sizes) else None
