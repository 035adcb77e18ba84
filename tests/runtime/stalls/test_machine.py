"""The stall protocol between simulated ranks, on a fake clock."""

import pytest

from stepwatch.runtime.stalls import messages, watch
from tests.runtime.ranks.job import Job

pytestmark = pytest.mark.usefixtures("no_faults")
either_store = pytest.mark.parametrize("in_a_file", [False, True])


@pytest.fixture(autouse=True)
def ended(monkeypatch):
    """The ranks that would have exited, and the processes that each would have killed."""
    ranks = {}
    monkeypatch.setattr(watch, "end_job", lambda rank, _, others: ranks.setdefault(rank, others))
    return ranks


def healthy(size=3, **options):
    job = Job(size, **options)
    job.run(3)
    return job


@either_store
@pytest.mark.parametrize("frozen", [False, True])
def test_a_large_job_gets_one_verdict_and_few_lines(frozen, in_a_file, log):
    job = healthy(32, in_a_file=in_a_file, stall_seconds=8)
    job.hang(20, frozen=frozen)
    job.run(7.9)
    assert (job.states, log.warnings) == ({"healthy"}, [])
    job.run(4 if in_a_file else 1)
    assert (job.verdicts(), job.states) == ([(0, (20,))], {"judged"})
    assert log.having("wait in all_reduce #1682")
    assert len(log.having("STALL on rank")) == 9 + (not frozen)
    job.recover()
    job.run(5)
    assert (len(job.verdicts()), job.states) == (1, {"healthy"})


@pytest.mark.parametrize("frozen", [False, True])
def test_of_very_many_waiting_ranks_only_the_first_give_evidence(frozen, monkeypatch, log):
    monkeypatch.setattr(messages, "_WAITING_WITNESSES", 4)
    job = healthy(12, stall_seconds=8)
    job.hang(9, frozen=frozen)
    job.run(12)
    assert (job.verdicts(), job.states) == ([(0, (9,))], {"judged"})
    assert log.having("ranks 4-8, 10-11 wait in collective; ranks 0-3 wait in all_reduce #1682")
    assert not any(each.training.dumps for each in job.ranks[4:9])


@pytest.mark.parametrize("one_is_late", [False, True])
def test_all_give_evidence_where_no_rank_is_plainly_at_fault(one_is_late, monkeypatch):
    monkeypatch.setattr(messages, "_WAITING_WITNESSES", 4)
    job = healthy(12, stall_seconds=8)
    job.hang(9, "checkpoint")
    if one_is_late:
        job.run(2)
        job.ranks[0].training.times_out_in = 5.0
    else:
        job.ranks[9].training.stand(job.clock(), waits_in="barrier")
    job.run(12)
    assert job.verdicts() == [(0, (9,))]
    assert all(each.training.dumps for each in job.ranks)


@either_store
@pytest.mark.parametrize("phase", ["checkpoint", None], ids=["in a rare phase", "moving"])
def test_ranks_wait_for_one_that_is_within_its_limits(phase, in_a_file):
    job = healthy(in_a_file=in_a_file, grace_seconds=100)
    job.hang(1, phase)
    if phase is None:
        job.ranks[1].training.move()
    job.run(99)
    assert job.findings("stall") == [] and not any(each.training.dumps for each in job.ranks)
    assert [rank for rank, _ in job.findings("slow")] == ([1, 1] if phase else [])
    job.run(3)
    assert job.verdicts() == ([(0, (1,))] if phase else [])


def test_a_rank_that_holds_the_gil_in_a_pause_has_the_pauses_limit():
    job = healthy()
    job.ranks[0].stalls._machine.promise(100)
    job.ranks[0].link.exchange()
    job.ranks[0].training.stand(job.clock(), "checkpoint")
    job.hang(0, frozen=True)
    job.run(95)
    assert job.findings("stall") == []
    job.run(10)
    assert [blamed for _, blamed in job.verdicts()] == [(0,)]


def test_of_many_slow_ranks_few_say_so():
    job = healthy(40, stall_seconds=3)
    for rank in job.ranks[10:]:
        rank.training.stand(job.clock(), "epoch end")
    job.run(5)
    assert [rank for rank, _ in job.findings("slow")] == [*range(10, 18), 39]


