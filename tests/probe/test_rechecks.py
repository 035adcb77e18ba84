"""A suspect is measured again before it is named. The measurements here are scripted."""

import itertools

import pytest
import torch

from stepwatch.formats.probe import MatmulPoint, MemoryPoint, RankSpeed
from stepwatch.probe import measure
from stepwatch.probe.job import ProbeJob
from tests.probe.made_up import links_of, rank_result


class BesideAHealthyRank(ProbeJob):
    def gather(self, value):
        return [value, rank_result(1) if isinstance(value, RankSpeed) else value]

    def longest(self, seconds):
        return seconds


@pytest.mark.parametrize(
    ("disturbed_rounds", "disturbed_passes", "named"),
    [(0, 0, []), (17, 3, []), (18, 3, ["matmul"]), (17, 4, ["link"])],
)
def test_only_what_is_slow_every_time_is_named(
    disturbed_rounds, disturbed_passes, named, monkeypatch
):
    rounds, passes = itertools.count(-1), itertools.count()  # The sweep comes first.

    def matmul(device, size, seconds):
        return MatmulPoint(size, "float32", 1, 0, 30 if next(rounds) < disturbed_rounds else 100)

    def links(job, pairs, hosts, size, seconds):
        disturbed = next(passes) < disturbed_passes
        return links_of(hosts, lambda src, dst: 1 if src and disturbed else 10)

    monkeypatch.setattr(measure, "measure_matmul", matmul)
    monkeypatch.setattr(measure, "measure_links", links)
    monkeypatch.setattr(measure, "measure_memory", lambda *_: MemoryPoint(1, 1, 0, 20))
    monkeypatch.setattr(measure, "measure_collectives", lambda *_: [])
    job = BesideAHealthyRank(torch.device("cpu"), world_size=2)
    result = measure.run_probe(job, seconds=1, largest=1 << 18)
    assert [finding.kind for finding in result.findings] == named
    assert len(result.ranks[0].matmul_rounds_gflop_per_s) == (18 if disturbed_rounds else 6)
