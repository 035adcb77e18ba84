"""Rank 0 ends its run short of the plan, and asks whether that leaves others waiting."""

import pytest

from stepwatch.runtime.stalls import desertion
from tests.runtime.ranks.job import TICK, Job


def leave(rank):
    rank.stalls._machine.leave(rank.training.look(), rank.training.farewell("finished"))
    rank.tick = lambda: None


def ask(job, monkeypatch):
    """The answer for a rank 0 that has done no step, and the seconds that it took."""

    def comes_true(condition, seconds):
        while job.clock() < began + seconds and not condition():
            job.run(TICK, train=False)

    began = job.clock()
    monkeypatch.setattr(desertion, "comes_true", comes_true)
    leave(job.ranks[0])
    return desertion.ranks_left_waiting(job.ranks[0].link, -1), job.clock() - began


@pytest.mark.parametrize("seconds_before", [0, TICK, 5])
def test_ranks_that_wait_are_found_however_short_the_run(seconds_before, monkeypatch):
    job = Job(3)
    job.run(seconds_before)
    for rank in job.ranks[1:]:
        rank.training.stand(job.clock(), waits_in="all_reduce")
    assert sorted(ask(job, monkeypatch)[0]) == [1, 2]


@pytest.mark.parametrize("seconds_before", [0, 5])
def test_it_is_quick_where_all_stop_together(seconds_before, monkeypatch):
    job = Job(3)
    job.run(seconds_before)
    for rank in job.ranks[1:]:
        leave(rank)
    waiting, seconds = ask(job, monkeypatch)
    assert waiting == [] and seconds < 1
