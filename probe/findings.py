"""Which rank or link stands out.

Noise only ever slows a measurement down, and it comes and goes. So a rank or link is judged by
its best measurement, against the usual measurement of the others. It is never part of its own
yardstick: with two ranks, a shared median would hide half of the gap.
"""

import bisect
import statistics
from collections import Counter
from collections.abc import Sequence

from ..common.grouping import group_by
from ..formats.probe import LinkSpeed, Outlier, RankSpeed

# A share of the others' speed below which a rank or link stands out. CPUs share caches and
# cores with other work, so healthy ones differ more than healthy GPUs do.
RANK_LIMITS = {"cpu": 0.7, "cuda": 0.85}
LINK_LIMIT = 0.5

_RANK_ADVICE = {
    "cpu": "Look for other processes on its cores, a CPU limit, or different thread settings.",
    "cuda": "Check `nvidia-smi -q` for throttling, a power limit, ECC errors or another process.",
}


def slow_ranks(ranks: Sequence[RankSpeed], device: str) -> list[Outlier]:
    if len(ranks) < 2:
        return []
    tests = (
        ("matmul", "multiplies matrices", "GFLOP/s", [r.matmul_rounds_gflop_per_s for r in ranks]),
        ("memory", "copies memory", "GB/s", [r.memory_rounds_gb_per_s for r in ranks]),
    )
    findings = []
    for kind, action, unit, rounds in tests:
        usuals = medians_of_others([statistics.median(speeds) for speeds in rounds])
        for rank, speeds, usual in zip(ranks, rounds, usuals, strict=True):
            share = max(speeds) / usual
            if share < RANK_LIMITS[device]:
                message = (
                    f"rank {rank.rank} on {rank.host} {action} at {_percent(share)} of the "
                    f"others' speed: at best {max(speeds):.1f} against {usual:.1f} {unit}, "
                    f"in {len(speeds)} rounds"
                )
                findings.append(Outlier(kind, [rank.rank], share, message, _RANK_ADVICE[device]))
    return sorted(findings, key=lambda finding: finding.share)


def slow_links(links: Sequence[LinkSpeed], hosts: Sequence[str]) -> list[tuple[LinkSpeed, float]]:
    """Each slow link with its peers' usual GB/s. Links inside and between hosts are not peers."""
    inside = [link for link in links if link.same_host]
    slow = _below_peers(inside)
    if _wired_unevenly(inside, [link for link, _ in slow], hosts):
        slow = _below_peers([link for link, _ in slow])  # A fault among them still stands out.
    return slow + _below_peers([link for link in links if not link.same_host])


def _below_peers(links: list[LinkSpeed]) -> list[tuple[LinkSpeed, float]]:
    if len(links) < 2:
        return []
    usuals = zip(links, medians_of_others([link.gb_per_s for link in links]), strict=True)
    return [(link, usual) for link, usual in usuals if link.best_gb_per_s < LINK_LIMIT * usual]


def _wired_unevenly(links: list[LinkSpeed], slow: list[LinkSpeed], hosts: Sequence[str]) -> bool:
    """Whether most hosts give each of their ranks both fast and slow links, as no fault does."""
    with_slow, measured = Counter(x.src for x in slow), Counter(x.src for x in links)
    irregular = {hosts[rank] for rank in measured if not 0 < with_slow[rank] < measured[rank]}
    return len(irregular) < len({hosts[rank] for rank in measured}) / 2


def link_findings(links: Sequence[LinkSpeed], hosts: Sequence[str]) -> list[Outlier]:
    """One finding for each slow pair, or one for a rank if most of its links are slow."""
    by_pair = group_by(slow_links(links, hosts), lambda slow: frozenset((slow[0].src, slow[0].dst)))
    findings = []
    for same_host in (True, False):
        pairs = {frozenset((x.src, x.dst)) for x in links if x.same_host == same_host}
        measured = Counter(rank for pair in pairs for rank in pair)
        slow = Counter(rank for pair in pairs & by_pair.keys() for rank in pair)
        for rank, _ in slow.most_common():
            own = [pair for pair in by_pair if rank in pair and pair in pairs]
            if len(own) > max(1, measured[rank] / 2):
                subject = f"rank {rank} on {hosts[rank]}: {len(own)} of its {measured[rank]} links"
                subject += " inside the host run" if same_host else " to other hosts run"
                evidence = [entry for pair in own for entry in by_pair.pop(pair)]
                findings.append(_link_finding("rank_links", [rank], subject, evidence))
    for evidence in by_pair.values():
        link = min((entry[0] for entry in evidence), key=lambda x: x.src)
        src, dst = (f"rank {rank} on {hosts[rank]}" for rank in (link.src, link.dst))
        ends = f"between {src} and {dst}" if len(evidence) > 1 else f"from {src} to {dst}"
        subject = f"the link {ends} runs"
        findings.append(_link_finding("link", [link.src, link.dst], subject, evidence))
    return sorted(findings, key=lambda finding: finding.share)


def medians_of_others(values: Sequence[float]) -> list[float]:
    """For each value, the median of all the others."""
    ordered = sorted(values)
    middle = ((len(values) - 2) // 2, (len(values) - 1) // 2)
    places = (bisect.bisect_left(ordered, value) for value in values)
    return [sum(ordered[i + (i >= place)] for i in middle) / 2 for place in places]


def _link_finding(
    kind: str, ranks: list[int], subject: str, evidence: list[tuple[LinkSpeed, float]]
) -> Outlier:
    link, usual = max(evidence, key=lambda entry: entry[0].best_gb_per_s / entry[1])
    share = link.best_gb_per_s / usual
    message = (
        f"{subject} at {_percent(share)} of the other links' speed: "
        f"at best {link.best_gb_per_s:.3g} against {usual:.3g} GB/s"
    )
    advice = (
        "Check the path inside the host: NVLink state, PCIe width and NUMA placement."
        if link.same_host
        else "Check the network card, cable and switch port, and which interface the job uses."
    )
    return Outlier(kind, ranks, share, message, advice)


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "under 1%"
