"""Probe measurements whose truth is known."""

from stepwatch.runtime.probe.result import Link, MatmulPoint, MemoryPoint, RankResult
from stepwatch.runtime.probe.sizes import link_rounds


def rank_result(rank, matmul=(100.0,) * 6, memory=(20.0,) * 6, host="node"):
    return RankResult(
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
        Link(src, dst, hosts[src] == hosts[dst], 1 << 20, 50.0, speed(src, dst), speed(src, dst))
        for src, dst in sorted(pairs + [pair[::-1] for pair in pairs])
    ]
