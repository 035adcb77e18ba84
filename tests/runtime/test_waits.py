"""Real ranks in each layout: the slow one works, the other waits, and nothing else changes."""

import json

import pytest

from tests.support.needs import is_older
from tests.support.ranks import ROOT, Ranks

EVERYWHERE = ["ddp", "ddp_untold", "ddp_gather", "own_calls", "tensor", "compiled_ddp"]
# torch 2.4 has other interfaces for these, which need a GPU.
SINCE_2_6 = ["fsdp", "pipeline", "compiled_tensor"]
LAYOUTS = EVERYWHERE + ([] if is_older("torch", "2.6") else SINCE_2_6)
ON_NCCL = [LAYOUTS[0], "fsdp1", *LAYOUTS[1:]]


def run_layouts(device, layouts, folder, **options):
    job = ROOT / "tests" / "runtime" / "layouts_job.py"
    with Ranks([job, device, *layouts], cwd=folder, **options) as ranks:
        return ranks.wait(150)


def results_of(name, outcomes):
    """A layout that fails takes only those after it along."""
    lines = [line for each in outcomes for line in each.having(f"RESULT {name} ")]
    assert len(lines) == 2, "\n".join(each.output for each in outcomes)
    return [json.loads(line.split(" ", 2)[2]) for line in lines]


def check_the_end(outcomes):
    for each in outcomes:
        assert each.status == 0 and not each.having("training goes on"), each.output


@pytest.fixture(scope="module")
def on_gloo(tmp_path_factory):
    return run_layouts("cpu", [*LAYOUTS, "other_thread"], tmp_path_factory.mktemp("gloo"))


@pytest.fixture(scope="module")
def on_nccl(tmp_path_factory):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    folder = tmp_path_factory.mktemp("nccl")
    return run_layouts("cuda", ON_NCCL, folder, forked=False)


def check(name, outcomes):
    ranks = results_of(name, outcomes)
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
    check(name, on_gloo)


def test_the_moments_of_ddps_reducer_are_read(on_gloo):
    for each in results_of("ddp", on_gloo) + results_of("ddp_untold", on_gloo):
        moments = each["communication"]
        assert 0 == moments["forward_start"] < moments["backward_compute_start"]
        assert moments["backward_compute_start"] < moments["backward_compute_end"]
        assert moments["backward_comm_start"] < moments["backward_comm_end"]
        parts = moments["overlap_seconds"] + moments["exposed_seconds"]
        assert parts == pytest.approx(moments["comm_seconds"])


def test_another_threads_collective_is_not_the_steps_waiting(on_gloo):
    for each in results_of("other_thread", on_gloo):
        assert (each["waited"], each["sees_waiting"]) == (0, False)


def test_on_gloo_nothing_fails_and_torch_is_left_as_it_was(on_gloo):
    check_the_end(on_gloo)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_NCCL)
def test_on_nccl_the_slow_rank_works_and_the_other_waits(on_nccl, name):
    check(name, on_nccl)


@pytest.mark.gpu
def test_on_nccl_nothing_fails_and_torch_is_left_as_it_was(on_nccl):
    check_the_end(on_nccl)
