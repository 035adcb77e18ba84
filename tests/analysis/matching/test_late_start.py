"""A job whose profiler started late on some ranks gives the figures of one where it did not."""

import pytest

from tests.analysis.synthetic import LOADER, Job, window_of


def all_reduce(job, slow):
    job.work(30_000, LOADER, extra=slow)
    job.collective()


def slow_at_the_end(job, slow):
    job.work(30_000)
    job.collective()
    job.work(1000, extra=slow)


def pairs_then_world(job, slow):
    job.work(30_000, extra=slow)
    for ranks in ((0, 1), (2, 3)):
        job.collective(ranks=ranks)
    job.work(1000)
    job.collective(elements=1)


def chain_of_sends(job, slow):
    for rank in range(3):
        job.work(10_000, ranks=[rank], extra=slow)
        job.send(rank, rank + 1)
    job.collective()


def run(step, steps, slow=None, late=None, style="gloo"):
    job = Job(4, style)
    step(job, slow)  # The step before the window leaves each rank at its usual lag.
    job.calls.clear()
    job.works.clear()
    job.work(0, None, extra=late)
    for _ in range(steps):
        with job.step():
            step(job, slow)
    return job


@pytest.mark.parametrize(("style", "steps"), [("gloo", 1), ("nccl", 3)])
@pytest.mark.parametrize("slow", [None, {1: 300_000}])
@pytest.mark.parametrize("step", [all_reduce, slow_at_the_end, pairs_then_world, chain_of_sends])
def test_a_late_start_changes_no_figure(step, slow, style, steps, tmp_path):
    on_time = window_of(run(step, steps, slow, None, style), tmp_path)
    job = run(step, steps, slow, {2: 900_000, 3: 150_000}, style)
    window = window_of(job, tmp_path, skew={3: 4e6})
    for field in ("wait_us", "transfer_us", "compute_us", "duration_us", "caused_wait_us"):
        wanted = [getattr(rank, field) for rank in on_time.ranks]
        assert [getattr(rank, field) for rank in window.ranks] == pytest.approx(wanted, abs=50)
    assert (window.straggler and window.straggler.rank) == (slow and 1)
    assert window.verdict.headline == on_time.verdict.headline
    assert window.duration_us == pytest.approx(on_time.duration_us, abs=50)
    assert not any("profiler" in note for note in on_time.warnings)
    assert window.warnings[0].startswith("the profiler started up to 900 ms late on ranks 2-3")


def test_a_late_start_without_step_markers(tmp_path):
    job = run(all_reduce, 3, late={2: 900_000})
    job.steps.clear()
    window = window_of(job, tmp_path)
    assert [rank.wait_us for rank in window.ranks] == pytest.approx([0] * 4, abs=50)


@pytest.mark.parametrize("style", ["gloo", "nccl"])
def test_a_start_that_is_barely_late_names_nobody(style, tmp_path):
    job = Job(2, style)
    job.work(0, None, extra={1: 8000})
    with job.step():
        job.work(3000)
        job.collective()
    assert window_of(job, tmp_path).straggler is None


def test_the_shift_still_places_the_rest_of_a_trace(tmp_path):
    job = run(all_reduce, 2, late={2: 900_000})
    window = window_of(job, tmp_path)
    for rank in window.ranks:
        began = job.calls[rank.rank][1].start + rank.shift_us
        assert began == pytest.approx(window.collectives[1].start_us, abs=1)
