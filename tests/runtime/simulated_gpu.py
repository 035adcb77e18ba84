"""A GPU on a fake clock, with streams and events, and collectives that behave as NCCL's do."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import torch.distributed as dist

from stepwatch.runtime.pytorch import waits


class SimulatedGpu:
    """Takes the place of torch.cuda. It objects to whatever would spoil a real job."""

    def __init__(self, clock, monkeypatch):
        self.clock, self.streams = clock, []
        self.capturing = self.broken = False
        self.events_made = self.stamps = self.host_waits = self.allocated = 0
        gpu = self

        class Stream:
            # torch's own code, so that these tests notice if it stops going through Event.
            wait_event, wait_stream = torch.cuda.Stream.wait_event, torch.cuda.Stream.wait_stream
            record_event = torch.cuda.Stream.record_event
            device_index = 0

            def __init__(self):
                self.stream_id, self.free_at = len(gpu.streams), 0.0
                gpu.streams.append(self)

            def query(self):
                assert not gpu.capturing
                return self.free_at <= clock()

            def synchronize(self):
                gpu.block_host_until(self.free_at)

        class EventBase:
            def record(self, stream):
                if self.is_timed:
                    assert not gpu.capturing
                    gpu.stamps += 1
                if gpu.broken:
                    raise RuntimeError("device-side assert")
                self.time = max(stream.free_at, clock())

        class Event(EventBase):
            def __init__(self, enable_timing=False):
                self.is_timed = enable_timing
                gpu.events_made += 1

            def record(self, stream=None):
                super().record(stream or gpu.current)

            def wait(self, stream=None):
                stream = stream or gpu.current
                stream.free_at = max(stream.free_at, self.time)

            def synchronize(self):
                gpu.block_host_until(self.time)

            def query(self):
                assert not gpu.capturing
                return self.time <= clock()

            def elapsed_time(self, later):
                assert self.query() and later.query()
                return (later.time - self.time) * 1000

        class Graph:
            def capture_begin(self):
                gpu.capturing = True

            def capture_end(self):
                gpu.capturing = False

        class Work:
            def __init__(self, ends):
                self.ends = ends

            def wait(self):
                gpu.current.free_at = max(gpu.current.free_at, self.ends)

        class ProcessGroup:
            def allreduce(self, seconds, opts):
                if opts.asyncOp:
                    return Work(max(gpu.current.free_at, clock()) + seconds)
                return gpu.launch(seconds)

            def monitored_barrier(self, seconds):
                clock.advance(seconds)

        self.current, self.group = Stream(), ProcessGroup()
        stand_ins = [
            (
                torch.cuda,
                {
                    "Stream": Stream,
                    "Event": Event,
                    "CUDAGraph": Graph,
                    "current_stream": lambda device=None: self.current,
                    "device": nullcontext,
                    "is_initialized": lambda: True,
                    "device_count": lambda: 1,
                    "memory_allocated": lambda index: self.allocated,
                    "memory_reserved": lambda index: self.allocated,
                    "current_device": lambda: 0,
                    "default_stream": lambda index: self.streams[0],
                    "get_device_properties": lambda device: SimpleNamespace(total_memory=80 << 30),
                    "memory_stats_as_nested_dict": lambda device: {
                        "allocated_bytes": {"all": {"current": self.allocated, "peak": 1 << 30}}
                    },
                },
            ),
            (torch.cuda.streams, {"Event": Event}),
            (
                torch._C,
                {
                    "_CudaEventBase": EventBase,
                    "_cuda_getCurrentStream": lambda index: (self.current.stream_id, 0, 1),
                    "_cuda_isCurrentStreamCapturing": lambda: self.capturing,
                    "_cuda_synchronize": lambda: self.block_host_until(self.done_at),
                },
            ),
            (
                dist,
                {
                    "Work": Work,
                    "ProcessGroup": ProcessGroup,
                    "is_initialized": lambda: True,
                    "get_world_size": lambda: 2,
                    "get_backend_config": lambda: "cuda:nccl",
                },
            ),
            (waits._functional_collectives(), {"wait_tensor": Work.wait}),
        ]
        for owner, attributes in stand_ins:
            for name, value in attributes.items():
                monkeypatch.setattr(owner, name, value, raising=False)

    @property
    def done_at(self):
        return max(stream.free_at for stream in self.streams)

    def launch(self, seconds):
        self.current.free_at = max(self.current.free_at, self.clock()) + seconds

    def all_reduce(self, seconds, async_op=False):
        """It takes `seconds` from this rank's arrival, however late that is."""
        return self.group.allreduce(seconds, SimpleNamespace(asyncOp=async_op))

    def block_host_until(self, time):
        self.host_waits += 1
        self.clock.advance(max(time - self.clock(), 0))

    def catch_up(self):
        self.clock.advance(max(self.done_at - self.clock(), 0))

    @contextmanager
    def on(self, stream):
        before, self.current = self.current, stream
        yield stream
        self.current = before
