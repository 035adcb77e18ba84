"""A window with a checkpoint in it gives the figures of one without."""

import pytest

from stepwatch.analysis.readers.kineto.names import LEFT_OUT
from tests.analysis.synthetic import Job, window_of


def run(away, slow, style):
    job = Job(3, style)
    for step in range(3):
        with job.step():
            job.work(30_000, extra=slow)
            job.collective()
            job.work(0, LEFT_OUT, extra=away if step == 1 else None)
    return job


@pytest.mark.parametrize("style", ["gloo", "nccl"])
@pytest.mark.parametrize("slow", [None, {0: 20_000}, {1: 20_000}])
@pytest.mark.parametrize("away", [{0: 60e6}, {0: 5e6, 1: 4e6, 2: 9000}])
def test_time_away_from_training_changes_no_figure(away, slow, style, tmp_path):
    plain = window_of(run(None, slow, style), tmp_path)
    window = window_of(run(away, slow, style), tmp_path, skew={2: 7e6})
    for field in ("matched", "wait_us", "transfer_us", "compute_us", "duration_us"):
        wanted = [getattr(rank, field) for rank in plain.ranks]
        assert [getattr(rank, field) for rank in window.ranks] == pytest.approx(wanted, abs=1)
    assert window.verdict == plain.verdict
    assert window.warnings == []
