"""The exchange between simulated ranks, through a real store."""

import time
from types import SimpleNamespace

import pytest

from benchmarks.many_ranks import SimulatedJob, SimulatedRank
from stepwatch.formats.run_folder import RunFolder
from stepwatch.runtime.stalls import exchange
from tests.support.clock import FakeClock
from tests.support.ranks import store_on_loopback

pytestmark = pytest.mark.usefixtures("no_faults")


@pytest.mark.parametrize(("frozen", "cause"), [(False, "hang"), (True, "frozen")])
def test_a_large_job_gets_one_verdict_and_few_lines(frozen, cause, log, tmp_path):
    with SimulatedJob(32, tmp_path) as job:
        report = job.stall(culprit=20, frozen=frozen)
    assert (report.cause, report.culprits) == (cause, (20,))
    assert len(log.having("STALL culprit: rank 20")) == len(job.reports) == 1
    assert len(log.having("STALL on rank")) == 9 + (not frozen)


@pytest.mark.parametrize("world_size", [2, 1024])
def test_a_healthy_poll_costs_three_calls_whatever_the_size(world_size, tmp_path):
    server = store_on_loopback()
    rank = SimulatedRank(0, world_size, server.port, RunFolder(tmp_path), [], 0.5)
    rank.exchange.poll()
    before = rank.connection.calls
    rank.exchange.poll()
    assert rank.connection.calls - before == 3


@pytest.mark.parametrize(("silence", "patience"), [(0.5, 0), (4.0, 3)])
def test_a_job_gets_time_to_move_on_once_its_store_is_back(
    silence, patience, tmp_path, monkeypatch
):
    clock, server = FakeClock(), store_on_loopback()
    monkeypatch.setattr(exchange, "time", SimpleNamespace(monotonic=clock, sleep=time.sleep))
    rank = SimulatedRank(0, 1, server.port, RunFolder(tmp_path), [], 0.5)
    rank.exchange.poll()
    rank.overdue = True
    clock.advance(silence)
    asked = []
    for _ in range(5):
        rank.exchange.poll()
        asked.append(server.add("stalls/inquiry", 0))
        clock.advance(1)
    rank.announcer.close()
    assert asked == [0] * patience + [1] * (5 - patience)
