"""One timer interface, with an implementation for each type of device."""

from collections.abc import Callable
from typing import Any, Protocol

Clock = Callable[[], float]


class Timer(Protocol):
    """Stamps moments in a device's work, and says later when they were reached."""

    def stamp(self) -> Any:
        """Must not wait for the device."""

    def read(self, stamp: Any) -> float | None:
        """Seconds on the timer's own clock, or None until the device gets there.

        Stamps are read in order, and each until it has given its time once.
        """


class HostTimer:
    """For devices whose work is done when the call returns."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def stamp(self) -> float:
        return self._clock()

    def read(self, stamp: float) -> float:
        return stamp


class CudaTimer:
    """Events on the current stream, reused once read. `cuda` is `torch.cuda`."""

    def __init__(self, device: Any, cuda: Any) -> None:
        self._device = device
        self._cuda = cuda
        self._spare: list[Any] = []
        self._last_event: Any = None
        self._last_seconds = 0.0

    def stamp(self) -> Any:
        if self._cuda.is_current_stream_capturing():
            return None  # An event would become part of the user's CUDA graph.
        event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
        event.record(self._cuda.current_stream(self._device))
        return event

    def read(self, stamp: Any) -> float | None:
        if stamp is None:
            return self._last_seconds
        # Even a query spoils a graph that is being captured.
        if self._cuda.is_current_stream_capturing() or not stamp.query():
            return None
        if self._last_event is not None:
            # Events of different streams can finish out of order.
            self._last_seconds += max(self._last_event.elapsed_time(stamp), 0.0) / 1000
            self._spare.append(self._last_event)
        self._last_event = stamp
        return self._last_seconds


def _cuda_timer(device: Any, clock: Clock) -> Timer:
    import torch

    return CudaTimer(torch.device(device), torch.cuda)


TIMERS: dict[str, Callable[[Any, Clock], Timer]] = {
    "cpu": lambda device, clock: HostTimer(clock),
    "cuda": _cuda_timer,
}


def timer_for(device: Any, clock: Clock) -> Timer:
    """`device` is a torch.device or its name. A type with no timer of its own gets the host's."""
    return TIMERS.get(str(device).partition(":")[0], TIMERS["cpu"])(device, clock)
