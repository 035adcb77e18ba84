"""Real ranks in each layout: the slow one works, the other waits, and nothing else changes."""

import json

import pytest

from tests.support.needs import is_older
from tests.support.ranks import ROOT, Ranks

EVERYWHERE = ["ddp", "ddp_untold", "ddp_gather", "own_calls", "tensor", "compiled_ddp"]
# torch 2.4 has other interfaces for these, which need a GPU.
SINCE_2_6 = ["fsdp", "pipeline", "compiled_tensor"]
LAYOUTS = EVERYWHERE + ([] if is_older("torch", "2.6") else SINCE_2_6)
NCCL_ON_ONE_GPU = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def results_of(device, layouts, folder, **options):
    job = ROOT / "tests" / "runtime" / "layouts_job.py"
    with Ranks([job, device, *layouts], cwd=folder, **options) as ranks:
        outcomes = ranks.wait(150)
        assert not any(each.status for each in outcomes), ranks.output
        assert "training goes on" not in ranks.output, ranks.output
    return {
        name: [json.loads(each.having(f"RESULT {name} ")[0].split(" ", 2)[2]) for each in outcomes]
        for name in layouts
    }


@pytest.fixture(scope="module")
def on_gloo(tmp_path_factory):
    return results_of("cpu", [*LAYOUTS, "other_thread"], tmp_path_factory.mktemp("gloo"))


@pytest.fixture(scope="module")
def on_nccl(tmp_path_factory):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    folder = tmp_path_factory.mktemp("nccl")
    return results_of("cuda", [*LAYOUTS, "fsdp1"], folder, env=NCCL_ON_ONE_GPU, forked=False)


def check(name, ranks):
    for rank, each in enumerate(ranks):
        times = {key: each[key] for key in ("step", "planted", "waited")} | {
            "own": sum(each["own"])
        }
        print(name, rank, *(f"{key} {seconds * 1e3:.1f} ms" for key, seconds in times.items()))
    for each in ranks:
        assert each["sees_waiting"] and not each["estimates"]
        assert each["weights"] == each["alone"]["weights"]
        assert each["collectives"] == each["alone"]["collectives"]
        _, forward, backward, _, _ = each["own"]
        assert min(forward, backward) > 0.4 * each["planted"]
    fast, slow = ranks
    gap = slow["planted"] - fast["planted"]
    assert fast["waited"] > 0.5 * gap
    assert sum(slow["own"]) - sum(fast["own"]) > 0.5 * gap


@pytest.mark.parametrize("name", LAYOUTS)
def test_on_gloo_the_slow_rank_works_and_the_other_waits(on_gloo, name):
    check(name, on_gloo[name])


def test_the_moments_of_ddps_reducer_are_read(on_gloo):
    for each in on_gloo["ddp"] + on_gloo["ddp_untold"]:
        moments = each["communication"]
        assert 0 == moments["forward_start"] < moments["backward_compute_start"]
        assert moments["backward_compute_start"] < moments["backward_compute_end"]
        assert moments["backward_comm_start"] < moments["backward_comm_end"]
        parts = moments["overlap_seconds"] + moments["exposed_seconds"]
        assert parts == pytest.approx(moments["comm_seconds"])


def test_another_threads_collective_is_not_the_steps_waiting(on_gloo):
    assert [(each["waited"], each["sees_waiting"]) for each in on_gloo["other_thread"]] == [
        (0, False)
    ] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*LAYOUTS, "fsdp1"])
def test_on_nccl_the_slow_rank_works_and_the_other_waits(on_nccl, name):
    check(name, on_nccl[name])
