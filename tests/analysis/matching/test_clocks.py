"""Jobs that tempt the clock estimate: periodic calls, lagging ranks and groups in lockstep."""

import random

import pytest

from stepwatch.analysis.call_table import Call, CallTable
from stepwatch.analysis.matching.match import match
from stepwatch.analysis.summary import RankSummary
from tests.analysis.synthetic import Job, pipeline, window_of


@pytest.mark.parametrize("seed", range(30))
def test_short_calls_that_recur_regularly_get_their_true_offset(seed):
    chance = random.Random(seed)
    backend, scale = chance.choice([("nccl", 1), ("nccl", 1), ("gloo", 10)])
    count, spacing = chance.choice([8, 32, 300]), scale * chance.choice([15, 37, 37, 90])
    ends = [spacing * (at + 1) + scale * chance.uniform(0, seed % 3) for at in range(count)]
    offsets = [0, *(chance.choice([0, 2 * spacing, -spacing, 5e4 + seed]) for _ in range(3))]

    def summary(rank):
        calls = [
            Call("all_reduce", end - scale * chance.uniform(5, 12), end, backend=backend)
            for end in (each + scale * chance.uniform(0, 2) for each in ends)
        ]
        origin = round(1e12 + 1e3 * offsets[rank])
        table = CallTable.of(calls)
        return RankSummary(rank=rank, collectives=table, duration=ends[-1], origin_ns=origin)

    matching = match([summary(rank) for rank in range(4)])
    assert list(matching.offsets.values()) == pytest.approx(offsets, abs=2 * scale)
    assert matching.collective.tolist() == list(range(count)) * 4


@pytest.mark.parametrize("style", ["gloo", "nccl"])
def test_a_receiver_that_runs_a_step_behind_is_no_clock_ahead(style, tmp_path):
    job = Job(2, style)
    job.work(0, None, extra={1: 50_000})
    for _ in range(5):
        with job.step():
            job.work(50_000, extra={0: 360})
            job.send(0, 1, eager=True)
    window = window_of(job, tmp_path)
    assert [(rank.clock_offset_us, rank.matched) for rank in window.ranks] == [(0, 5)] * 2


def test_a_clock_that_is_ahead_by_a_stages_lag_is_still_an_offset(tmp_path):
    window = window_of(pipeline(2, style="gloo", noise=0.02), tmp_path, skew={1: 3000})
    assert window.ranks[1].clock_offset_us == pytest.approx(3000, abs=5)


def pairs_in_lockstep(seed, lag=0, noise=0.0, world=False):
    job = Job(4, "gloo", seed, noise=noise, jitter=30)
    job.work(0, None, extra={2: lag, 3: lag})
    for _ in range(6):
        with job.step():
            for _ in range(2):
                job.work(10_000)
                for ranks in ((0, 1), (2, 3)):
                    job.collective(ranks=ranks, transfer=3000)
            if world:
                job.work(1000)
                job.collective(transfer=3000)
    return job


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("lag", [0, 5000])
def test_pairs_in_lockstep_are_neither_the_world_nor_a_clock_offset(lag, seed, tmp_path):
    job = pairs_in_lockstep(seed, lag, noise=0.08)
    window = window_of(job, tmp_path)
    assert [(each.ranks, each.matched) for each in window.groups] == [([0, 1], 12), ([2, 3], 12)]
    for rank in window.ranks:
        assert not rank.clock_offset_us
        assert rank.wait_us == pytest.approx(job.wait_us[rank.rank], abs=400)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("offset", [-4000, 2500, 13_000])
def test_an_offset_of_milliseconds_is_found_among_pairs_in_lockstep(offset, seed, tmp_path):
    job = pairs_in_lockstep(seed, noise=0.04 * seed, world=True)
    window = window_of(job, tmp_path, skew={2: offset, 3: offset})
    found = [rank.clock_offset_us for rank in window.ranks]
    assert found == pytest.approx([0, 0, offset, offset], abs=50)
    assert [each.matched for each in window.groups] == [6, 12, 12]


def test_calls_that_fit_the_world_and_its_pairs_alike_get_no_bus_bandwidth(tmp_path):
    window = window_of(pairs_in_lockstep(0), tmp_path)
    assert [each.bus_gbps for each in window.groups] == [None]
    assert "fit smaller groups in lockstep" in window.warnings[0]


def test_a_pair_that_waits_for_an_outsider_is_part_of_the_world(tmp_path):
    job = Job(4, "gloo", jitter=300)
    job.groups |= {(0, 1): 1, (2, 3): 2}
    for _ in range(4):
        with job.step():
            job.work(10_000, extra={3: 8000})
            job.collective()
    window = window_of(job, tmp_path)
    assert [(each.size, each.bus_gbps > 0) for each in window.groups] == [(4, True)]
    assert window.warnings == []


@pytest.mark.parametrize("jitter", [300, 4000, 30_000])
@pytest.mark.parametrize("seed", range(12))
def test_few_calls_on_a_busy_host_stay_in_the_world(seed, jitter, tmp_path):
    job = Job(3, "gloo", seed, noise=0.5, jitter=jitter)
    job.groups |= {(0, 1): 1, (1, 2): 2}
    for _ in range(2):
        with job.step():
            job.work(jitter)
            job.collective()
    window = window_of(job, tmp_path, host=lambda _: "busy")
    assert [(rank.matched, rank.clock_offset_us) for rank in window.ranks] == [(2, 0)] * 3
    assert [group.ranks for group in window.groups] == [[0, 1, 2]]
