"""gloo times an isend or irecv until its wait(), whatever the thread does in between."""

import pytest

from tests.analysis.synthetic import LOADER, Job, window_of


def overlapped(workers, name="aten::mm", sender_late=0):
    """Rank 0 sends to rank 1 in 400 µs. `workers` work for 40 ms before they call wait()."""
    job = Job(2, "gloo")
    for _ in range(3):
        with job.step():
            job.work(sender_late, ranks=[0])
            job.send(0, 1)
            for rank in workers:
                job.now[rank] = job.calls[rank][-1].start
                job.work(40_000, name, ranks=[rank])
                job.now[rank] += 20
                job.calls[rank][-1] = job.calls[rank][-1]._replace(end=job.now[rank])
            job.now = [max(job.now)] * 2
    return job


@pytest.mark.parametrize(
    ("workers", "name"),
    [
        ([0], "aten::mm"),
        ([0], None),
        ([1], "aten::mm"),
        ([1], LOADER),
        ([1], None),
        ([0, 1], "aten::mm"),
    ],
)
def test_work_before_the_wait_is_not_transfer(workers, name, tmp_path):
    window = window_of(overlapped(workers, name), tmp_path, host=lambda _: "node")
    assert all(rank.matched == 3 and rank.comm_us < 3 * 550 for rank in window.ranks)
    (link,) = window.links
    if 1 in workers:
        assert link.gbps is window.operations[0].algorithm_gbps is None
        assert "their bandwidth unknown" in window.warnings[0]
    else:
        assert link.gbps == pytest.approx(2**20 / 400e3, rel=0.05)


def test_a_receive_that_is_posted_early_waits_for_nobody(tmp_path):
    window = window_of(overlapped([1], sender_late=30_000), tmp_path)
    assert [(rank.wait_us, rank.clock_offset_us) for rank in window.ranks] == [(0, 0)] * 2
    assert window.straggler is None


@pytest.mark.parametrize("workers", [[1], [0, 1]])
def test_untraced_work_that_could_be_a_slow_link_gives_no_verdict(workers, tmp_path):
    window = window_of(overlapped(workers, None), tmp_path, host=lambda rank: f"node{rank}")
    assert window.transfer_is_upper_bound
    assert window.verdict.kind == "unknown"
    assert "untraced work" in window.verdict.headline
