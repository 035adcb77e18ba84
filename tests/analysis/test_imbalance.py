"""Waiting that is no one rank's fault gets the causes that a running job gives it."""

import random

import pytest

from tests.analysis.synthetic import Job, window_of


def two_pipelines(extra, style="nccl"):
    """Three stages of two ranks each: 0-1, 2-3 and 4-5."""
    job = Job(6, style, noise=0.02)
    for _ in range(3):
        with job.step():
            for chain in ((0, 2, 4), (1, 3, 5), (4, 2, 0), (5, 3, 1)):
                for _ in range(6):
                    for source, target in zip(chain, (*chain[1:], None), strict=True):
                        job.work(30_000, ranks=[source], extra=extra)
                        if target is not None:
                            job.send(source, target)
            for first in (0, 2, 4):
                job.collective(ranks=(first, first + 1))
    return job


@pytest.mark.parametrize("style", ["nccl", "gloo"])
def test_a_heavy_stage_is_named_and_none_of_its_ranks(style):
    window = window_of(two_pipelines({2: 20_000, 3: 20_000}, style), "job")
    verdict = window.verdict
    assert (verdict.kind, verdict.cause, verdict.ranks) == ("uneven", "stage", [2, 3])
    assert verdict.headline.startswith("stage 1, ranks 2-3, works 6") and window.straggler is None


@pytest.mark.parametrize("extra", [None, {3: 20_000}])
def test_neither_an_even_pipeline_nor_one_slow_rank_is_a_heavy_stage(extra):
    assert window_of(two_pipelines(extra), "job").verdict.cause is None


def test_the_waiting_of_an_even_pipeline_is_put_down_to_its_bubbles():
    verdict = window_of(two_pipelines(None), "job").verdict
    assert verdict.headline.startswith("the pipeline's 3 stages wait for each other")
    assert "micro-batches" in verdict.advice[0]


def data_parallel_with(extra_in_step):
    job = Job(4)
    for step in range(8):
        with job.step():
            job.work(10_000, extra=extra_in_step(step))
            job.collective()
    return window_of(job, "job").verdict


def test_ranks_whose_work_differs_from_step_to_step_take_turns():
    chance = random.Random(0)
    verdict = data_parallel_with(lambda _: {rank: chance.uniform(0, 30_000) for rank in range(4)})
    assert (verdict.kind, verdict.cause) == ("uneven", "turns")
    assert verdict.headline.startswith("ranks take turns")


def test_two_ranks_that_are_always_slow_do_not_take_turns():
    verdict = data_parallel_with(lambda step: {1: 9000 + 100 * (step % 2), 2: 9050})
    assert (verdict.kind, verdict.cause) == ("uneven", None)
