import random
import sys
from types import SimpleNamespace

import pytest

from stepwatch.runtime.steps.recorder import Recorder
from stepwatch.runtime.steps.timeline import Section
from tests.support.clock import FakeClock


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def recorder(clock):
    return Recorder(clock)


def spend(recorder, *stays):
    for phase, seconds in stays:
        recorder.enter(phase)
        recorder.clock.advance(seconds)


def step(recorder):
    spend(recorder, ("data", 1), ("forward", 2), ("backward", 3), ("optimizer", 4))
    recorder.end_step()


def test_a_step_holds_its_phases_and_not_what_lies_between_steps(recorder):
    step(recorder)
    spend(recorder, ("other", 0.5), ("validation", 50), ("validation", 60), ("other", 0.25))
    step(recorder)
    steps, spans = recorder.drain()
    assert [(each.number, each.seconds, each.phases) for each in steps] == [
        (1, 10, (1, 2, 3, 4, 0)),
        (2, 10.75, (1, 2, 3, 4, 0.75)),
    ]
    assert [(each.phase, each.step, each.seconds) for each in spans[1:]] == [
        ("validation", 1, 50),
        ("validation", 1, 60),
    ]
    assert recorder.drain() == ([], [])


def test_waiting_ends_with_its_sign_or_the_next_mark_and_leaves_the_position(recorder, clock):
    spend(recorder, ("forward", 1))
    recorder.begin_wait()
    clock.advance(2)
    assert recorder.position() == ("forward", 1000, 1)
    recorder.end_wait()
    clock.advance(1)
    spend(recorder, ("backward", 3))
    recorder.begin_wait()
    clock.advance(5)
    recorder.end_step()
    [only], _ = recorder.drain()
    assert (only.phases, only.waited) == ((0, 4, 8, 0, 0), (0, 2, 5, 0, 0))


def test_a_wait_around_another_counts_whole(recorder, clock):
    spend(recorder, ("other", 1))
    recorder.begin_wait()
    clock.advance(4)
    recorder.begin_wait()
    clock.advance(1)
    recorder.end_wait()
    clock.advance(5)
    recorder.end_wait()
    clock.advance(2)
    recorder.end_step()
    [only], _ = recorder.drain()
    assert (only.seconds, sum(only.waited)) == (13, 10)


def test_a_mark_ends_all_open_waits_and_their_late_ends_do_no_harm(recorder, clock):
    spend(recorder, ("forward", 1))
    for _ in range(2):
        recorder.begin_wait()
        clock.advance(1)
    spend(recorder, ("backward", 3))
    recorder.end_wait()
    recorder.end_wait()
    recorder.begin_wait()
    clock.advance(5)
    recorder.end_wait()
    clock.advance(7)
    recorder.end_step()
    assert recorder.drain()[0][0].waited == (0, 2, 5, 0, 0)


def test_our_own_work_is_kept_out_of_the_step(recorder, clock):
    spend(recorder, ("other", 1))
    recorder.begin_section(outer := Section("profiler"))
    recorder.begin_section(Section("profiler"))
    clock.advance(9)
    assert recorder.phase_now == "profiler"
    recorder.end_section(outer)
    clock.advance(1)
    assert recorder.phase_now == "other"
    recorder.end_step()
    assert recorder.drain()[0][0].seconds == 2


def test_steps_are_numbered_from_a_resume_and_by_their_batches(recorder):
    recorder.resume_from(40)
    spend(recorder, ("forward", 1))
    assert recorder.position().step == 41
    recorder.end_step(4)
    spend(recorder, ("checkpoint", 1))
    assert recorder.position().step == recorder.drain()[0][0].number == 44


def test_a_hook_after_a_step_carries_that_steps_number(recorder):
    step(recorder)
    numbers = []
    for phase in ("other", "checkpoint", "other", "data", "other"):
        recorder.enter(phase)
        numbers.append(recorder.position().step)
    assert numbers == [1, 1, 1, 2, 2]


def test_one_hang_does_not_become_the_usual_time(recorder):
    assert recorder.usual_seconds("data") is None
    spend(recorder, ("data", 1), ("data", 900), ("data", 1), ("forward", 5))
    assert recorder.usual_seconds("data") == 1
    assert recorder.usual_seconds("forward") is None


