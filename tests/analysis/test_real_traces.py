"""Public traces of other people's jobs, against answers computed with exact decimals."""

import json
import shutil

import pytest

from stepwatch.analysis.analyze import analyze


def test_every_expected_answer(real_traces):
    expected = json.loads((real_traces / "expected.json").read_text())
    assert expected
    for name, answer in expected.items():
        (window,) = analyze(real_traces / name).to_dict()["windows"]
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
