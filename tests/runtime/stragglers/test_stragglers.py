import numpy as np
import pytest

from stepwatch.runtime.steps.phases import STEP_PHASES
from stepwatch.runtime.stragglers.detector import Stragglers, digest
from stepwatch.runtime.stragglers.step_table import OWN, STARVED
from tests.runtime.stragglers.tables import job, synchronised


def named(tables, every=2):
    """(step, straggler) for each finding, with a check every few steps of 100 ms."""
    stragglers, ranks = Stragglers(), list(range(len(tables)))
    synchronised(tables)
    return [
        (step, found)
        for step in range(1, tables.shape[1], every)
        for found in stragglers.check(
            ranks, np.stack([digest(each[:step]) for each in tables]), step, step / 10
        )
    ]


@pytest.mark.parametrize("ranks", [2, 3, 64])
@pytest.mark.parametrize("phase", STEP_PHASES)
def test_a_rank_20_percent_slower_is_named_once_within_32_steps(ranks, phase):
    tables = job(ranks, 300, noise=0.05, seed=ranks)
    tables[1, 100:, STEP_PHASES.index(phase)] += 0.020
    [(step, found)] = named(tables)
    assert (found.rank, found.phase) == (1, phase)
    assert 100 < step <= 132
    assert found.cost_share == pytest.approx(20 / 120, abs=0.04)


def test_the_line():
    tables = job(4, 40, noise=0)
    tables[3, :, 2] += 0.025
    [(_, found)] = named(tables)
    assert found.finding("node-7", [1], 40).message.startswith(
        "STRAGGLER: rank 3, backward 80 ms against 55 ms on the others; costs 20% of each step; "
        "also slow: rank 1. It runs on node-7. "
    )


@pytest.mark.parametrize(("ranks", "steps"), [(2, 8000), (32, 2000)])
@pytest.mark.parametrize("noise", [0.05, 0.15, 0.4])
def test_noise_and_hiccups_name_nobody(ranks, steps, noise):
    tables = job(ranks, steps, noise)
    tables[:, :, 0] += (np.random.default_rng(1).random((ranks, steps)) < 0.01) * 0.5
    assert named(tables, every=9) == []


def test_a_job_that_slows_down_together_has_no_straggler():
    tables = job(4, 300)
    tables[:, 100:, OWN] *= 2
    assert named(tables) == []


def test_a_rank_that_is_slow_in_every_fourth_step_is_found_by_the_long_window():
    tables = job(2, 300)
    tables[0, ::4, 3] += 0.100
    assert [(found.rank, found.phase) for _, found in named(tables)] == [(0, "optimizer")]


def test_half_of_the_ranks_can_be_slow():
    tables = job(8, 60)
    tables[4:, :, 1] += 0.030
    assert sorted(found.rank for _, found in named(tables)) == [4, 5, 6, 7]


def test_slow_data_shows_also_when_the_others_wait_unseen_in_forward():
    tables = job(2, 60)
    tables[1, :, 0] += 0.040
    tables[0, :, 1] += 0.040
    assert [(found.rank, found.phase) for _, found in named(tables)] == [(1, "data")]


def test_a_rank_that_waits_unseen_in_its_data_phase_is_not_blamed():
    tables = job(2, 60)
    tables[1, :, 3] += 0.040
    tables[0, :, 0] += 0.040
    assert named(tables) == []


def test_a_rank_short_of_cpu_is_named_only_if_that_lasts():
    tables = job(2, 1500)
    tables[1, 100:, [1, STARVED]] += 0.050
    [(step, found)] = named(tables, every=10)
    assert 1300 < step < 1350
    assert "waits for a CPU" in found.finding("host", [], 0).message


@pytest.mark.parametrize("phase", [0, 2])
@pytest.mark.parametrize(
    ("queued", "lag", "steps", "expected"),
    [
        (0.004, 0.006, 300, []),
        (0.03, 0.02, 300, []),
        (0.03, 0.02, 1400, [0]),
        (0, 0.006, 60, [0]),
        (0.03, 0.05, 60, [0]),
    ],
)
def test_on_a_busy_host_a_lag_within_its_queueing_must_last(phase, queued, lag, steps, expected):
    tables = job(2, 1400) / 4
    tables[:, :, STARVED] = queued
    tables[0, :steps, phase] += lag
    assert [found.rank for _, found in named(tables, every=10)] == expected


def test_a_fraction_of_a_millisecond_is_no_news():
    tables = job(2, 300) / 100
    tables[0, :, 4] += 0.0005
    assert named(tables) == []


def test_a_rank_that_recovered_long_ago_is_named_again():
    tables = job(2, 1500)
    tables[1, :60, 0] += 0.050
    tables[1, 1400:, 1] += 0.050
    assert [found.phase for _, found in named(tables, every=10)] == ["data", "forward"]
