"""Public traces of other people's jobs, against answers computed with exact decimals."""

import json
import shutil

import pytest

from stepwatch.analysis.analyze import analyze
from stepwatch.reports.html import report
from tests.support.needs import need_public_data


@pytest.mark.parametrize("kind", ["traces", "ascend"])
def test_every_expected_answer(kind):
    folder = need_public_data(kind)
    expected = json.loads((folder / "expected.json").read_text())
    assert expected
    for name, answer in expected.items():
        (window,) = analyze(folder / name).to_dict()["windows"]
        if "straggler" in answer:
            assert (window["straggler"] or {}).get("rank") == answer["straggler"], name
        for rank, right in zip(window["ranks"], answer["ranks"], strict=True):
            for key, value in right.items():
                within = {"abs": 0.05} if key.endswith("_pct") else {"rel": 0.001}
                wanted = None if value is None else pytest.approx(value, **within)
                assert rank[key] == wanted, (name, rank["rank"], key)


def test_the_eight_gpu_job(real_traces):
    (window,) = analyze(real_traces / "dlrm-8-ranks").windows
    straggler = window.straggler
    assert (straggler.caused_wait_us, straggler.last_in, straggler.collectives) == (35543, 5, 8)
    assert {each.operation: each.transfer_us for each in window.operations} == {
        "all_reduce": 175,
        "all_to_all": 42,
    }
    assert (window.steps, window.warnings, window.transfer_is_upper_bound) == ([10], [], False)


def test_a_missing_rank_makes_transfer_an_upper_bound(real_traces, tmp_path):
    for path in sorted((real_traces / "dlrm-8-ranks").iterdir())[:7]:
        shutil.copy(path, tmp_path)
    (window,) = analyze(tmp_path).windows
    assert window.missing_ranks == [7]
    assert "upper bound" in window.warnings[0]
    assert all(rank.matched == 8 and rank.transfer_us > 217 for rank in window.ranks)


def test_unrelated_jobs_stay_apart(real_traces):
    files = [path for path in (real_traces / "single").iterdir() if "large" not in path.name]
    windows = analyze([*files, real_traces / "sampled-2-of-128"]).windows
    assert sorted(len(window.ranks) for window in windows) == [1] * len(files) + [2]


@pytest.mark.parametrize("name", ["amd-ddp-4-ranks", "amd-merged-nccl-only.json.gz"])
def test_the_amd_job_in_four_files_and_in_one(name):
    (window,) = analyze(need_public_data("traces-more") / name).windows
    assert (window.straggler.rank, [rank.matched for rank in window.ranks]) == (3, [21] * 4)
    waits = [rank.wait_us for rank in window.ranks]
    assert waits == pytest.approx([60_881, 43_395, 46_255, 1], rel=0.001, abs=5)
    assert window.ranks[0].transfer_us == pytest.approx(3590, rel=0.001)
    if "merged" in name:
        assert window.ranks[3].compute_us is None, "the file has no other kernels"
    else:
        assert "look at its host" in window.verdict.advice[0]
        assert window.inferred_kernels == []


def test_the_ascend_pipeline_has_a_heavier_second_stage():
    folder = need_public_data("ascend") / "pipeline-4-ranks"
    (window,) = analyze(folder).windows
    assert (window.verdict.cause, window.verdict.ranks, window.straggler) == ("stage", [2, 3], None)
    assert window.duration_us == pytest.approx(815_000, rel=0.01)
    groups = {(group.description, *group.ranks) for group in window.groups}
    assert {("pp", 0, 2), ("pp", 1, 3), ("dp_cp", 0, 1), ("dp_cp", 2, 3)} <= groups
    link = next(each for each in window.links if (each.source, each.target) == (1, 3))
    assert (link.kind, link.transport) == ("measured", "HCCS")
    assert (link.bytes, link.gbps) == pytest.approx((639e6, 19.1), rel=0.02)
    assert "Stage 1, ranks 2-3" in report(folder).headline


def test_ascend_level_0_does_not_say_how_large_the_group_is():
    (window,) = analyze(need_public_data("ascend") / "level0-2-of-8").windows
    assert window.transfer_is_upper_bound and window.operations[0].bus_gbps is None
