"""The agreement between ranks, with the ranks' threads taking turns on a real store."""

from types import SimpleNamespace

import pytest

from stepwatch.runtime.profiling.listener import Listener
from stepwatch.runtime.profiling.schedule import Schedule
from stepwatch.runtime.profiling.window_queue import WindowQueue
from stepwatch.runtime.ranks.store import Store
from tests.support.clock import FakeClock
from tests.support.ranks import store_on_loopback


class Job:
    def __init__(self, size):
        self.store, self.clock = store_on_loopback(), FakeClock()
        self.queues = [WindowQueue(Schedule(0, 0, 1, 2, 1, enabled=False)) for _ in range(size)]
        self.listeners = [self._listener(rank, size) for rank in range(size)]
        self.taken = [[] for _ in range(size)]

    def _listener(self, rank, size):
        run = SimpleNamespace(rank=rank, world_size=size, has_store=size > 1)
        run.connect = lambda name: Store(self.store, name) if size > 1 else None
        listener = Listener(run, "test/", self.queues[rank], None, 600, self.clock)
        self.queues[rank].await_decision = lambda offer: listener.tick()
        return listener

    def tick(self, *ranks):
        for rank in ranks or range(len(self.listeners)):
            self.listeners[rank].tick()

    def step(self, count, listening=None):
        for _ in range(count):
            self.clock.advance(1)
            for queue, taken in zip(self.queues, self.taken, strict=True):
                queue.step += 1
                if window := queue.take(queue.step):
                    taken.append(window.start)
            self.tick(*listening or ())


@pytest.mark.parametrize("size", [1, 4])
def test_all_ranks_take_the_same_window(size):
    job = Job(size)
    job.listeners[0].on_slowdown("straggler")
    job.step(20)

    assert len(job.taken[0]) == 1
    assert job.taken == [job.taken[0]] * size


def test_no_rank_records_steps_that_one_heard_of_too_late():
    job = Job(3)
    job.listeners[0].on_slowdown("straggler")
    job.step(30, listening=[0, 1])
    assert job.taken == [[], [], []]

    job.step(100)
    assert len(job.taken[0]) == 1
    assert job.taken == [job.taken[0]] * 3


def test_a_rank_that_has_not_heard_the_decision_asks_when_it_gets_there():
    job = Job(3)
    job.listeners[0].on_slowdown("straggler")
    job.tick(0, 1, 2)
    job.step(10, listening=[0])

    assert job.taken == [[3], [3], [3]]


def test_slowdowns_wait_for_the_cool_down():
    job = Job(1)
    for _ in range(7):
        job.listeners[0].on_slowdown("slowdown")
        job.step(100)

    assert job.taken == [[3, 603]]


def test_a_dead_store_is_asked_once():
    job = Job(2)
    job.store = None
    with pytest.raises(AttributeError):
        job.tick(1)
    job.tick(1)
