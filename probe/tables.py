"""A probe's result in the terminal. The findings come last, where the eye lands."""

import statistics
from collections.abc import Sequence
from itertools import zip_longest

from ..common.formatting import duration, micros
from ..common.grouping import group_by
from ..formats.probe import CollectivePoint, MatmulPoint, MemoryPoint, ProbeResult, RankSpeed
from ..reports.terminal.console import (
    MOST_MATRIX_RANKS,
    MOST_ROWS,
    Rows,
    Terminal,
    flagged,
    known,
    rate,
    shown_of,
)
from .findings import slow_links


def print_probe(console: Terminal, result: ProbeResult) -> None:
    ranks = "one rank" if result.world_size == 1 else f"{result.world_size} ranks"
    backend = f" over {result.backend}" if result.backend else ""
    heading = f"Probe of {ranks} on {result.device}{backend}, in {duration(result.seconds)}"
    console.say(heading, "bold")
    console.say("Figures are medians; ± is half of the interquartile range.", "dim")
    for section in (_sweeps, _ranks, _collectives, _links, _findings):
        section(console, result)


def _binary_size(count: int) -> str:
    unit = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**unit:.4g} {('B', 'KiB', 'MiB', 'GiB')[unit]}"


def _with_spread(value: float, point: MemoryPoint | MatmulPoint | CollectivePoint) -> str:
    return f"{rate(value)} {f'±{point.iqr_us / point.median_us / 2:.0%}':>4}"


def _telling_ranks(result: ProbeResult, most: int) -> tuple[list[RankSpeed], str]:
    """The ranks to show, and the note on those that are left out."""
    named = {rank for finding in result.findings for rank in finding.ranks}
    ranks = sorted(
        result.ranks, key=lambda each: (each.rank not in named, max(each.matmul_rounds_gflop_per_s))
    )
    shown = sorted(ranks[:most], key=lambda each: each.rank)
    return shown, shown_of(len(shown), result.world_size, "those that stand out, then the slowest")


def _sweeps(console: Terminal, result: ProbeResult) -> None:
    shown, note = _telling_ranks(result, 4)
    header = ["size", *(f"rank {each.rank}" for each in shown)]
    memory = (
        [_binary_size(points[0].bytes), *(_with_spread(p.gb_per_s, p) for p in points)]
        for points in zip(*(each.memory for each in shown), strict=True)
    )
    console.table("Memory copy, GB/s", header, memory, note=note)
    matmul = (
        [str(points[0].size), *(_with_spread(p.gflop_per_s, p) for p in points)]
        for points in zip(*(each.matmul for each in shown), strict=True)
    )
    title = f"Matrix product in {shown[0].matmul[0].dtype}, GFLOP/s"
    console.table(title, header, matmul, note=note)


def _ranks(console: Terminal, result: ProbeResult) -> None:
    slow = {(finding.kind, finding.ranks[0]) for finding in result.findings}

    def usual_and_best(speeds: Sequence[float]) -> str:
        return f"{rate(statistics.median(speeds))} ({rate(max(speeds))})"

    shown, note = _telling_ranks(result, MOST_ROWS)
    rows: Rows = (
        [
            str(each.rank),
            each.host,
            each.device_name,
            str(each.threads),
            flagged(usual_and_best(each.memory_rounds_gb_per_s), ("memory", each.rank) in slow),
            flagged(usual_and_best(each.matmul_rounds_gflop_per_s), ("matmul", each.rank) in slow),
        ]
        for each in shown
    )
    header = ["rank", "host", "device", "threads", "memory GB/s", "GFLOP/s"]
    title = "Ranks at the largest size: median round (best round)"
    console.table(title, header, rows, names=3, note=note)


def _collectives(console: Terminal, result: ProbeResult) -> None:
    curves = group_by(result.collectives, lambda point: point.op)
    sizes = [_binary_size(point.bytes) for point in max(curves.values(), key=len, default=[])]
    columns = [sizes]
    for curve in curves.values():
        columns.append([micros(point.median_us) for point in curve])
        columns.append([_with_spread(point.busbw_gb_per_s, point) for point in curve])
    rows = zip_longest(*columns, fillvalue=known(None))
    header = ["size", *(name for op in curves for name in (op, "bus GB/s"))]
    console.table("Collectives over all ranks: time and bus bandwidth", header, rows)


def _links(console: Terminal, result: ProbeResult) -> None:
    hosts = [rank.host for rank in result.ranks]
    slow = {(link.src, link.dst) for link, _ in slow_links(result.links, hosts)}
    speeds = {
        (link.src, link.dst): flagged(rate(link.gb_per_s), (link.src, link.dst) in slow)
        for link in result.links
    }
    if result.world_size <= MOST_MATRIX_RANKS:
        console.matrix("Links, GB/s (each row sends to the columns)", speeds)
        latencies = {(link.src, link.dst): micros(link.latency_us) for link in result.links}
        console.matrix("Links, latency", latencies)
        return
    shown = sorted(result.links, key=lambda x: ((x.src, x.dst) not in slow, x.gb_per_s))[:MOST_ROWS]
    rows: Rows = (
        [
            f"{link.src} to {link.dst}",
            "inside a host" if link.same_host else "between hosts",
            speeds[link.src, link.dst],
            micros(link.latency_us),
        ]
        for link in shown
    )
    title = "Links, a sample of all pairs" if result.links_sampled else "Links"
    note = shown_of(len(shown), len(result.links), "those that stand out, then the slowest")
    console.table(title, ["link", "where", "GB/s", "latency"], rows, names=2, note=note)


def _findings(console: Terminal, result: ProbeResult) -> None:
    console.print()
    for finding in result.findings[:MOST_ROWS]:
        console.say(f"SLOW: {finding.message}", "bold red")
        console.say(f"  try: {finding.advice}")
    if len(result.findings) > MOST_ROWS:
        console.say(shown_of(MOST_ROWS, len(result.findings), "--json has all findings"))
    if result.world_size == 1:
        console.say("One rank has no peers. To compare ranks, run this under torchrun.")
    elif not result.findings:
        console.say("No rank or link stands out.", "bold")
