import json
import time

import numpy as np
import pytest
import torch

from stepwatch.integrations.loop import TimeMonitor, track
from stepwatch.runtime.progress.work_meter import samples_in
from tests.integrations.adapters import events
from tests.support.clock import FakeClock
from tests.support.needs import is_older
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.usefixtures("without_reports")
BATCH = {"input_ids": torch.ones(8, 100)}


@pytest.mark.parametrize(
    ("batch", "samples"),
    [
        (torch.ones(8, 3), 8),
        ((np.ones((8, 3)), np.ones(8)), 8),
        ({"name": "x", "scale": torch.tensor(1.0), "inputs": {"ids": torch.ones(8, 3)}}, 8),
        (([torch.ones(3, 5, 5)] * 8, [{}] * 8), 8),
        (7, None),
        ("text", None),
        ([], None),
    ],
)
def test_samples_are_found_in_a_batch_of_any_shape(batch, samples):
    assert samples_in(batch) == samples


def train(loader, work=None, in_step=lambda run: None, **options):
    monitor, clock = TimeMonitor(work=work), FakeClock()
    monitor._clock = lambda: clock.advance(1e-9) or clock()
    with track(monitor, epochs=1, **options) as run:
        for _ in run.train(loader):
            in_step(run)
            clock.advance(0.5)
    rates = monitor.progress.samples_per_second, monitor.progress.tokens_per_second
    return tuple(rate and round(rate) for rate in rates)


def tokens(batch):
    return batch["input_ids"].sum()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_rates_reach_the_progress_and_its_line(accumulate, log, no_faults):
    assert train([BATCH] * 6, tokens, accumulate=accumulate) == (16, 1600)
    assert log.having("| 16 samples/s, 1.6k tokens/s |")


def test_a_loop_over_numbers_counts_what_it_fetches_or_what_work_says(no_faults):
    assert train(range(6), tokens, lambda run: next(run.data(iter([BATCH])))) == (16, 1600)
    assert train(range(6), lambda step: 4096) == (None, 8192)


@pytest.mark.parametrize("work", [lambda batch: batch["absent"], lambda _: "many", lambda _: -1])
def test_a_faulty_count_costs_one_warning_and_only_itself(work, log):
    assert train([BATCH] * 6, work) == (16, None)
    (warning,) = log.warnings
    assert warning.startswith("stepwatch: counting with work= failed")


def test_work_must_be_callable():
    with pytest.raises(TypeError, match="work"):
        TimeMonitor(work=4096)


@pytest.fixture(scope="module")
def first_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("usage")
    layouts = ["ddp"] if is_older("torch", "2.13") else ["ddp", "fsdp", "tensor"]
    return run_ranks(["-m", "tests.runtime.progress.usage_job", *layouts], cwd=folder)[0]


def test_ranks_that_share_a_batch_count_it_once_and_unequal_ones_add_up(first_rank):
    expected = {"ddp": [12, 96], "fsdp": [12, 96], "tensor": [4, 32]}
    lines = [line.split(" ", 2)[1:] for line in first_rank.having("A_STEP")]
    assert lines
    for layout, amounts in lines:
        assert json.loads(amounts) == pytest.approx(expected[layout]), layout
    assert first_rank.having("training goes on") == []


def test_rank_0_tells_of_another_ranks_leak(first_rank):
    (line,) = first_rank.having("MEMORY")
    assert "MEMORY: rank 1, host memory on " in line


@pytest.mark.gpu
def test_on_a_gpu_tokens_and_memory_are_read_without_waiting(no_faults):
    model, batch = torch.nn.Linear(4, 4).cuda(), torch.ones(8, 100, device="cuda")
    held = torch.empty(200_000_000, dtype=torch.uint8, device="cuda")
    monitor = TimeMonitor(work=lambda batch: batch.sum())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with track(monitor, model=model, epochs=1) as run:
            for _ in run.train([batch] * 200):
                time.sleep(0.02)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    progress = monitor.progress
    assert progress.tokens_per_second / progress.samples_per_second == pytest.approx(100, rel=0.1)
    assert events("usage")[-1]["device_mb"][0] >= held.numel() / 1e6
