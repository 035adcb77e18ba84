import numpy as np
import pytest

from stepwatch.runtime.steps.phases import STEP_PHASES
from stepwatch.runtime.stragglers.layout import PipelineRole
from stepwatch.runtime.stragglers.step_table import (
    BUSY,
    DATA,
    FORWARD,
    OTHER,
    OWN,
    STARVED,
    WHOLE,
)
from tests.runtime.stragglers import replay
from tests.runtime.stragglers.replay import COMPUTE, job


def named(made, every=10):
    found = made.synchronised().findings(every)
    return [(step, each) for step, each in found if each.kind == "straggler"]


def blamed(made, every=10):
    return [(found.ranks, found.phase) for _, found in named(made, every)]


@pytest.mark.parametrize(("ranks", "phase"), list(zip([2, 3, 4, 16, 2], STEP_PHASES, strict=True)))
def test_a_rank_20_percent_slower_is_named_once_within_30_steps(ranks, phase):
    made = job(ranks, 100, noise=0.05, seed=ranks)
    without = made.synchronised().tables[0, 40:, WHOLE].sum()
    made.tables[1, 40:, STEP_PHASES.index(phase)] += 0.020
    [(step, found)] = named(made, every=4)
    assert (found.ranks, found.phase) == ((1,), phase)
    assert 40 < step <= 68
    gain = 1 - without / made.tables[0, 40:, WHOLE].sum()
    assert found.figures["cost_share"] == pytest.approx(gain, abs=0.04)


@pytest.mark.parametrize(("slow_steps", "expected"), [(3, []), (6, [14])])
def test_a_rank_at_twice_the_time_takes_four_steps(slow_steps, expected):
    made = job(2, 24)
    made.tables[1, 10 : 10 + slow_steps, OWN] *= 2
    assert [step for step, _ in named(made, every=1)] == expected


def test_the_line():
    made = job(4, 20, noise=0, ranks_a_host=1)
    made.tables[3, :, 2] += 0.025
    made.tables[1, :, 2] += 0.020
    [(_, found)] = named(made, every=20)
    assert found.message.startswith(
        "STRAGGLER: rank 3, backward 80 ms against 55 ms on the others; costs 20% of each step; "
        "also slow: rank 1. It runs on node3. "
    )


def test_a_slow_host_gets_one_line_even_if_it_is_half_of_the_job():
    made = job(8, 40, noise=0.02, ranks_a_host=4)
    made.tables[4:, :, COMPUTE] *= 1.5
    [(_, found)] = named(made)
    assert sorted(found.ranks) == [4, 5, 6, 7]
    assert "on node1, where all 4 ranks are slow" in found.message


@pytest.mark.parametrize(
    ("columns", "busy", "tokens", "said"),
    [
        (COMPUTE, 1, 8192, "It has more work: 8,192 tokens in a batch against 4,096."),
        (COMPUTE, 1, 4096, "It has a slower device: its batches hold no more tokens."),
        (COMPUTE, np.nan, None, "It has a slower device, unless its batches are larger."),
        (COMPUTE, 0, 4096, "It has an idle device for that time. Look for what holds its host"),
        ([FORWARD], 1, 4096, "It has more work in forward"),
        ([DATA], np.nan, 4096, "It has an idle device for that time. Look at its loader"),
        ([OTHER], np.nan, None, "It has an idle device for that time. Look for work that only"),
    ],
)
def test_it_says_whether_the_rank_has_more_work_a_slower_device_or_an_idle_one(
    columns, busy, tokens, said
):
    made = job(3, 10, noise=0, amounts={1: tokens} if tokens else {})
    made.tables[1, :, columns] += 0.05
    made.tables[:, :, BUSY] = busy * made.tables[:, :, OWN].sum(axis=2)
    [(_, found)] = named(made)
    assert said in found.message


@pytest.mark.parametrize("ranks", [2, 16])
@pytest.mark.parametrize("noise", [0.15, 0.4])
def test_noise_and_hiccups_name_nobody(ranks, noise):
    made = job(ranks, 1000, noise)
    made.tables[:, :, DATA] += (np.random.default_rng(1).random((ranks, 1000)) < 0.01) * 0.5
    assert blamed(made, every=25) == []


def test_a_job_that_slows_down_together_has_no_straggler():
    made = job(4, 60)
    made.tables[:, 30:, OWN] *= 2
    assert made.synchronised().findings(10) == []


@pytest.mark.parametrize("phase", ["data", "optimizer"])
def test_a_rank_that_is_slow_in_every_fourth_step_is_a_straggler_and_no_pause(phase):
    made = job(2, 200)
    made.tables[0, ::4, STEP_PHASES.index(phase)] += 0.100
    [(_, found)] = made.synchronised().findings(10)
    assert (found.kind, found.ranks, found.phase) == ("straggler", (0,), phase)
    assert made.losses()[0].share == pytest.approx(0.2, abs=0.03)
    assert [loss.kind for loss in made.losses()] == ["straggler", "data"]


