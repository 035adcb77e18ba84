import itertools
import warnings

from torch.profiler import ProfilerAction, schedule

from stepwatch.runtime.profiling.schedule import PlannedWindow, Schedule
from stepwatch.runtime.profiling.window_queue import WindowQueue
from tests.support.needs import need_pinned_torch

PHASES = {
    ProfilerAction.NONE: None,
    ProfilerAction.WARMUP: "warm",
    ProfilerAction.RECORD: "record",
    ProfilerAction.RECORD_AND_SAVE: "record",
}


def test_every_schedule_gives_the_steps_that_torch_gives():
    need_pinned_torch("has no skip_first_wait")
    for numbers in itertools.product((0, 3), (0, 2), (0, 1, 2), (1, 3), (0, 1, 3), (0, 1)):
        names = ("skip_first", "wait", "warmup", "active", "repeat", "skip_first_wait")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torchs = schedule(**dict(zip(names, numbers, strict=True)))
        queue, ours = WindowQueue(Schedule(*numbers, origin=100)), {}
        for step in range(100, 140):
            if window := queue.take(step):
                ours |= dict.fromkeys(range(window.begin, window.start), "warm")
                ours |= dict.fromkeys(range(window.start, window.stop), "record")
        assert [ours.get(100 + n) for n in range(40)] == [PHASES[torchs(n)] for n in range(40)]


def test_an_extra_window_never_overlaps_a_scheduled_one():
    plan = Schedule(skip_first=10, wait=0, warmup=2, active=3, repeat=1)

    assert plan.fit(5, "trigger") == PlannedWindow(5, 7, 10, "trigger")
    assert (
        plan.fit(6, "trigger") == plan.fit(12, "trigger") == PlannedWindow(10, 12, 15, "schedule")
    )
    assert plan.fit(13, "trigger") == PlannedWindow(15, 17, 20, "trigger")


def test_nothing_is_due_between_windows():
    queue = WindowQueue(Schedule(skip_first=0, wait=995, warmup=2, active=3, repeat=2))
    due = []
    for _ in range(3):
        queue.rest()
        due.append(queue.due)
        queue.take(queue.due if due[-1] < 5000 else 5000)

    assert due == [995, 1995, float("inf")]
