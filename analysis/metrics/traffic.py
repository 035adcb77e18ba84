"""Calls, bytes and bandwidth, by collective, operation and group."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from ...formats.analysis import CollectiveResult, GroupResult, OperationResult
from ..arrays import least_by, median, split_by, sum_by
from ..intervals import Floats, Ints
from .split import Split

MOST_COLLECTIVES = 500
SLOW_SHARE = 0.5  # A link or group is slow if its best is below this share of its equals' usual.
LEAST_TELLING_BYTES = 65_536  # Smaller messages measure latency, and mostly noise.
_ALL_BUT_OWN_PART = frozenset({"all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"})
Key = TypeVar("Key")


def bus_factor(operation: str, ranks: int) -> float:
    """Bus bandwidth over algorithm bandwidth, as nccl-tests defines them."""
    if operation == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return (ranks - 1) / ranks if operation in _ALL_BUT_OWN_PART else 1.0


def gbps(size: float, microseconds: float) -> float | None:
    return float(f"{size / microseconds / 1e3:.6g}") if size > 0 and microseconds > 0 else None


class TrafficTable:
    """Columns per collective, and their sums."""

    def __init__(self, split: Split) -> None:
        self.split = split
        self.all: Ints = np.arange(len(split.ranks), dtype=np.int64)
        self.operation: Ints = np.where(split.paired, -1, split.operation)
        self._wait = sum_by(split.collective, split.wait)
        # Not the mean duration: a sender or a root may leave while its data is still under way.
        self._comm = self._wait / split.ranks + split.transfer
        self.bus_size: Floats = np.zeros(len(self.all))
        for rows in split_by(self.all, self.operation, split.members):
            factor = bus_factor(split.operation_name(rows[0]), max(int(split.members[rows[0]]), 1))
            self.bus_size[rows] = split.size[rows] * factor
        unsure = np.array([each.in_doubt or each.size is None for each in split.calls.groups])
        self.bus_size[unsure[split.group]] = 0

    def timed(self, rows: Ints) -> Ints:
        """The collectives that tell a bandwidth: the matched ones, or failing that, all."""
        split = self.split
        rows = rows[(split.size[rows] > 0) & split.calls.finished[split.first[rows]]]
        matched = rows[split.ranks[rows] > 1]
        return matched[~split.untimed[matched]] if len(matched) else rows

    def _totals(self, rows: Ints) -> dict[str, Any]:
        split = self.split
        matched, timed = rows[split.ranks[rows] > 1], self.timed(rows)
        sizes, time = split.size[rows], split.transfer[timed].sum()
        wait = (self._wait[matched] / split.ranks[matched]).sum()
        return {
            "calls": len(rows),
            "matched": len(matched),
            "bytes": round(sizes[sizes >= 0].sum()) if (sizes >= 0).any() else None,
            "comm_us": round(float(self._comm[rows].sum()), 3),
            "transfer_us": round(float(split.transfer[matched].sum()), 3) if len(matched) else None,
            "wait_us": round(float(wait), 3) if len(matched) else None,
            "algorithm_gbps": gbps(split.size[timed].sum(), time),
            "bus_gbps": gbps(self.bus_size[timed].sum(), time),
        }

    def operations(self) -> list[OperationResult]:
        split = self.split
        results = [
            OperationResult(
                operation=split.operation_name(rows[0]),
                group=split.calls.groups[split.group[rows[0]]].name,
                **self._totals(rows),
            )
            for rows in split_by(self.all, split.group, self.operation)
        ]
        return sorted(results, key=lambda each: -each.comm_us)

    def groups(self, slow: dict[int, float]) -> list[GroupResult]:
        split, results = self.split, []
        for rows in split_by(self.all, split.group):
            code = int(split.group[rows[0]])
            group = split.calls.groups[code]
            caused = sum_by(split.calls.rank[split.last[rows]], self._wait[rows])
            results.append(
                GroupResult(
                    name=group.name,
                    description=group.description,
                    ranks=list(group.ranks),
                    size=group.size,
                    inferred=group.inferred,
                    late_rank=int(caused.argmax()) if caused.any() else None,
                    slow=code in slow,
                    **self._totals(rows),
                )
            )
        return results

    def costliest(self) -> list[CollectiveResult]:
        split, calls = self.split, self.split.calls
        longest = split.wait[least_by(split.collective, -split.wait)]
        rows, time = self.all[split.ranks > 1], np.where(split.untimed, 0, split.transfer)
        rows = rows[np.argsort(-(longest + split.transfer)[rows], kind="stable")[:MOST_COLLECTIVES]]
        return [
            CollectiveResult(
                operation=split.operation_name(row),
                group=calls.groups[split.group[row]].name,
                step=_known(split.step[row]),
                sequence=_known(calls.sequence[split.first[row]]),
                start_us=round(float(calls.start[split.first[row]]), 3),
                ranks=int(split.ranks[row]),
                bytes=_known(split.size[row]),
                transfer_us=round(float(split.transfer[row]), 3),
                wait_us=round(float(self._wait[row]), 3),
                longest_wait_us=round(float(longest[row]), 3),
                last_rank=int(calls.rank[split.last[row]]),
                algorithm_gbps=gbps(split.size[row], time[row]),
                bus_gbps=gbps(self.bus_size[row], time[row]),
            )
            for row in rows[np.argsort(calls.start[split.first[rows]], kind="stable")].tolist()
        ]

    def slow_groups(self) -> dict[int, float]:
        """The time lost by each group that is far slower than others at the same collectives."""
        split = self.split
        whole = (split.ranks == split.members) & (split.ranks > 1) & split.synchronous
        rows = self.all[whole & (split.size >= LEAST_TELLING_BYTES)]
        hosts = np.array([len(split.calls.hosts_of(group.ranks)) for group in split.calls.groups])
        kind = self.operation, split.size, split.members, hosts[split.group]
        return time_lost(
            {int(split.group[own[0]]): split.transfer[own] for own in split_by(like, split.group)}
            for like in split_by(rows, *kind)
        )


def time_lost(contests: Iterable[dict[Key, Floats]]) -> dict[Key, float]:
    """Each contest holds several tries of the same work by each. Sum what the always slow lost."""
    lost: dict[Key, float] = defaultdict(float)
    for tries in contests:
        if len(tries) > 1:
            usual = sorted(map(median, tries.values()))[(len(tries) - 1) // 2]
            for key, durations in tries.items():
                if len(durations) > 2 and durations.min() * SLOW_SHARE > usual:
                    lost[key] += float((durations - usual).sum())
    return lost


def _known(value: float) -> int | None:
    return round(value) if value >= 0 else None
