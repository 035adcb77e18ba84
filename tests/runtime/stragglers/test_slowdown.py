import numpy as np
import pytest

from stepwatch.runtime.steps.phases import STEP_PHASES
from stepwatch.runtime.stragglers.slowdown import Slowdowns
from stepwatch.runtime.stragglers.step_table import OWN, STARVED
from tests.runtime.stragglers import replay


def job(*sizes, **options):
    return replay.job(*sizes, **options).tables


def findings(tables, chunk=7):
    slowdowns, table = Slowdowns(), replay.Replay(tables).synchronised().tables[0]
    return [
        (start, found)
        for start in range(0, len(table), chunk)
        for found in slowdowns.add(table[start : start + chunk])
    ]


@pytest.mark.parametrize("phase", STEP_PHASES)
def test_a_lasting_slowdown_names_the_phase_once(phase):
    tables = job(1, 1000)
    tables[:, 200:, STEP_PHASES.index(phase)] += 0.040
    [(step, found)] = findings(tables)
    assert (found.kind, found.phase) == ("slowdown", phase)
    assert 400 < step < 460  # 30 s of steps of 140 ms


def test_a_large_slowdown_is_said_sooner():
    tables = job(1, 300, noise=0)
    tables[:, 52:, 1] += 0.150
    [(step, found)] = findings(tables)
    assert step < 100
    assert found.message.startswith(
        "SLOWDOWN: a step takes 250 ms, up from 100 ms; forward grew from 30 ms to 180 ms. "
    )


def test_time_lost_to_another_rank_is_called_waiting():
    tables = job(2, 300)
    tables[1, 100:, 1] += 0.150
    assert [found.phase for _, found in findings(tables)] == ["waiting for other ranks"]


def test_a_creeping_slowdown_adds_up():
    tables = job(1, 5000)
    tables[0, :, 2] += np.linspace(0, 0.045, 5000)
    assert [found.phase for _, found in findings(tables)] == ["backward"]


def test_noise_hangs_bursts_and_gains_are_no_slowdown():
    tables = job(1, 6000, noise=0.25)
    tables[0, 500::300, 0] += 60
    tables[0, 1000:1025, OWN] *= 3
    tables[0, 2000:2100, OWN] *= 1.4
    tables[0, 4000:, OWN] /= 2
    assert findings(tables) == []


def test_a_busy_machine_is_given_two_minutes():
    tables = job(1, 800)
    tables[0, 100:, [1, STARVED]] += 0.150
    [(step, found)] = findings(tables)
    assert step > 100 + 120 / 0.25
    assert "waits for a CPU" in found.message


@pytest.mark.parametrize("chunk", [1, 500])
def test_a_job_that_mostly_waits_for_data(chunk):
    tables = job(1, 500, noise=0)
    tables[:, :, 0] += 0.300
    [(_, found)] = findings(tables, chunk)
    assert found.message.startswith(
        "DATA-BOUND: 76% of each step is spent waiting for data (305 ms of 400 ms). "
    )


def test_a_toy_model_is_not_called_data_bound():
    tables = job(1, 20000) / 500
    tables[:, :, 0] += 0.001
    assert findings(tables, chunk=100) == []


@pytest.mark.parametrize("workers", [4, 12, 40])
def test_a_loader_whose_every_nth_batch_is_late_makes_the_job_data_bound(workers):
    tables = job(1, 400, noise=0)
    tables[0, workers - 1 :: workers, 0] += 0.2 * workers
    [found] = [found for _, found in findings(tables) if found.kind == "data_bound"]
    share = int(found.message.removeprefix("DATA-BOUND: ").partition("%")[0])
    assert share == pytest.approx(68, abs=6)


def test_a_slowdown_that_is_counted_loses_what_the_steps_take_longer():
    tables = job(1, 600, noise=0)
    tables[:, 100:500, 1] += 0.150
    slowdowns = Slowdowns()
    for rows in np.split(replay.Replay(tables).synchronised().tables[0], 60):
        if slowdowns.add(rows):
            slowdowns.count_the_last()
    assert slowdowns.lost_seconds == pytest.approx(400 * 0.150, rel=0.03)


@pytest.mark.parametrize(
    ("made", "steps"),
    [
        (lambda: replay.healthy("a busy machine", 0, 2000), 1000),
        (lambda: replay.healthy("a busy machine", 3, 2000), 200),
        (lambda: replay.uneven(9, 2000), 1040),
    ],
)
def test_another_ranks_lack_of_cpu_and_a_run_of_bad_luck_are_no_slowdown(made, steps):
    made = made()
    made.tables = made.tables[:, :steps]
    assert [each for _, each in made.findings(40) if each.kind == "slowdown"] == []