@pytest.mark.parametrize("seed", range(20))
def test_folding_short_steps_keeps_totals_hiccups_spans_and_usual_times(seed):
    def record(may_fold):
        chance, recorder = random.Random(seed), Recorder(FakeClock(1e6))
        recorder.may_fold = may_fold
        for _ in range(400):
            spend(recorder, *((phase, chance.uniform(1e-4, 4e-4)) for phase in ("data", "forward")))
            if chance.random() < 0.01:
                spend(recorder, (chance.choice(["backward", "forward"]), 1))
            recorder.end_step()
            spend(recorder, ("other", 1e-4), *[("validation", 1e-4)] * (chance.random() < 0.01))
        steps, spans = recorder.drain()
        totals = [sum(column) for column in zip(*(step.phases for step in steps), strict=True)]
        slow = [step.number for step in steps if step.seconds > 0.5]
        return (
            len(steps),
            totals,
            (slow, spans, recorder.position()),
            recorder.usual_seconds("data"),
        )

    plain, folded = record(False), record(True)
    assert folded[0] < plain[0] == 400
    assert folded[1] == pytest.approx(plain[1], abs=1e-6)
    assert folded[2] == plain[2]
    assert 1e-4 <= folded[3] <= 4e-4


class FakeCuda:
    """A device that has worked up to `reached`, and is handed work that ends at `queued`."""

    def __init__(self):
        self.queued = self.reached = self.events_made = 0
        self.capturing = self.broken = False

    def is_current_stream_capturing(self):
        return self.capturing

    def current_stream(self, device):
        return self

    def Event(self, enable_timing):
        self.events_made += 1
        return FakeEvent(self)


class FakeEvent:
    """It has no `synchronize`, and objects to what would spoil a real job."""

    def __init__(self, cuda):
        self.cuda = cuda

    def record(self, stream):
        assert not stream.capturing
        if stream.broken:
            raise RuntimeError("device-side assert")
        self.time = stream.queued

    def query(self):
        assert not self.cuda.capturing
        return self.time <= self.cuda.reached

    def elapsed_time(self, later):
        assert self.query() and later.query()
        return (later.time - self.time) * 1000


@pytest.fixture
def cuda(recorder, monkeypatch):
    cuda = FakeCuda()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", SimpleNamespace(device=str, cuda=cuda))
        recorder.use_device("cuda:0")
    return cuda


def launch_step(recorder, cuda):
    """The host needs 1 s for each phase; the device 0, 10, 20 (5 of them waiting) and 3."""
    for phase, seconds in [("data", 0), ("forward", 10), ("backward", 15), ("optimizer", 3)]:
        spend(recorder, (phase, 1))
        cuda.queued += seconds
        if phase == "backward":
            recorder.begin_wait()
            cuda.queued += 5
    recorder.end_step()


def test_cuda_steps_come_late_with_the_devices_times(recorder, cuda, no_faults):
    launch_step(recorder, cuda)
    assert recorder.drain()[0] == []
    cuda.reached = cuda.queued
    launch_step(recorder, cuda)
    [first], _ = recorder.drain()
    assert (first.number, first.phases, first.waited) == (1, (0, 10, 20, 3, 0), (0, 0, 5, 0, 0))
    [last], _ = recorder.drain(final=True)
    assert (last.number, last.phases) == (2, (1, 1, 1, 1, 0))


def test_cuda_events_are_reused_and_none_is_spent_on_validation(recorder, cuda, no_faults):
    for _ in range(200):
        launch_step(recorder, cuda)
        spend(recorder, *[("validation", 1)] * 30)
        cuda.queued += 30
        cuda.reached = cuda.queued
    assert cuda.events_made < 20
    assert [each.seconds for each in recorder.drain()[0]] == [33] * 199


def test_a_graph_capture_meets_no_event(recorder, cuda, no_faults):
    launch_step(recorder, cuda)
    cuda.capturing = True
    launch_step(recorder, cuda)
    cuda.capturing, cuda.reached = False, 1e9
    launch_step(recorder, cuda)
    assert [each.number for each in recorder.drain()[0]] == [1, 2, 3]


def test_a_failing_device_costs_one_warning_and_no_step(recorder, cuda, log):
    launch_step(recorder, cuda)
    cuda.broken = True
    launch_step(recorder, cuda)
    launch_step(recorder, cuda)
    assert [each.seconds for each in recorder.drain()[0]] == [4, 4, 4]
    assert len(log.having("device-side assert")) == len(log.lines) == 1


@pytest.mark.parametrize("device", ["cpu", "mps", None])
def test_other_devices_are_timed_by_the_host(device, recorder, clock):
    recorder.use_device(device)
    recorder.enter("forward")
    clock.advance(3)
    recorder.end_step()
    assert [step.seconds for step in recorder.drain()[0]] == [3]


@pytest.mark.gpu
def test_a_real_gpu_charges_its_work_to_the_phase_that_launched_it(no_faults):
    import torch

    recorder = Recorder()
    recorder.use_device("cuda")
    square = torch.randn(4096, 4096, device="cuda")
    for _ in range(5):
        recorder.enter("forward")
        for _ in range(20):
            square @ square
        recorder.enter("other")
        torch.cuda.synchronize()  # The host spends the step here; the device does not.
        recorder.end_step()
    _, forward, _, _, other = recorder.drain()[0][2].phases
    assert forward > 3 * other