@either_store
def test_another_rank_stands_in_for_a_frozen_leader_until_it_is_back(in_a_file):
    job = healthy(in_a_file=in_a_file)
    job.hang(0, frozen=True)
    job.run(35)
    assert job.verdicts() == [(1, (0,))]
    job.recover()
    job.run(3)
    assert [rank.link.is_leading for rank in job.ranks] == [True, False, False]
    job.hang(2)
    job.run(32)
    assert job.verdicts() == [(0, (2,)), (1, (0,))]
    assert len({finding.figures["report"] for _, finding in job.findings("culprit")}) == 2


def test_a_dump_that_freezes_every_waiter_costs_only_the_collectives_name():
    job = healthy()
    job.hang(0)
    for rank in job.ranks[1:]:
        real = rank.training.snapshot

        def snapshot(with_dump, rank=rank, real=real):
            rank.is_frozen = rank.backend.connection.is_away = with_dump
            return real(with_dump)

        rank.training.snapshot = snapshot
    job.run(34)
    [(_, verdict)] = job.findings("culprit")
    assert verdict.ranks == (0,) and "ranks 1-2 wait in collective #1682" in verdict.evidence


@pytest.mark.parametrize(("calls", "is_stall"), [("abb", True), ("bbb", False)])
def test_in_a_rare_phase_only_a_proven_deadlock_is_a_stall(calls, is_stall):
    job = healthy()
    for rank, call in zip(job.ranks, calls, strict=True):
        rank.training.stand(job.clock(), "checkpoint", {"a": "all_reduce", "b": "barrier"}[call])
    job.run(29)
    assert job.states == {"healthy"}
    job.run(10)
    assert job.verdicts() == [(0, (0,))] * is_stall
    assert job.states == {"judged" if is_stall else "healthy"}
    assert [rank.training.dumps for rank in job.ranks] == [1, 1, 1]


@either_store
def test_an_abort_waits_for_its_time_and_for_the_culprits_work_to_end(ended, log, in_a_file):
    job = healthy(in_a_file=in_a_file, stall_seconds=5, abort_seconds=20, aborts=True)
    job.hang(1)
    job.run(24)
    assert ended == {}
    job.ranks[1].training.work = "it has written 3 GB"
    job.run(60)
    assert (ended, len(log.having("no abort while rank 1 shows work: it has written"))) == ({}, 1)
    job.ranks[1].training.work = None
    job.run(1)
    assert ended == {0: (), 1: (), 2: ()}


def test_an_abort_waits_for_a_pause_that_holds_the_gil(ended):
    job = healthy(abort_seconds=0, aborts=True)
    job.ranks[2].stalls._machine.promise(100)
    job.ranks[2].link.exchange()
    job.hang(1)
    job.ranks[2].is_frozen = True
    job.run(95)
    assert job.verdicts() and ended == {}
    job.run(15)
    assert ended.keys() == {0, 1}


def test_an_abort_has_a_frozen_ranks_neighbours_end_it(ended):
    job = healthy(abort_seconds=0, aborts=True)
    job.hang(1, frozen=True)
    job.run(35)
    assert ended == dict.fromkeys((0, 2), (job.ranks[1].training.process,))


def test_without_the_store_the_last_rank_blames_its_host_and_the_job_gets_time_once_it_is_back():
    job = healthy(hosted=True)
    job.take_store_away()
    job.hang(1)
    job.run(33)
    assert (job.verdicts(), job.states) == ([(2, (0,))], {"cut off"})
    job.take_store_away(False)
    while job.ranks[0].link.store_silence > 1:
        job.run(0.1)
    job.run(2.5)
    assert len(job.verdicts()) == 1
    job.run(2)
    assert (job.verdicts()[0], job.states) == ((0, (1,)), {"judged"})


def test_a_rank_that_has_left_is_named_also_if_it_led():
    job = healthy()
    job.ranks[0].stalls.close(failed=False)
    job.ranks[0].link.leave()
    job.hang(0, frozen=True)
    job.run(32)
    [(_, verdict)] = job.findings("culprit")
    assert verdict.evidence.startswith("rank 0, left the loop (its run ended)")
