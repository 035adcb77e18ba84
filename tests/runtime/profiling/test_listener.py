"""Triggered windows, between simulated ranks."""

import pytest

from stepwatch.runtime.profiling.settings import Settings
from tests.runtime.ranks.job import Job

pytestmark = pytest.mark.usefixtures("no_faults")


def triggered(size, **options):
    job = Job(size, **options)
    job.run(3)
    job.ranks[0].listener.on_slowdown("straggler")
    return job


def taken(job):
    return [[window.start for window in rank.windows] for rank in job.ranks]


def deaf(rank, is_deaf=True):
    rank.backend.connection.is_away = is_deaf


@pytest.mark.parametrize("size", [1, 4])
def test_all_ranks_take_the_same_window(size):
    job = triggered(size)
    job.run(3)
    assert len(taken(job)[0]) == 1
    assert taken(job) == [taken(job)[0]] * size


def test_no_rank_records_steps_that_one_heard_of_too_late():
    job = triggered(3)
    deaf(job.ranks[2])
    job.run(3)
    assert taken(job) == [[], [], []]
    deaf(job.ranks[2], False)
    job.run(20)
    assert len(taken(job)[0]) == 1
    assert taken(job) == [taken(job)[0]] * 3


def test_a_trigger_at_the_very_start_waits_for_ranks_that_are_still_to_come():
    job = Job(3)
    job.ranks[0].listener.on_slowdown("straggler")
    job.ranks[2].is_frozen = True
    job.run(1.5)
    assert taken(job) == [[], [], []]
    job.ranks[2].is_frozen = False
    job.run(20)
    assert taken(job) == [taken(job)[0]] * 3 != [[]] * 3


def test_a_rank_that_has_booked_a_window_needs_to_hear_nothing_more():
    job = triggered(3)
    job.run(0.3)
    deaf(job.ranks[2])
    job.run(3)
    assert taken(job) == [taken(job)[0]] * 3 != [[]] * 3


def test_a_rank_that_does_not_record_has_no_vote(log):
    job = triggered(3, recorders={0, 1})
    deaf(job.ranks[2])
    job.run(3)
    assert [len(each) for each in taken(job)] == [1, 1, 0]


def test_slowdowns_wait_for_the_cool_down():
    job = Job(1)
    for _ in range(9):
        job.ranks[0].listener.on_slowdown("slowdown")
        job.run(2)
        job.clock.advance(98)
    assert len(taken(job)[0]) == 2


@pytest.mark.parametrize(
    ("ranks", "size", "expected"),
    [
        (None, 64, set(range(64))),
        ("all", 100, set(range(100))),
        (frozenset({1, 9}), 4, {1}),
        (None, 120, {rank for block in range(0, 120, 16) for rank in range(block, block + 8)}),
    ],
)
def test_who_records(ranks, size, expected):
    settings = object.__new__(Settings)
    vars(settings)["ranks"] = ranks
    assert settings.recorders(size) == expected
