"""The same steps as the host saw, timed again by a device that runs behind the host."""

from collections import deque
from typing import Any

from ...common.guard import report_fault
from .phases import STEP_PHASES
from .timeline import Label, Mark, Step, Timeline

_MOST_UNREAD = 20_000


class CudaTimer:
    """Events on the current stream, reused once read. `cuda` is `torch.cuda`."""

    def __init__(self, device: Any, cuda: Any) -> None:
        self._device = device
        self._cuda = cuda
        self._spare: list[Any] = []
        self._last_event: Any = None
        self._last_seconds = 0.0

    def stamp(self) -> Any:
        """Never waits for the device."""
        if self._cuda.is_current_stream_capturing():
            return None  # An event would become part of the user's CUDA graph.
        event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
        event.record(self._cuda.current_stream(self._device))
        return event

    def read(self, stamp: Any) -> float | None:
        """Seconds on the device's clock, or None until it gets there. Read stamps in order."""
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


class DeviceTimeline:
    """`stamp` runs on the training thread, `retime` on another."""

    def __init__(self, timer: CudaTimer) -> None:
        self.working = True
        self._timer = timer
        self._unread: deque[tuple[Label, Any]] = deque()
        self._marks: deque[Mark] = deque()
        self._timeline = Timeline(0.0)
        self._in_step = False
        self._host_steps: deque[Step] = deque()

    def stamp(self, label: Label, is_phase: bool) -> None:
        was_in_step = self._in_step
        if is_phase and isinstance(label, str):
            self._in_step = label in STEP_PHASES
        ends_step = isinstance(label, int)
        if not self.working or not (was_in_step or self._in_step or not isinstance(label, str)):
            return
        try:
            self._unread.append((label, self._timer.stamp()))
            if ends_step or len(self._unread) > _MOST_UNREAD:
                self._read_finished()
        except Exception as error:  # noqa: BLE001
            self.working = False
            self._unread.clear()
            report_fault("timing on the device", error)

    def retime(self, host_steps: list[Step], final: bool) -> list[Step]:
        """The steps that the device has finished. With `final`, the rest keep the host's times."""
        self._host_steps.extend(host_steps)
        self._timeline.read([self._marks.popleft() for _ in range(len(self._marks))])
        timed, ready = self._timeline.steps, []
        while timed and self._host_steps:
            host = self._host_steps.popleft()
            ready.append(timed.pop(0)._replace(number=host.number, ended=host.ended))
        self._timeline.spans.clear()
        if final or not self.working:
            self.working = False
            timed.clear()
            ready.extend(self._host_steps)
            self._host_steps.clear()
        return ready

    def _read_finished(self) -> None:
        unread = self._unread
        while unread and (seconds := self._timer.read(unread[0][1])) is not None:
            self._marks.append((unread.popleft()[0], seconds))
        if len(unread) > _MOST_UNREAD:
            raise RuntimeError(f"{len(unread)} events have not finished")
