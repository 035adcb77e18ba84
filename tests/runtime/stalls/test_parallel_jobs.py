"""Some rows of the fault matrix for sharded, tensor-parallel and pipelined jobs."""

import pytest

from tests.faults.parallel import Case, verdicts_on
from tests.support.needs import need_pinned_torch

ON_GLOO = (
    "pipeline/forward/2",
    "pipeline/backward/1",
    "pipeline/collective/1",
    "FSDP2+tensor/start/12",
    "FSDP2+tensor/collective/3",
)
ON_NCCL = ("DDP/forward/1", "FSDP2/backward/2", "pipeline/forward/2", "tensor/kernel/3")


def grades(names, folder, device):
    found = verdicts_on([Case.parse(name) for name in names], folder, device)
    return {
        str(case): (case.grade(report), report and report.message) for case, report in found.items()
    }


def test_the_culprit_is_named_in_any_layout(tmp_path):
    need_pinned_torch("has neither FSDP2 nor pipelines in their present form")
    found = grades(ON_GLOO, tmp_path, "cpu")
    assert {grade for grade, _ in found.values()} == {"right"}, found
    assert "parallel_job.py" in found["pipeline/backward/1"][1]
    assert "added barrier in step 6 at parallel_job.py" in found["FSDP2+tensor/collective/3"][1]


@pytest.mark.gpu
def test_the_same_on_nccl(tmp_path):
    found = grades(ON_NCCL, tmp_path, "cuda")
    assert {grade for grade, _ in found.values()} == {"right"}, found
