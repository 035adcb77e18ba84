"""Sort traces into windows: what the ranks of one run recorded over the same steps."""

import posixpath
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from itertools import combinations, count

from msgspec.structs import replace

from ..common.grouping import group_by
from .summary import RankSummary

Traces = list[RankSummary]
# Clocks can be hours off, but traces further apart than this come from different runs.
LARGEST_SKEW_US = 30 * 86_400e6


def split_windows(summaries: Iterable[RankSummary]) -> list[Traces]:
    """Oldest window first. Each holds a rank at most once, in order, and no rank is None."""
    traces = sorted(_without_copies(summaries), key=lambda each: (each.origin_ns, each.path))
    windows = [
        _numbered(window)
        for job in group_by(traces, lambda each: (each.run_id, each.world_size)).values()
        for era in _chains(job, _extent, LARGEST_SKEW_US)
        for same_steps in _by_steps(era)
        for run in _by_folder(same_steps)
        for window in _by_time(run)
    ]
    return sorted(windows, key=lambda each: (each[0].origin_ns, _step_range(each[0]), each[0].path))


def _without_copies(summaries: Iterable[RankSummary]) -> Traces:
    """A trace kept both plain and compressed is one trace."""
    kept: dict[Hashable, RankSummary] = {}
    for each in sorted(summaries, key=lambda each: each.path):
        starts = hash(each.collectives.rows["start"].tobytes())
        key = (each.rank, each.host, each.run_id, _extent(each), _step_range(each), starts)
        if first := kept.get(key):
            each = replace(first, warnings=[*first.warnings, f"passed over its copy {each.path}"])
        kept[key] = each
    return list(kept.values())


def _extent(summary: RankSummary) -> tuple[float, float]:
    return summary.origin_ns / 1e3, summary.origin_ns / 1e3 + summary.duration


def _step_range(summary: RankSummary) -> tuple[float, float]:
    numbers = [step.number for step in summary.steps]
    return min(numbers, default=-1), max(numbers, default=-1)


def _chains(
    traces: Traces, extent: Callable[[RankSummary], tuple[float, float]], slack: float = 0
) -> list[Traces]:
    """The sets of traces whose extents touch, directly or through others."""
    chains: list[Traces] = []
    reach = -float("inf")
    for each in sorted(traces, key=extent):
        low, high = extent(each)
        if low > reach + slack:
            chains.append([])
        chains[-1].append(each)
        reach = max(reach, high)
    return chains


def _by_steps(traces: Traces) -> list[Traces]:
    parts = _chains([each for each in traces if each.steps], _step_range)
    unmarked = []
    for each in traces:
        # A trace that was cut off before its step markers fills its rank's gap.
        if not each.steps and not _join_nearest(each, parts):
            unmarked.append(each)
    return [*parts, unmarked] if unmarked else parts


def _join_nearest(trace: RankSummary, windows: list[Traces]) -> bool:
    """Add the trace to the window nearest in time, unless that has its rank already."""
    nearest = min(windows, key=lambda each: abs(each[0].origin_ns - trace.origin_ns), default=None)
    if nearest is None or trace.rank in _ranks(nearest):
        return False
    nearest.append(trace)
    return True


def _ranks(traces: Traces) -> set[int]:
    return {each.rank for each in traces if each.rank is not None}


def _by_folder(traces: Traces) -> list[Traces]:
    """Folders are runs, not hosts, if they repeat a rank, or if one host wrote them in turn."""
    folders = list(group_by(traces, lambda each: posixpath.dirname(each.path)).values())
    hosts = {each.host for each in traces}
    in_turn = len(hosts) == 1 and None not in hosts and len(_chains(traces, _extent)) > 1
    ranks = [_ranks(folder) for folder in folders]
    one_rank_each = all(len(each) == 1 for each in ranks)
    repeats = sum(map(len, ranks)) > len(_ranks(traces))
    return folders if (repeats or in_turn) and not one_rank_each else [traces]


def _by_time(traces: Traces) -> list[Traces]:
    """Tell apart runs that recorded the same steps."""
    counts = Counter(each.rank for each in traces)
    if all(files == 1 for rank, files in counts.items() if rank is not None):
        # Traces without a rank belong together only if they ran together.
        return _chains(traces, _extent) if counts[None] > 1 else [traces]
    chains = _chains(traces, _extent)
    ranks = [_ranks(chain) for chain in chains]
    no_rank_twice = sum(map(len, ranks)) == len(traces)
    if no_rank_twice and all(first & second for first, second in combinations(ranks, 2)):
        return chains
    # Clocks disagree, or runs were concurrent. A rank's own files are still in order.
    in_order = group_by(sorted(traces, key=_extent), lambda each: each.rank)
    by_rank = sorted(in_order.values(), key=len, reverse=True)
    windows = [[each] for each in by_rank[0]]
    strays: list[Traces] = []
    for files in by_rank[1:]:
        for index, each in enumerate(files):
            if len(files) == len(windows):
                windows[index].append(each)
            elif not _join_nearest(each, windows) and not _join_nearest(each, strays):
                strays.append([each])
    return windows + strays


def _numbered(window: Traces) -> Traces:
    taken = _ranks(window)
    free = (rank for rank in count() if rank not in taken)
    numbered = []
    for each in sorted(window, key=lambda each: each.path):
        if each.rank is None:
            rank = next(free)
            notes = [f"names no rank, and is taken as rank {rank}"] if len(window) > 1 else []
            each = replace(each, rank=rank, warnings=[*each.warnings, *notes])
        numbered.append(each)
    return sorted(numbered, key=lambda each: each.rank or 0)
