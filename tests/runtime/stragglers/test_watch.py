"""The exchange of digests between simulated ranks, on a fake clock."""

import pytest

from stepwatch.runtime.run.finding import Finding
from stepwatch.runtime.steps.recorder import Step
from tests.runtime.ranks.job import TICK, Job


def train(job, steps, seconds=0.2, slow=None, factor=2, is_disturbed=False):
    """Every step takes as long as the slowest rank's."""
    whole = seconds * (1 if slow is None else factor)
    for _ in range(steps):
        for rank in (each for each in job.ranks if not each.is_frozen):
            rank.training.step += 1
            waited = 0.0 if rank.rank == slow else whole - seconds
            step = Step(
                rank.training.step, 1, 0.0, whole, (0, whole, 0, 0, 0), (0, waited, 0, 0, 0)
            )
            rank.pace.add([step], 0.0, is_disturbed)
        job.run(max(round(whole / TICK), 1) * TICK, train=False)


@pytest.mark.parametrize("before", [0, 50, 53, 57])
@pytest.mark.parametrize(("factor", "within"), [(2, 6), (1.2, 30)])
def test_the_exchange_keeps_up_with_the_evidence(before, factor, within):
    job = Job(2)
    train(job, before)
    train(job, within, slow=1, factor=factor)
    job.run(0.3, train=False)
    assert [found.ranks for _, found in job.findings("straggler")] == [(1,)]


def test_a_healthy_job_is_asked_only_every_few_seconds():
    job = Job(2)
    train(job, 200)
    asked = set()
    for _ in range(100):
        train(job, 1)
        asked.add(job.ranks[1].pace._answer[0])
    assert 4 <= len(asked) <= 6


def test_ranks_hurry_only_at_first_and_when_their_steps_get_slower():
    job = Job(2)

    def hurried_after(steps, **slowness):
        train(job, steps, **slowness)
        return [rank.link.is_hurried for rank in job.ranks]

    assert hurried_after(10) == [True, True]
    assert hurried_after(50) == [False, False]
    assert hurried_after(2, slow=1) == [True, True]
    assert hurried_after(60, slow=1) == [False, False]


def test_profiled_steps_are_not_judged():
    job = Job(2)
    train(job, 10)
    train(job, 10, slow=0, is_disturbed=True)
    train(job, 10)
    assert job.findings("straggler") == job.ranks[0].pace.losses() == []


def test_a_silent_rank_neither_hides_a_straggler_nor_is_blamed():
    job = Job(4)
    train(job, 10)
    job.ranks[3].is_frozen = True
    train(job, 40, slow=2)
    assert [found.ranks for _, found in job.findings("straggler")] == [(2,)]


def test_the_losses_are_of_the_whole_run_and_a_stall_counts_once():
    job = Job(2)
    pace = job.ranks[0].pace
    train(job, 20, slow=1)
    pace.note_finding(Finding(kind="stall", prefix="", evidence=""))
    train(job, 1, slow=1, factor=100)
    pace.note_finding(Finding(kind="recovered", prefix="", evidence="", figures={"seconds": 20}))
    train(job, 20, slow=1)
    train(job, 220)
    stalls, straggler = pace.losses()
    assert (stalls.cause, straggler.cause) == ("stalls", "rank 1 slow in forward")
    assert straggler.seconds == pytest.approx(39 * 0.2, rel=0.01)  # One step is warm-up.
    assert [stalls.share, straggler.share] == pytest.approx([0.25, 0.1], abs=0.015)


def test_the_first_steps_wait_for_a_rank_that_has_not_posted_yet():
    job = Job(4)
    job.ranks[3].pace.exchange, exchange = lambda at: None, job.ranks[3].pace.exchange
    train(job, 6, slow=3)
    job.ranks[3].pace.exchange = exchange
    train(job, 1, slow=3)
    job.run(1, train=False)
    assert [found.ranks for _, found in job.findings("straggler")] == [(3,)]
