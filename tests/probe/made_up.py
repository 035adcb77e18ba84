"""Probe measurements whose truth is known."""

from stepwatch.formats.probe import (
    CollectivePoint,
    LinkSpeed,
    MatmulPoint,
    MemoryPoint,
    ProbeResult,
    RankSpeed,
)
from stepwatch.probe.findings import link_findings, slow_ranks
from stepwatch.probe.sizes import link_rounds


def rank_result(rank, matmul=(100.0,) * 6, memory=(20.0,) * 6, host="node"):
    return RankSpeed(
        rank,
        host,
        "cpu",
        1,
        memory=[MemoryPoint(1 << 20, 100.0, 10.0, memory[0])],
        matmul=[MatmulPoint(64, "float32", 5.0, 1.0, matmul[0])],
        memory_rounds_gb_per_s=list(memory),
        matmul_rounds_gflop_per_s=list(matmul),
    )


def links_of(hosts, speed):
    """The links that a probe would measure; `speed(src, dst)` is their GB/s."""
    pairs = [pair for pairs in link_rounds(len(hosts)) for pair in pairs]
    return [
        LinkSpeed(
            src, dst, hosts[src] == hosts[dst], 1 << 20, 50.0, speed(src, dst), speed(src, dst)
        )
        for src, dst in sorted(pairs + [pair[::-1] for pair in pairs])
    ]


def probe_result(hosts, slow_rank=None, slow_pair=()):
    ranks = [
        rank_result(rank, matmul=[10.0 if rank == slow_rank else 100.0] * 6, host=host)
        for rank, host in enumerate(hosts)
    ]
    links = links_of(hosts, lambda *ends: 1.0 if set(ends) == set(slow_pair) else 10.0)
    sizes = [("all_reduce", 1024), ("broadcast", 1024), ("broadcast", 2048)]
    return ProbeResult(
        world_size=len(hosts),
        backend="gloo",
        device="cpu",
        torch_version="2",
        seconds=20.0,
        ranks=ranks,
        collectives=[CollectivePoint(*size, 5, 100.0, 20.0, 1.0, 2.0) for size in sizes],
        links=links,
        links_sampled=len(hosts) > 16,
        findings=slow_ranks(ranks, "cpu") + link_findings(links, hosts),
    )
