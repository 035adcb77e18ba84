"""A rank's calls. There can be a million, but most repeat an earlier one in all but their times."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

import msgspec
import numpy as np
from msgspec.structs import astuple, replace
from numpy.typing import DTypeLike, NDArray

from .arrays import least_by
from .intervals import Floats, Intervals, Ints

UNKNOWN = -1
ROW = np.dtype(
    [
        ("kind", "<i8"), ("start", "<f8"), ("end", "<f8"),
        ("issued", "<f8"), ("step", "<i8"), ("sequence", "<i8"),
    ]
)  # fmt: skip


class Transfer(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """One send or recv in a batch that ran as a single kernel."""

    operation: str
    peer: int | None
    bytes: int | None


class Call(msgspec.Struct, array_like=True, gc=False):
    """One collective, send or receive: the kernel's time on a GPU, the worker's on gloo."""

    # all_reduce, all_gather, reduce_scatter, all_to_all, broadcast, reduce, gather, scatter,
    # barrier, send, recv, send_recv (a batch of both), dispatch, combine, or unknown.
    operation: str
    start: float
    end: float
    issued: float | None = None  # When the host asked for it; None if that is not in the trace.
    step: int | None = None
    bytes: int | None = None  # nccl-tests' size: the whole buffer of a gather or scatter.
    group: str | None = None  # A key of `RankSummary.groups`, if the members are known.
    group_size: int | None = None
    sequence: int | None = None  # Equal on all ranks of the group. Never set on send or recv.
    # The other end of a send or recv, or the root: a global rank if the group's members are
    # known, and else a place in the group.
    peer: int | None = None
    backend: str = "nccl"  # nccl (RCCL too), gloo, symm_mem, expert_parallel, ...
    lane: str = ""  # The stream or worker thread: a hint at the group where that is unknown.
    split_bytes: tuple[int, ...] | None = None  # all_to_all: bytes sent to each group member.
    finished: bool = True  # False if the trace ended first: `end` is then not the real end.
    input_bytes: int | None = None  # This rank's input. Often known where `bytes` is not.
    transfers: tuple[Transfer, ...] = ()  # The parts of a send_recv.


class CallTable(Sequence[Call]):
    """`kinds` hold what repeats, and `rows` the rest. There None is NaN, or UNKNOWN."""

    def __init__(self, kinds: list[Call], rows: NDArray[np.void]) -> None:
        self.kinds, self.rows = kinds, rows

    @staticmethod
    def timed(kinds: list[Call], kind: Ints, start: Floats, end: Floats) -> CallTable:
        rows = np.full(len(kind), UNKNOWN, ROW)
        rows["kind"], rows["start"], rows["end"], rows["issued"] = kind, start, end, np.nan
        return CallTable(kinds, rows)

    @staticmethod
    def of(calls: Iterable[Call] = ()) -> CallTable:
        kinds: dict[tuple[Any, ...], int] = {}

        def row(call: Call) -> tuple[Any, ...]:
            kind = replace(call, start=0.0, end=0.0, issued=None, step=None, sequence=None)
            issued = np.nan if call.issued is None else call.issued
            numbers = number_or_unknown(call.step), number_or_unknown(call.sequence)
            place = kinds.setdefault(astuple(kind), len(kinds))
            return place, call.start, call.end, issued, *numbers

        rows = np.fromiter(map(row, calls), ROW)
        return CallTable([Call(*kind) for kind in kinds], rows)

    @staticmethod
    def joined(tables: Iterable[CallTable]) -> CallTable:
        filled = [table for table in tables if len(table)]
        if len(filled) < 2:
            return filled[0] if filled else CallTable.of()
        whole, at = CallTable([], np.concatenate([table.rows for table in filled])), 0
        for table in filled:
            whole.rows["kind"][at : at + len(table)] += len(whole.kinds)
            whole.kinds += table.kinds
            at += len(table)
        return whole

    def take(self, indices: Ints) -> CallTable:
        """Those rows, and only their kinds, in the order in which they first come."""
        rows, places = self.rows[indices], np.zeros(len(self.kinds), np.int64)
        used = rows["kind"][np.sort(least_by(rows["kind"], np.zeros(len(rows))))]
        places[used] = np.arange(len(used))
        rows["kind"] = places[rows["kind"]]
        return CallTable([self.kinds[kind] for kind in used.tolist()], rows)

    def column(self, value: Callable[[Call], object], dtype: DTypeLike) -> NDArray[Any]:
        """For each call, a value that depends only on its kind."""
        return np.array(list(map(value, self.kinds)), dtype).take(self.rows["kind"], axis=0)

    def codes(self, name: Callable[[Call], str]) -> tuple[Ints, list[str]]:
        """For each call, the place of its name among the distinct ones. And those."""
        seen: dict[str, int] = {}
        return self.column(lambda call: seen.setdefault(name(call), len(seen)), np.int64), [*seen]

    def extents(self) -> Intervals:
        """A row with the start and the end of each, as they are: neither sorted nor merged."""
        return np.column_stack((self.rows["start"], self.rows["end"]))

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> Call: ...
    @overload
    def __getitem__(self, index: slice) -> list[Call]: ...
    def __getitem__(self, index: int | slice) -> Call | list[Call]:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        kind, start, end, issued, step, sequence = self.rows[index].item()
        return replace(
            self.kinds[int(kind)],
            start=start,
            end=end,
            issued=issued if issued == issued else None,
            step=None if step == UNKNOWN else step,
            sequence=None if sequence == UNKNOWN else sequence,
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode((self.kinds, self.rows.tobytes()))

    @staticmethod
    def from_bytes(data: bytes) -> CallTable:
        kinds, rows = msgspec.msgpack.decode(data, type=tuple[list[Call], bytes])
        return CallTable(kinds, np.frombuffer(rows, ROW))


def number_or_unknown(value: int | None) -> int:
    """None, and what no trace could truthfully hold, become UNKNOWN."""
    return UNKNOWN if value is None or not 0 <= value < 2**62 else value
