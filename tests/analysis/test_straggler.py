import math

import numpy as np
import pytest

from stepwatch.analysis.diagnosis.straggler import _chance_of_noise
from tests.analysis.synthetic import (
    LOADER,
    Job,
    data_parallel,
    pipeline,
    tensor_and_data_parallel,
    window_of,
)


@pytest.mark.parametrize("noise", [0.0, 0.03, 0.15])
@pytest.mark.parametrize("world_size", [2, 4, 8])
@pytest.mark.parametrize("build", [data_parallel, pipeline, tensor_and_data_parallel])
def test_equal_ranks_have_no_straggler(build, world_size, noise, tmp_path):
    for seed in range(3 if noise else 1):
        window = window_of(build(world_size, noise=noise, seed=seed), tmp_path)
        assert window.straggler is None
        assert window.verdict.kind != "straggler"


@pytest.mark.parametrize("delay", [2500, 30_000])
@pytest.mark.parametrize("world_size", [2, 8])
def test_a_slow_loader_is_named_with_its_cost(world_size, delay, tmp_path):
    window = window_of(data_parallel(world_size, delays={1: delay}, noise=0.01), tmp_path)
    straggler, verdict = window.straggler, window.verdict
    assert (straggler.rank, verdict.kind) == (1, "straggler")
    assert straggler.caused_wait_us == pytest.approx(3 * delay * (world_size - 1), rel=0.1)
    assert [each.name for each in straggler.doing] == ["data", LOADER]
    assert verdict.saving_us_per_step == pytest.approx(delay, rel=0.1)
    assert "num_workers" in verdict.advice[0]
    assert {step.late_rank for step in window.step_results} == {1}


def test_the_saving_is_what_the_job_gains_without_the_delay(tmp_path):
    slow = window_of(tensor_and_data_parallel(delays={5: 7000}), tmp_path)
    mended = window_of(tensor_and_data_parallel(), tmp_path)
    assert slow.verdict.saving_us_per_step == pytest.approx(slow.step_us - mended.step_us, rel=0.01)


def repeat(steps, work, style="nccl", world_size=4):
    job = Job(world_size, style, noise=0.01)
    for index in range(steps):
        with job.step():
            work(job, index)
            job.collective()
    return job


@pytest.mark.parametrize(
    ("name", "doing"),
    [("aten::mm", ["GPU kernels", "mm_kernel"]), (None, ["untraced code"])],
)
def test_what_it_did_instead(name, doing, tmp_path):
    def work(job, _):
        job.work(1000, name, extra={2: 5000})
        job.work(9000, "aten::conv2d")

    straggler = window_of(repeat(3, work), tmp_path).straggler
    assert [each.name for each in straggler.doing] == doing
    assert straggler.doing[0].time_us == pytest.approx(15_000, rel=0.02)


def test_ranks_that_are_late_in_turn_are_uneven(tmp_path):
    job = repeat(8, lambda job, index: job.work(5000, extra={index % 4: 6000}))
    window = window_of(job, tmp_path)
    assert (window.straggler, window.verdict.kind) == (None, "uneven")


def test_two_late_ranks_are_both_named_with_their_host(tmp_path):
    job = repeat(12, lambda job, index: job.work(5000, extra={2: 6000 + index % 2 * 400, 3: 6200}))
    window = window_of(job, tmp_path, host=lambda rank: f"node{rank // 2}")
    assert window.straggler is None
    evidence = " ".join(window.verdict.evidence)
    assert all(name in evidence for name in ("rank 2", "rank 3", "host node1"))


def test_one_long_pause_is_named_as_such(tmp_path):
    job = repeat(4, lambda job, index: job.work(5000, extra={1: 2e6 * (index == 2)}), "gloo", 2)
    window = window_of(job, tmp_path)
    assert window.straggler.rank == 1
    assert "it was late in 1 of 4 steps" in window.verdict.evidence


def test_traces_without_step_markers(tmp_path):
    job = data_parallel(steps=6, delays={3: 6000}, noise=0.02)
    job.steps.clear()
    window = window_of(job, tmp_path, skew={1: 1e6})
    assert (window.steps, window.straggler.rank) == ([], 3)
    assert window.verdict.saving_us_per_step is None
    assert window.timeline.step is None


@pytest.mark.parametrize(
    ("steps", "t", "chance"),
    [
        (2, 12.706, 0.05),
        (3, 4.303, 0.05),
        (4, 10, 0.0021),
        (6, 4.032, 0.01),
        (11, 2.228, 0.05),
        (101, 0.677, 0.5),
    ],
)
def test_the_chance_of_noise_agrees_with_a_table_of_students_t(steps, t, chance):
    spread = np.arange(steps) - (steps - 1) / 2
    differences = spread / spread.std(ddof=1) + t / math.sqrt(steps)
    waits = np.array([np.zeros(steps), differences])
    assert _chance_of_noise(waits) == pytest.approx(chance, abs=1e-4)


def test_waiting_that_compute_hides_is_not_promised_as_a_saving(tmp_path):
    job = data_parallel(2, delays={1: 30_000}, buckets=1)
    for call in job.calls[0]:  # Rank 0 computes beside the first 10 ms of each wait.
        job.works[0].append(("aten::mm", call.start, call.start + 10_000))
    window = window_of(job, tmp_path)
    assert window.straggler.caused_wait_us == pytest.approx(3 * 30_000)
    assert window.verdict.saving_us_per_step == pytest.approx(20_000, rel=0.03)
    assert "by 20 ms per step" in window.verdict.headline