def test_slow_data_shows_also_when_the_others_wait_unseen_in_forward():
    made = job(2, 40, sees_waiting=False)
    made.tables[1, :, DATA] += 0.040
    assert blamed(made) == [((1,), "data")]


def test_a_rank_that_waits_unseen_in_its_data_phase_is_not_blamed():
    made = job(2, 60, sees_waiting=False)
    made.tables[1, :, 3] += 0.040
    made.tables[0, :, DATA] += 0.040
    assert blamed(made) == []


def test_a_rank_short_of_cpu_is_named_only_if_that_lasts():
    made = job(2, 1000)
    made.tables[1, 100:, [FORWARD, STARVED]] += 0.050
    [(step, found)] = made.synchronised().findings(25)
    assert 900 < step < 960  # Two minutes of steps of 150 ms.
    assert "waits for a CPU" in found.message


@pytest.mark.parametrize(
    ("queued", "lag", "steps", "expected"),
    [(0.004, 0.006, 300, 0), (0.03, 0.02, 300, 0), (0.03, 0.02, 2900, 1), (0, 0.006, 100, 1)],
)
def test_on_a_busy_host_a_lag_within_its_queueing_must_last(queued, lag, steps, expected):
    made = job(2, steps)
    made.tables /= 4
    made.tables[:, :, STARVED] = queued
    made.tables[0, :, 2] += lag
    assert len(named(made, every=100)) == expected


def test_a_fraction_of_a_millisecond_is_no_news():
    made = job(2, 1000)
    made.tables /= 100
    made.tables[0, :, OTHER] += 0.0005
    assert blamed(made, every=100) == []


def test_a_rank_that_recovered_long_ago_is_named_again_and_both_losses_are_kept():
    made = job(2, 1500, noise=0)
    made.tables[1, :100, DATA] += 0.050
    made.tables[1, 1300:, FORWARD] += 0.050
    assert blamed(made, every=50) == [((1,), "data"), ((1,), "forward")]
    lost = {loss.cause: loss.seconds for loss in made.losses() if loss.kind == "straggler"}
    assert list(lost) == ["rank 1 slow in forward", "rank 1 slow in data"]
    assert list(lost.values()) == pytest.approx([10, 5], rel=0.02)


def test_a_straggler_and_a_heavier_stage_are_told_apart():
    made = job(8, 40, noise=0.01, stages=2)
    made.tables[4:, :, OWN] *= 1.5
    made.tables[1, :, OWN] *= 2
    straggler, stage = (found for _, found in made.synchronised().findings(10))
    assert (straggler.kind, straggler.ranks) == ("straggler", (1,))
    assert (stage.kind, stage.ranks) == ("imbalance", (4, 5, 6, 7))


@pytest.mark.parametrize(
    ("slow", "onset", "parameters", "line"),
    [
        (1, 0, [7, 7, 7, 7], "STRAGGLER: rank 1, "),
        (1, 0, [7, 8, 7, 7], "IMBALANCE: stage 1, rank 1, works 200 ms against 100 ms"),
        (3, 0, [7, 7, 7, 7], "STRAGGLER: rank 3, "),
        (3, 0, [7, 7, 7, 8], "IMBALANCE: stage 3, rank 3, "),
        (3, 20, [1, 2, 3, 4], "STRAGGLER: rank 3, "),
    ],
)
def test_a_stage_with_no_replica_is_a_straggler_if_it_has_equals_or_has_changed(
    slow, onset, parameters, line
):
    made = job(4, 40, noise=0, roles=[PipelineRole(each, at) for at, each in enumerate(parameters)])
    made.tables[slow, onset:, OWN] *= 2
    [(_, found)] = made.synchronised().findings(2)
    assert found.message.startswith(line)


@pytest.mark.parametrize("kind", replay.FAULTS)
def test_each_fault_of_the_replay_set_gets_its_line_and_names_no_healthy_rank(kind):
    fault = replay.faulty(kind, seed=3)
    lines = [each.message for _, each in fault.replay.findings(20)]
    if "sequences vary" in kind:
        lines = [line for line in lines if "take turns" not in line]
    assert [line[: len(fault.line)] for line in lines] == [fault.line]


@pytest.mark.parametrize("kind", replay.HEALTHY)
def test_the_healthy_jobs_of_the_replay_set_get_no_line(kind):
    assert replay.healthy(kind, seed=3, steps=800).findings(40) == []


def test_a_slowdown_that_a_line_explains_gets_none_and_a_later_one_of_the_network_does():
    made = job(2, 700, noise=0.01)
    made.tables[1, 60:200, OWN] *= 2
    made.synchronised().tables[:, 600:, WHOLE] += 0.15
    found = [(each.kind, each.phase) for _, each in made.findings(10)]
    assert found == [("straggler", "backward"), ("slowdown", "waiting for other ranks")]


def test_one_long_wait_of_all_ranks_does_not_hide_a_stragglers_cost():
    made = job(2, 4, noise=0)
    made.tables[1, :, OWN] *= 2
    made.synchronised().tables[:, 0, WHOLE] += 1
    [(_, found)] = made.findings(4)
    assert found.figures["cost_share"] == pytest.approx(0.5, abs=0.01)
