"""Kernels under names that no list has: collectives are found, and compute is left alone."""

import random

import pytest

from tests.analysis.synthetic import LOADER, Job, window_of

NAME = "exchange_kernel"


def rename_collectives(job):
    """Each call becomes a plain kernel."""
    for rank, calls in job.calls.items():
        job.works[rank] += [("exchange", call.start, call.end) for call in calls]
    job.calls.clear()
    return job


def layers(seed, noise=0.1, slow=None, groups=((0, 1, 2, 3),), transfer=30):
    job = Job(4, seed=seed, noise=noise, jitter=2)
    for _ in range(3):
        with job.step():
            for _ in range(8):
                job.work(400, "attention", extra=slow)
                for ranks in groups:
                    job.collective(ranks=ranks, transfer=transfer)
                job.work(20, "norm")
    return job


@pytest.mark.parametrize(
    ("options", "skew"),
    [
        ({}, None),
        ({"slow": {2: 300}}, {2: 3e6, 3: -700}),
        ({"slow": {2: 300}, "noise": 0}, None),
        ({"slow": {2: 300}, "groups": ((0, 1), (2, 3))}, None),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_a_collective_under_a_new_name_gives_the_figures_of_a_known_one(options, skew, seed):
    known = window_of(layers(seed, **options), "known", skew=skew)
    window = window_of(rename_collectives(layers(seed, **options)), "new", skew=skew)
    assert (window.inferred_kernels, known.inferred_kernels) == ([NAME], [])
    assert f"the kernel {NAME} is inferred to be communication" in window.warnings[0]
    for field in ("matched", "comm_us", "wait_us", "compute_us"):
        wanted = [getattr(rank, field) for rank in known.ranks]
        assert [getattr(rank, field) for rank in window.ranks] == pytest.approx(wanted, abs=0.1)
    assert (window.verdict.kind, window.verdict.ranks) == (known.verdict.kind, known.verdict.ranks)


def test_traces_that_begin_and_end_at_different_calls():
    job = rename_collectives(layers(0))
    for rank in (1, 2, 3):
        job.works[rank] = sorted(job.works[rank], key=lambda work: work[1])[6:-9]
    assert window_of(job, "new").inferred_kernels == [NAME]


def test_a_kernel_that_is_launched_early_and_waits_for_the_collective_is_compute():
    job = layers(0)
    for rank, calls in job.calls.items():
        job.works[rank] += [("early_norm", call.start + 2, call.end + 4) for call in calls]
    assert window_of(job, "known").inferred_kernels == []
    assert window_of(rename_collectives(job), "new").inferred_kernels == [NAME]


@pytest.mark.parametrize("seed", range(60))
def test_compute_is_never_taken_for_a_collective(seed):
    """In lockstep or not, of mixed sizes, on a slow device or a late host, and on any clock."""
    chance = random.Random(seed)
    job = Job(chance.choice([2, 4]), seed=seed, noise=chance.choice([0, 0, 0.01, 0.3]))
    sizes = [chance.choice([3, 40, 500, 3000]) for _ in range(chance.randint(1, 4))]
    slow, late = ({1: chance.choice(times)} for times in ([0, 0, 70, 8000], [0, 0, 330, 5100]))
    meets_after = [chance.random() < 0.5 for _ in sizes]
    for _ in range(chance.choice([4, 12])):
        with job.step():
            job.work(100, LOADER, extra=late)
            for at, size in enumerate(sizes):
                job.work(size, "custom", extra=slow if at == 0 else None)
                if meets_after[at]:
                    job.collective()
    del job.works[0][: chance.choice([0, 0, 2, 3])]
    skew = {1: chance.choice([0, 0, 1e6, chance.uniform(-9000, 9000)])}
    assert window_of(job, "job", skew=skew).inferred_kernels == []
