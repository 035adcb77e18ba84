"""The calls in which a rank waits for others, whichever library makes them.

Every layout ends in a few of torch's own calls. On a CPU they block the host. On a GPU they hold
the compute stream, and so do the waits of that stream for a side stream that communicates.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from threading import get_ident
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from ..steps.recorder import Recorder
from ..steps.timeline import WAIT_BEGINS, WAIT_ENDS
from .cuda_timer import CudaTimer
from .stand_ins import Layer, around_calls, uncompiled

# A version of torch has most of these. Since 2.8, NCCL runs a synchronous one on the caller's
# stream, and no wait follows it.
_COLLECTIVES = """
    allreduce allreduce_coalesced broadcast reduce gather scatter barrier
    allgather _allgather_base allgather_coalesced allgather_into_tensor_coalesced
    all_gather_single all_gather_single_coalesced
    reduce_scatter _reduce_scatter_base reduce_scatter_tensor_coalesced
    reduce_scatter_single reduce_scatter_single_coalesced
    alltoall alltoall_base all_to_all_single
""".split()  # noqa: SIM905
_backward_pass_id = torch._C._current_graph_task_id


class Waits:
    """Marks the waits of the thread that makes it, and of its backward passes."""

    def __init__(self, recorder: Recorder, undo: ExitStack) -> None:
        self._recorder, self._undo, self._thread = recorder, undo, get_ident()
        self._streams: _StreamWaits | None = None
        for owner, name in (
            (torch._C.Future, "wait"),
            (_functional_collectives(), "wait_tensor"),
            (dist, "_broadcast_coalesced"),  # DDP's buffers
            (dist.ProcessGroup, "monitored_barrier"),
        ):
            around_calls(undo, owner, name, self._begins, recorder.end_wait)
        self._on_host = undo.enter_context(ExitStack())
        self._time_handles_on_host()

    def follow_streams(self, timer: CudaTimer) -> None:
        """From now on, a wait counts where it holds the stream that the timer is on."""
        self._streams = _StreamWaits(self._recorder, timer, self._is_training, self._undo)
        self._on_host.close()
        around_calls(self._undo, dist.Work, "wait", self._begins, self._recorder.end_wait)

    def _time_handles_on_host(self) -> None:
        """Nearly every collective ends in this wait, so its stand-in calls no function of ours."""
        layer, thread = Layer(dist.Work, "wait"), self._thread
        note, clock = self._recorder.note, self._recorder.clock

        @uncompiled
        def wait(*args: Any, **kwargs: Any) -> Any:
            if (
                is_dynamo_compiling()
                or layer.is_idle
                or (get_ident() != thread and _backward_pass_id() < 0)
            ):
                return layer.original(*args, **kwargs)
            note((WAIT_BEGINS, clock()))
            try:
                return layer.original(*args, **kwargs)
            finally:
                note((WAIT_ENDS, clock()))

        layer.install(self._on_host, wait)

    def _begins(self, *args: Any, **kwargs: Any) -> bool:
        if self._streams:
            return self._streams.communication_begins()
        if get_ident() != self._thread and _backward_pass_id() < 0:
            return False
        self._recorder.begin_wait()
        return True

    def _is_training(self) -> bool:
        """Not so on the thread of an asynchronous checkpoint, which has collectives of its own."""
        return get_ident() == self._thread or _backward_pass_id() >= 0


class _StreamWaits:
    """FSDP and DeepSpeed communicate on side streams, for which the compute stream then waits.

    A wait for any other side stream, such as a loader's, is the rank's own time.
    """

    def __init__(
        self, recorder: Recorder, timer: CudaTimer, is_training: Callable[[], bool], undo: ExitStack
    ) -> None:
        self._recorder, self._timer, self._is_training = recorder, timer, is_training
        self._communicating: set[int] = set()
        cuda, groups = torch.cuda, dist.ProcessGroup
        calls: tuple[tuple[Any, str, Callable[..., Any]], ...] = (
            *((groups, name, self._collective) for name in _COLLECTIVES if name in vars(groups)),
            # A stream's `record_event`, `wait_event` and `wait_stream` end in these two.
            (cuda.Event, "record", self._event_is_recorded),
            (cuda.Event, "wait", self._stream_waits),
            # While the host waits for a side stream, the compute stream runs dry.
            (cuda.Event, "synchronize", self._host_waits_for_event),
            (cuda.Stream, "synchronize", self._host_waits_for_stream),
            (torch._C, "_cuda_synchronize", self._hold),
        )
        for owner, name, begins in calls:
            around_calls(undo, owner, name, begins, recorder.end_wait)

    def communication_begins(self, holds_stream: bool = True) -> bool:
        if not self._is_training():
            return False
        if self._timer.is_capturing():
            self._recorder.lose_sight_of_waiting("the ranks communicate inside a CUDA graph")
            return False
        if (stream := self._timer.current_stream_id()) != self._timer.stream_id:
            self._communicating.add(stream)
            return False
        if holds_stream:
            self._recorder.begin_wait()
        return holds_stream

    def _collective(self, *args: Any, opts: Any = None, **kwargs: Any) -> bool:
        return self.communication_begins(not getattr(opts or args[-1], "asyncOp", True))

    def _event_is_recorded(self, event: Any, stream: Any = None) -> None:
        event.stepwatch_stream_id = self._id_of(stream)

    def _stream_waits(self, event: Any, stream: Any = None) -> bool:
        return self._id_of(stream) == self._timer.stream_id and self._host_waits_for_event(event)

    def _host_waits_for_event(self, event: Any) -> bool:
        return self._communicates(getattr(event, "stepwatch_stream_id", None)) and self._hold()

    def _host_waits_for_stream(self, stream: Any) -> bool:
        return self._communicates(stream.stream_id) and self._hold()

    def _hold(self) -> bool:
        if holds := self._is_training():
            self._recorder.begin_wait()
        return holds

    def _communicates(self, stream_id: int | None) -> bool:
        return stream_id in self._communicating and stream_id != self._timer.stream_id

    def _id_of(self, stream: Any) -> int:
        return self._timer.current_stream_id() if stream is None else int(stream.stream_id)


@functools.cache
def _functional_collectives() -> SimpleNamespace:
    """The wait of DTensor and of compiled code, as a function that can be wrapped.

    It is an operator, which C++ calls too. Its kernel stays for the life of the process, since
    the dispatcher cannot safely drop one that another thread may be blocked in.
    """
    run_kernel = torch.ops._c10d_functional.wait_tensor.default._op_dk
    torchs_own = torch._C.DispatchKey.CompositeExplicitAutograd
    library = torch.library.Library("_c10d_functional", "IMPL")
    calls = SimpleNamespace(wait_tensor=functools.partial(run_kernel, torchs_own), library=library)

    @uncompiled
    def wait_tensor(tensor: Any) -> Any:
        with torch._C.DisableTorchFunction():  # The job's overrides have seen this call already.
            return calls.wait_tensor(tensor)

    for device_type in ("CPU", "CUDA"):
        library.impl("wait_tensor", wait_tensor, device_type)
    return calls
