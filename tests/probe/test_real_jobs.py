"""The probe on real processes. Noise may add findings here, so none is asserted to be absent."""

import json
import sys
from itertools import permutations
from pathlib import Path

import pytest

from stepwatch._cli import main
from tests.probe.slowed_job import PACED_BYTES_PER_SECOND
from tests.support.needs import need_pinned_torch
from tests.support.ranks import Ranks, run_python, run_ranks

HERE = Path(__file__).parent
QUICK = ["--seconds", "0.5", "--largest-mib", "4"]


def under_torchrun(folder, ranks, *options):
    """What each rank printed on stdout."""
    need_pinned_torch("cannot keep torchrun's store on loopback")
    launch = [HERE / "loopback_torchrun.py", f"--nproc-per-node={ranks}"]
    logs = [f"--log-dir={folder}", "--redirects=1"]
    run_python([*launch, *logs, "-m", "stepwatch", "probe", "--json", *options])
    return [path.read_text() for path in sorted(folder.rglob("stdout.log"))]


@pytest.fixture(scope="module")
def slowed(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("pacing a socket needs Linux")
    saved = tmp_path_factory.mktemp("probe") / "probe.json"
    options = [*QUICK, "--device", "cpu", "--check", "-o", saved]
    outcomes = run_ranks([HERE / "slowed_job.py", "link:0-2,rank:1", *options], 3, check=False)
    assert saved.exists(), outcomes
    return outcomes, json.loads(saved.read_text())


def test_a_throttled_rank_is_named(slowed):
    outcomes, result = slowed
    worst = next(each for each in result["findings"] if each["kind"] == "matmul")
    assert worst["ranks"] == [1]
    assert outcomes[0].having(f"SLOW: {worst['message']}")
    assert len(result["ranks"][1]["matmul_rounds_gflop_per_s"]) > 6, "it was not checked again"


def test_a_paced_link_is_named_and_measured_at_no_more_than_its_pace(slowed):
    outcomes, result = slowed
    links = {(link["src"], link["dst"]): link for link in result["links"]}
    assert sorted(links) == list(permutations(range(3), 2))
    assert not result["links_sampled"]
    for ends in ((0, 2), (2, 0)):
        assert links[ends]["gb_per_s"] * 1e9 < 3 * PACED_BYTES_PER_SECOND
    # If noise also slows a second link of one end, the finding names that rank.
    blamed = [each["ranks"] for each in result["findings"] if "link" in each["kind"]]
    assert any(set(ranks) <= {0, 2} for ranks in blamed), result["links"]
    assert outcomes[0].having("of the other links' speed")


def test_check_fails_every_rank_and_only_rank_0_prints(slowed):
    outcomes, _ = slowed
    assert [each.status for each in outcomes] == [1, 1, 1]
    assert [bool(each.having("Probe of 3 ranks")) for each in outcomes] == [True, False, False]


def test_bandwidths_follow_nccl_tests(slowed):
    factors = {"all_reduce": 4 / 3, "all_gather": 2 / 3, "broadcast": 1}
    points = slowed[1]["collectives"]
    assert {point["op"] for point in points} == set(factors)
    for point in points:
        algorithm = point["bytes"] / (point["median_us"] / 1e6) / 1e9
        assert point["algbw_gb_per_s"] == pytest.approx(algorithm)
        assert point["busbw_gb_per_s"] == pytest.approx(algorithm * factors[point["op"]])
    sizes = [point["bytes"] for point in points if point["op"] == "all_reduce"]
    assert sizes == [1024 << power for power in range(len(sizes))]


def test_under_torchrun_stdout_holds_one_json_document(tmp_path):
    first, second = under_torchrun(tmp_path, 2, *QUICK, "--device", "cpu")
    result = json.loads(first)
    assert second == ""
    assert (result["format"], result["kind"], result["backend"]) == (1, "probe", "gloo")
    assert [rank["rank"] for rank in result["ranks"]] == [0, 1]
    assert len(result["links"]) == 2


def test_a_rank_that_never_starts_ends_the_probe_with_one_line():
    arguments = ["-m", "stepwatch", "probe", "--device", "cpu", "--timeout", "1"]
    with Ranks(arguments, world_size=1, env={"WORLD_SIZE": "2"}) as ranks:
        (outcome,) = ranks.wait()
    assert outcome.status == 3
    assert len(outcome.having("stepwatch: the probe failed on rank 0: ")) == 1
    assert not outcome.having("Traceback")


def test_alone_it_measures_one_rank_and_saves_the_result(capfd):
    assert main(["probe", *QUICK, "--device", "cpu", "--check", "-o", "new/probe.json"]) == 0
    assert "One rank has no peers" in capfd.readouterr().out
    result = json.loads(Path("new/probe.json").read_text())
    assert (result["collectives"], result["links"], result["findings"]) == ([], [], [])
    (rank,) = result["ranks"]
    assert [point["bytes"] for point in rank["memory"]] == [1 << 20, 2 << 20, 4 << 20]
    for point in rank["memory"]:
        assert point["gb_per_s"] == pytest.approx(2 * point["bytes"] / point["median_us"] / 1e3)
    assert [point["size"] for point in rank["matmul"]] == [64, 128, 256]
    for point in rank["matmul"]:
        operations = 2 * point["size"] ** 3
        assert point["gflop_per_s"] == pytest.approx(operations / point["median_us"] / 1e3)


@pytest.mark.parametrize(
    ("options", "environment", "complaint"),
    [
        (["--seconds", "0"], {}, "--seconds must be above 0, not 0"),
        (["--timeout", "nan"], {}, "--timeout must be above 0, not nan"),
        (["--largest-mib", "-1"], {}, "--largest-mib must be above 0, not -1"),
        (["--largest-mib", "99999999999"], {}, "two such buffers exceed memory"),
        (["-o", "."], {}, ".: is a folder"),
        (["--device", "cuda"], {"LOCAL_RANK": "99"}, "needs GPU"),
        (["--device", "cpu"], {"WORLD_SIZE": "2"}, "RANK"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(options, environment, complaint, capfd, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.delenv("RANK", raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert main(["probe", *options]) == 2
    out, err = capfd.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert complaint in err


@pytest.mark.gpu
def test_on_gpus_it_times_the_device_and_not_the_launch(tmp_path):
    import torch

    ranks = min(torch.cuda.device_count(), 2)
    result = json.loads(under_torchrun(tmp_path, ranks, "--seconds", "5")[0])
    assert (result["device"], result["backend"]) == ("cuda", "nccl" if ranks > 1 else None)
    assert len(result["links"]) == ranks * (ranks - 1)
    for rank in result["ranks"]:
        assert rank["device_name"] == torch.cuda.get_device_name(rank["rank"])
        # Timing only the launch of a 1 GiB copy would give hundreds of TB/s.
        assert 10 < rank["memory"][-1]["gb_per_s"] < 50_000
        assert rank["matmul"][-1]["dtype"] == "float16"
