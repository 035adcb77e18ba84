"""The profiler's conduct on CUDA: with a faked device, and on a real one where there is one."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from stepwatch.callbacks.profiler.dist_profiler import DistProfiler
from stepwatch.callbacks.profiler.scheduled_profiler import ScheduledProfiler
from stepwatch.runtime.profiling import aftermath, windows
from stepwatch.runtime.pytorch import device, profiler_state
from stepwatch.runtime.pytorch.flight_recorder import NCCL, Pending
from tests.callbacks.profiling import as_validation, begin, names, recorded_steps, traces, train
from tests.support.clock import FakeClock

pytestmark = pytest.mark.usefixtures("no_faults")
EARLY = {"skip_first": 1, "warmup": 1, "active": 2}


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimpleNamespace(capturing=False, pending=None, dry=True, waits=[], distributed=False)
    monkeypatch.setattr(device, "is_in_use", lambda: True)
    monkeypatch.setattr(device, "pending_collectives", lambda: gpu.pending)
    dist = SimpleNamespace(is_available=lambda: True, is_initialized=lambda: gpu.distributed)
    monkeypatch.setattr(device, "dist", dist)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: gpu.capturing)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: gpu.waits.append(gpu.capturing))
    stream = SimpleNamespace(query=lambda: gpu.dry)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(windows, "_LAST_WAIT_SECONDS", 0.01)
    return gpu


@pytest.mark.parametrize(
    ("pending", "dry", "steps"),
    [([Pending(NCCL, 5, 4)], True, []), (None, False, []), ([], True, [[2]])],
)
def test_a_failure_waits_for_no_collective(gpu, log, pending, dry, steps):
    gpu.distributed, gpu.pending, gpu.dry = True, pending, dry
    profiler = ScheduledProfiler(**EARLY)
    begin(profiler)
    for _ in range(3):
        profiler.end_batch()
    profiler.end_run("failed")

    assert (recorded_steps("."), gpu.waits) == (steps, [])
    assert len(log.having("collectives are still pending on the GPU")) == (not steps)
    assert not profiler_state.thread_is_recorded()


@pytest.mark.parametrize(
    ("captured", "recorded"), [((0, 1), [3]), ((1,), [3]), ((3, 4), [2, 3, 4, 5])]
)
def test_a_window_neither_begins_nor_ends_in_a_graph_capture(gpu, captured, recorded):
    seen = []

    def each(step):
        seen.append(profiler_state.thread_is_recorded())
        gpu.capturing = step in captured

    train(ScheduledProfiler(**EARLY), 8, each=each)

    assert [step for step, is_recorded in enumerate(seen) if is_recorded] == recorded
    assert gpu.waits == [False]


def test_a_validation_in_the_warm_up_is_not_collected(gpu):
    profiler, claimed = ScheduledProfiler(**EARLY), []

    def each(step):
        if step == 1:
            as_validation(profiler, lambda: claimed.append(profiler_state.is_claimed()))
            claimed.append(profiler_state.is_claimed())

    train(profiler, 5, each=each)
    assert (claimed, recorded_steps(".")) == ([False, True], [[2, 3]])


def test_a_run_that_stays_slower_after_the_default_window_is_told(gpu, log, monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr(windows, "Aftermath", partial(aftermath.Aftermath, clock=clock))
    train(ScheduledProfiler(), 80, each=lambda step: clock.advance(0.1 if step < 5 else 0.12))

    assert len(log.having("stayed 20% slower since the profile (120.0 ms against 100.0")) == 1


@pytest.mark.gpu
def test_a_real_trace_has_the_kernels_of_training_only():
    profiler, square = DistProfiler(**EARLY), torch.randn(512, 512, device="cuda")
    train(profiler, 5, each=lambda step: (square.exp(), as_validation(profiler, square.tril)))

    (trace,) = traces(".")
    kernels = [each["name"] for each in trace["traceEvents"] if each.get("cat") == "kernel"]
    assert sum("exp" in name for name in kernels) == 2
    assert not any("tril" in name for name in kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("first", [0, 3])
def test_a_real_graph_capture_across_a_windows_edge_replays(first):
    graph, total = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    capture = torch.cuda.graph(graph)

    def each(step):
        if step == first:
            capture.__enter__()
            total.add_(1)
        if step == first + 1:
            capture.__exit__(None, None, None)

    train(ScheduledProfiler(**EARLY), 7, each=each)
    graph.replay()
    assert total.item() == 1
    assert names(traces(".")[0], "ProfilerStep")
