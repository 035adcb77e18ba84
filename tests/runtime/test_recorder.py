import random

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


def test_the_history_has_each_step_and_each_stay_between_them(recorder):
    step(recorder)
    spend(recorder, ("other", 1), ("checkpoint", 5), ("data", 1), ("forward", 1))
    recorder.begin_section(Section("upload"))
    assert recorder.history() == [
        ("setup", 1000, 0),
        ("", 1000, 1),
        ("", 1010, 2),
        ("checkpoint", 1011, 1),
        ("", 1016, 2),
        ("upload", 1018, 1),
    ]
    assert recorder.device_behind_since() is None


def test_an_unmarked_forward_pass_is_what_came_before_backward(recorder, clock):
    recorder.infer_forward()
    for _ in range(2):
        spend(recorder, ("data", 1), ("other", 2))
        recorder.begin_wait()
        clock.advance(1)
        spend(recorder, ("backward", 4))
    spend(recorder, ("other", 5))
    recorder.end_step()
    spend(recorder, ("other", 1), ("forward", 2), ("backward", 3))
    recorder.end_step()
    inferred, marked = recorder.drain()[0]
    assert (inferred.phases, inferred.waited) == ((2, 6, 8, 0, 5), (0, 2, 0, 0, 0))
    assert marked.phases == (0, 2, 3, 0, 1)


@pytest.mark.parametrize("device", ["cpu", "mps", None])
def test_other_devices_are_timed_by_the_host(device, recorder, clock):
    recorder.use_device(device)
    recorder.enter("forward")
    clock.advance(3)
    recorder.end_step()
    assert [step.seconds for step in recorder.drain()[0]] == [3]
