"""A step's parts and waits by the device's clock: on a simulated GPU, and on a real one."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
import torch
import torch.distributed as dist

from stepwatch.callbacks.loop_events import RunSetup
from stepwatch.integrations.loop import TimeMonitor, track
from stepwatch.runtime.pytorch import waits
from stepwatch.runtime.pytorch.model_hooks import watch_model
from stepwatch.runtime.ranks.backend import Backend
from stepwatch.runtime.run.loop import Loop
from stepwatch.runtime.stalls.local_rank import ThisRank
from stepwatch.runtime.stalls.timer import Limits
from stepwatch.runtime.steps.recorder import Recorder
from stepwatch.runtime.steps.timeline import Section
from tests.integrations.adapters import events
from tests.runtime.simulated_gpu import SimulatedGpu
from tests.support.clock import FakeClock


@pytest.fixture
def gpu(monkeypatch):
    return SimulatedGpu(FakeClock(), monkeypatch)


@pytest.fixture
def recorder(gpu):
    recorder = Recorder(gpu.clock)
    recorder.use_device("cuda:0")
    unhook = watch_model(recorder, None)
    yield recorder
    unhook()


def launch_step(recorder, gpu, backward=lambda: None):
    """The device needs 10 s forward, 20 s backward and 3 s for the optimizer; the host, none."""
    for phase, seconds in [("data", 0), ("forward", 10), ("backward", 20), ("optimizer", 3)]:
        recorder.enter(phase)
        if phase == "backward":
            backward()
        gpu.launch(seconds)
    recorder.end_step()


def finished_steps(recorder, gpu):
    gpu.catch_up()
    recorder.enter("ending")
    return recorder.drain(final=True)[0]


def synchronous(gpu):
    gpu.all_reduce(7)


def partly_hidden(gpu):
    work = gpu.all_reduce(11, async_op=True)
    gpu.launch(4)
    work.wait()


def functional(gpu):
    work = gpu.all_reduce(11, async_op=True)
    gpu.launch(4)
    waits._functional_collectives().wait_tensor(work)


def on_a_side_stream(gpu, communicate=True):
    side = torch.cuda.Stream()
    side.wait_stream(gpu.current)
    with gpu.on(side):
        gpu.all_reduce(11) if communicate else gpu.launch(11)
    event = side.record_event()
    gpu.launch(4)
    return side, event


def fsdp2(gpu):
    gpu.current.wait_event(on_a_side_stream(gpu)[1])


def fsdp1(gpu):
    gpu.current.wait_stream(on_a_side_stream(gpu)[0])


def zero3_fetch(gpu):
    work, side = gpu.all_reduce(11, async_op=True), torch.cuda.Stream()
    gpu.launch(4)
    with gpu.on(side):
        work.wait()
    gpu.current.wait_stream(side)


def zero3_reduce(gpu):
    on_a_side_stream(gpu)[0].synchronize()


def zero3_limit(gpu):
    on_a_side_stream(gpu)[1].synchronize()


def zero2(gpu):
    on_a_side_stream(gpu)
    torch._C._cuda_synchronize()


def on_the_host(gpu):
    """The device still has 10 s of forward to do."""
    gpu.group.monitored_barrier(17)


def loader_stream(gpu):
    gpu.current.wait_stream(on_a_side_stream(gpu, communicate=False)[0])


def fully_hidden(gpu):
    work = gpu.all_reduce(3, async_op=True)
    gpu.launch(4)
    work.wait()


def checkpoint_thread(gpu):
    thread = threading.Thread(target=gpu.all_reduce, args=(7,))
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    ("way", "own", "waited"),
    [
        *((way, 0, 7) for way in (synchronous, on_the_host)),
        *((way, 4, 7) for way in (partly_hidden, functional, fsdp1, fsdp2)),
        *((way, 4, 7) for way in (zero2, zero3_fetch, zero3_reduce, zero3_limit)),
        (loader_stream, 11, 0),
        (fully_hidden, 4, 0),
        (checkpoint_thread, 7, 0),
    ],
)
def test_waiting_is_the_time_for_which_communication_holds_the_compute_stream(
    recorder, gpu, no_faults, way, own, waited
):
    launch_step(recorder, gpu, lambda: way(gpu))
    [step] = finished_steps(recorder, gpu)
    assert (step.phases, step.waited) == ((0, 10, 20 + own + waited, 3, 0), (0, 0, waited, 0, 0))
    assert recorder.sees_waiting == (way not in (loader_stream, checkpoint_thread))
    assert gpu.host_waits == (way in (zero2, zero3_reduce, zero3_limit))
    assert not step.is_estimate


def test_steps_come_late_and_the_unfinished_keep_the_hosts_times(recorder, gpu, no_faults):
    began = gpu.clock()
    launch_step(recorder, gpu)
    assert (recorder.drain()[0], recorder.device_behind_since()) == ([], began)
    gpu.catch_up()
    assert recorder.device_behind_since() is None
    launch_step(recorder, gpu)
    assert [(each.number, each.seconds) for each in recorder.drain()[0]] == [(1, 33)]
    [last], _ = recorder.drain(final=True)
    assert (last.number, last.is_estimate, last.idle) == (2, True, None)


def test_what_follows_a_step_is_not_charged_for_the_steps_unfinished_work(recorder, gpu, no_faults):
    logging, averaging = Section("logging"), Section("averaging")
    for _ in range(2):
        launch_step(recorder, gpu)
        recorder.begin_section(logging)
        gpu.catch_up()  # loss.item()
        gpu.clock.advance(1)
        recorder.end_section(logging)
        recorder.begin_section(averaging)
        gpu.launch(6)
        recorder.end_section(averaging)
    recorder.enter("checkpoint")
    gpu.catch_up()
    gpu.clock.advance(2)
    recorder.enter("ending")
    steps, spans = recorder.drain(final=True)
    assert [step.seconds for step in steps] == [33, 33]
    each_step = [("logging", 1), ("averaging", 6)]
    expected = [("setup", 0), *each_step, *each_step, ("checkpoint", 2)]
    assert [(span.phase, span.seconds) for span in spans] == expected


def test_a_device_that_is_found_late_goes_on_from_the_hosts_marks(gpu, no_faults):
    recorder, section = Recorder(gpu.clock), Section("warm-up")
    recorder.enter("forward")
    gpu.clock.advance(2)
    recorder.end_step()
    recorder.begin_section(section)
    gpu.clock.advance(3)
    recorder.use_device("cuda:0")
    gpu.launch(4)
    recorder.end_section(section)
    launch_step(recorder, gpu)
    gpu.catch_up()
    steps, spans = recorder.drain(final=True)
    assert [(step.number, step.seconds) for step in steps] == [(1, 2), (2, 33)]
    assert [(span.phase, span.seconds) for span in spans] == [("setup", 0), ("warm-up", 7)]


def test_the_device_is_idle_where_it_keeps_up_with_the_host(recorder, gpu, no_faults):
    for phase, host, device in [("data", 2, 0), ("forward", 9, 1), ("backward", 1, 20)]:
        recorder.enter(phase)
        gpu.launch(device)
        gpu.clock.advance(host)
    recorder.end_step()
    [step] = finished_steps(recorder, gpu)
    assert (step.phases, step.idle) == ((2, 9, 20, 0, 0), 11)


def test_events_are_reused_and_none_is_spent_on_a_validations_waits(recorder, gpu, no_faults):
    for _ in range(200):
        gpu.clock.advance(1)
        launch_step(recorder, gpu, lambda: synchronous(gpu))
        for _ in range(30):
            recorder.enter("validation")
            synchronous(gpu)
        gpu.catch_up()
    assert gpu.events_made < 50 and gpu.stamps == 1 + 200 * (7 + 30)
    assert [each.seconds for each in finished_steps(recorder, gpu)] == [40] * 200


def test_of_steps_with_very_many_waits_only_some_are_timed(recorder, gpu, no_faults):
    for number in range(160):
        recorder.enter("forward")
        for _ in range(50):  # To time them all would cost 4% of a step.
            gpu.launch(0.0002)
            gpu.all_reduce(0.0006 if number % 4 == 3 else 0.00002)
        recorder.end_step()
        gpu.catch_up()
    steps = finished_steps(recorder, gpu)
    timed = [step for step in steps if not step.is_estimate]
    assert 30 < len(timed) < 50 and {step.number % 4 for step in timed} == {0, 1, 2, 3}
    assert all(step.phases[1] - step.waited[1] == pytest.approx(0.01) for step in timed)
    assert min(step.waited[1] for step in steps) > 0


@pytest.mark.parametrize("communicates", [False, True])
def test_a_graph_capture_meets_no_event_and_hides_its_collectives(
    recorder, gpu, no_faults, communicates
):
    launch_step(recorder, gpu, lambda: synchronous(gpu))
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    launch_step(recorder, gpu, lambda: communicates and fsdp2(gpu))
    assert recorder.device_behind_since() is None
    graph.capture_end()
    assert recorder.device_behind_since() is not None
    launch_step(recorder, gpu)
    assert [each.number for each in finished_steps(recorder, gpu)] == [1, 2, 3]
    assert recorder.sees_waiting != communicates
    assert ("inside a CUDA graph" in str(recorder.why_waiting_is_unseen)) == communicates


def test_a_stall_during_a_capture_asks_the_device_nothing(recorder, gpu):
    backend, asked = Backend(), []
    backend.device_state = backend.recorded_calls = lambda *_: asked.append(gpu.capturing)
    rank, graph = ThisRank(backend, "node", recorder, Limits(1.0)), torch.cuda.CUDAGraph()
    graph.capture_begin()
    gpu.clock.advance(0.5)
    rank.look()
    assert rank.snapshot(with_dump=True).stacks
    graph.capture_end()
    rank.snapshot(with_dump=True)
    assert asked == [False, False]


@pytest.mark.parametrize("stage", ["fit", "test", "predict"])
def test_captures_are_followed_in_every_kind_of_run(gpu, no_faults, monkeypatch, stage):
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monitor, graph = TimeMonitor(), torch.cuda.CUDAGraph()
    begin = type(graph).capture_begin
    monitor.begin_run(Loop(owner=graph, framework="", stage=stage), RunSetup())
    graph.capture_begin()
    assert monitor._run.recorder.captures.open == 1
    graph.capture_end()
    assert monitor._run.recorder.captures.open == 0
    monitor.end_run()
    assert torch.cuda.CUDAGraph.capture_begin is begin


def test_a_failing_device_costs_one_warning_and_no_step(recorder, gpu, log):
    launch_step(recorder, gpu, lambda: synchronous(gpu))
    gpu.broken = True
    launch_step(recorder, gpu, lambda: synchronous(gpu))
    launch_step(recorder, gpu)
    assert [each.number for each in recorder.drain()[0]] == [1, 2, 3]
    assert len(log.having("device-side assert")) == len(log.lines) == 1
    assert not recorder.sees_waiting


def test_another_thread_ends_the_run_without_calling_the_device(recorder, gpu, no_faults):
    launch_step(recorder, gpu)
    gpu.broken, recorder.cuda_timer.is_capturing = True, None  # Any call would raise.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(recorder.enter, "ending").result()
        steps, _ = pool.submit(recorder.drain, True).result()
    assert [each.number for each in steps] == [1]


def test_waits_on_a_device_that_is_not_timed_are_unknown(gpu):
    recorder = Recorder(gpu.clock)
    recorder.use_device("xpu:0")
    unhook = watch_model(recorder, None)
    launch_step(recorder, gpu, lambda: partly_hidden(gpu))
    unhook()
    recorder.drain()
    assert not recorder.sees_waiting and "xpu" in recorder.why_waiting_is_unseen


@pytest.mark.parametrize("allocated_early", [True, False])
def test_without_a_model_a_fetch_behind_the_gpus_work_costs_nothing(
    gpu, monkeypatch, no_faults, without_reports, allocated_early
):
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monitor, weight = TimeMonitor(step_history=3), torch.ones(1, requires_grad=True)
    monitor._clock, gpu.allocated = gpu.clock, allocated_early
    weight.register_hook(lambda _: gpu.launch(20))
    with track(monitor) as run:
        for _ in run.train(gpu.clock.advance(4) for _ in range(6)):
            gpu.allocated = 1
            gpu.launch(10)
            weight.sum().backward()
        gpu.catch_up()
    parts = {part: seconds for part, seconds in monitor.progress.phase_seconds.items() if seconds}
    assert parts == {"backward": 20, "other": 10}


def test_the_devices_memory_reaches_the_event_log(gpu, monkeypatch, no_faults, without_reports):
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monitor = TimeMonitor(progress_seconds=0.02)
    monitor._clock, gpu.allocated = gpu.clock, 200_000_000

    def logged():
        return [each["device_mb"] for each in events("usage") if each.get("device_mb")]

    with track(monitor) as run:
        for _ in run.train(range(3000)):
            gpu.clock.advance(1)
            time.sleep(0.02)
            with suppress(ValueError):  # The log is not there yet, or is being written.
                if logged():
                    break
    assert logged()[0][0] == 200


@pytest.mark.gpu
@pytest.mark.parametrize("is_told", [True, False])
def test_a_real_gpu_charges_its_work_to_the_phase_that_launched_it(no_faults, is_told):
    model, rows = torch.nn.Linear(4096, 4096).cuda(), torch.randn(32768, 4096, device="cuda")
    monitor = TimeMonitor(step_history=4)
    with track(monitor, model=model if is_told else None) as run:
        for _ in run.train(time.sleep(0.004) for _ in range(10)):
            model(rows).sum().backward()  # The host launches this in far less than a fetch's time.
        torch.cuda.synchronize()
    parts = monitor.progress.phase_seconds
    print(parts)
    assert min(parts["forward" if is_told else "other"], parts["backward"]) > 0.004
    assert parts["data"] < 0.001


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "aot_eager", "cudagraphs"])
def test_a_real_gpus_parts_and_productive_share_are_the_planted_ones(no_faults, backend):
    torch._dynamo.reset()
    model = call = torch.nn.Linear(8, 8).cuda()
    if backend:
        call = torch.compile(lambda rows: model(rows).square(), backend=backend)
    optimizer, rows = torch.optim.SGD(model.parameters()), torch.ones(4, 8, device="cuda")
    monitor, cycles = TimeMonitor(step_history=8), 40_000_000

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        output = call(rows)
        torch.cuda._sleep(cycles)
        output.register_hook(lambda _: torch.cuda._sleep(2 * cycles))
        output.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda._sleep(cycles)

    with track(model=model) as run:  # It compiles, and captures its graph.
        for _ in run.train(range(4)):
            step()
        torch.cuda.synchronize()
    with track(monitor, model=model, root="second") as run:
        began = time.perf_counter()
        for _ in run.train(range(12)):
            step()
        torch.cuda.synchronize()
        unit = (time.perf_counter() - began) / 12 / 4
    planted = {"data": 0, "forward": unit, "backward": 2 * unit, "optimizer": 0, "other": unit}
    assert monitor.progress.phase_seconds == pytest.approx(planted, abs=0.1 * unit)
    [end] = events("end", "second")
    print(end)
    assert end["productive_share"] == pytest.approx(0.75, abs=0.05)
    assert sum(end["phase_seconds"].values()) == pytest.approx(end["wall_seconds"], rel=0.05)


@pytest.fixture
def nccl_alone():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    recorder, rows = Recorder(), torch.ones(8, device="cuda")
    dist.all_reduce(rows)
    recorder.use_device(rows.device)
    recorder.see_waiting()
    with ExitStack() as undo:
        yield (
            recorder,
            rows,
            lambda: waits.Waits(recorder, undo).follow_streams(recorder.cuda_timer),
        )
    dist.destroy_process_group()


@pytest.mark.gpu
def test_a_real_graph_with_a_collective_is_captured_unharmed(nccl_alone, no_faults):
    recorder, rows, watch = nccl_alone
    watch()
    recorder.enter("forward")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        recorder.enter("backward")
        dist.all_reduce(rows.mul_(2), async_op=True).wait()
    graph.replay()
    recorder.end_step()
    assert rows.tolist() == [2] * 8
    assert "inside a CUDA graph" in recorder.why_waiting_is_unseen


@pytest.mark.gpu
def test_a_real_gpu_has_only_some_steps_timed_if_they_are_all_collectives(nccl_alone, no_faults):
    recorder, rows, watch = nccl_alone

    def microseconds_a_call():
        began = time.perf_counter()
        recorder.enter("forward")
        for _ in range(300):
            dist.all_reduce(rows)
        recorder.end_step()
        torch.cuda.synchronize()
        recorder.enter("validation")
        return (time.perf_counter() - began) / 300 * 1e6

    alone = min(microseconds_a_call() for _ in range(4))
    watch()
    costs = [microseconds_a_call() - alone for _ in range(96)]
    steps = recorder.drain(final=True)[0][4:]
    timed = [cost for cost, step in zip(costs, steps, strict=True) if not step.is_estimate]
    print(f"a call {alone:.1f} µs; timed +{min(timed[2:]):.1f} µs, untimed +{min(costs):.1f} µs")
    assert recorder.sees_waiting and 3 < len(timed) < 24
