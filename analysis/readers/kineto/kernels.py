"""Collectives on a GPU: each kernel, joined through its launch to the calls around that."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ...arrays import labels, least_by
from ...call_table import UNKNOWN, Call, CallTable
from ...intervals import Floats
from ...summary import POINT_TO_POINT
from .describe import combine, describe
from .events import Events, Rows
from .job import JobInfo
from .names import Role, kernel_backend

Indices = NDArray[np.intp]
ToMicroseconds = Callable[[Floats], Floats]

_AROUND_A_LAUNCH = (Role.PARAMETERS, Role.NCCL, Role.CALL)


def launches_of(kernels: Rows, launches: Rows) -> Indices:
    """The index of each kernel's launch, or -1."""
    if not len(launches):
        return np.full(len(kernels), -1)
    order = np.argsort(launches["id"], kind="stable")
    found = order[launches["id"][order].searchsorted(kernels["id"]).clip(max=len(order) - 1)]
    return np.where((launches["id"][found] == kernels["id"]) & (kernels["id"] >= 0), found, -1)


def lacks_launches(events: Events) -> bool:
    """Whether a collective has no launch though it was launched after the trace began."""
    kernels, launches = events.rows(Role.COLLECTIVE_KERNEL), events.rows(Role.LAUNCH)
    unlinked = kernels["id"][launches_of(kernels, launches) < 0]
    return bool(len(launches) and (unlinked > launches["id"].min()).any())


def enclosing(outer: Rows, threads: NDArray[np.int32], times: Floats) -> Indices:
    """For each time, the innermost row of `outer` around it on the same thread, or -1."""
    found = np.full(len(times), -1)
    for thread in set(threads.tolist()):
        own, asked = (outer["thread"] == thread).nonzero()[0], (threads == thread).nonzero()[0]
        if not len(own):
            continue
        ends, when = outer["end"][own], times[asked]
        latest = outer["start"][own].searchsorted(when, "right") - 1
        # If the latest to start has ended, the one that reaches furthest may not have.
        reaches = np.where(ends == np.maximum.accumulate(ends), np.arange(len(own)), 0)
        best = np.where(ends[latest] >= when, latest, np.maximum.accumulate(reaches)[latest])
        found[asked] = np.where((latest >= 0) & (ends[best] >= when), own[best], -1)
    return found


def kernel_collectives(events: Events, job: JobInfo, micros: ToMicroseconds) -> CallTable:
    """One collective for each communication kernel, in the order of their starts."""
    kernels, launches = events.rows(Role.COLLECTIVE_KERNEL), events.rows(Role.LAUNCH)
    if not len(kernels):
        return CallTable.of()
    launch = launches_of(kernels, launches)
    linked = launch >= 0
    threads, launched = _take(launches, "thread", launch), _take(launches, "start", launch)

    marks, sequence = [kernels["mark"]], kernels["seq"]
    hosts = {role: events.rows(role) for role in _AROUND_A_LAUNCH}
    around = {role: enclosing(rows, threads, launched) for role, rows in hosts.items()}
    marks += [_take(hosts[role], "mark", found) for role, found in around.items()]
    from_host = _take(hosts[Role.PARAMETERS], "seq", around[Role.PARAMETERS])
    sequence = np.where(sequence >= 0, sequence, from_host)

    @cache
    def described(backend: str | None, *indices: int) -> Call:
        own = [events.marks[index] for index in indices if index >= 0]
        return describe(own, backend or kernel_backend(own[0].name) or "nccl", job)

    lanes = [str(thread).removeprefix("stream ") for thread in events.threads]
    kind = labels(*marks, kernels["thread"])
    first = least_by(kind, kernels["start"])
    kinds = [Call("unknown", 0.0, 0.0)] * len(first)
    for row in np.sort(first).tolist():  # An earlier kernel can tell of a later one's group.
        own = described(None, *(int(column[row]) for column in marks))
        kinds[kind[row]] = replace(own, lane=lanes[kernels["thread"][row]])
    unknown = np.array([each.operation == "unknown" for each in kinds])[kind] & linked

    @cache
    def together(own: int, batch: tuple[tuple[int, ...], ...]) -> int:
        parts = [described("nccl", *indices) for indices in batch]
        if not (parts := [part for part in parts if part.operation != "unknown"]):
            return own
        kinds.append(replace(combine(kinds[own], parts), lane=kinds[own].lane))
        return len(kinds) - 1

    wanted = unknown.nonzero()[0].tolist()
    for row, batch in _batches(wanted, hosts, around, threads, launched).items():
        kind[row] = together(int(kind[row]), tuple(batch))

    calls = CallTable.timed(kinds, kind, micros(kernels["start"]), micros(kernels["end"]))
    calls.rows["issued"][linked] = micros(launched[linked])
    # NCCL counts sends and receives apart, and not alike on the two ends.
    paired = calls.column(lambda call: call.operation in POINT_TO_POINT, bool)
    calls.rows["sequence"] = np.where(paired, UNKNOWN, sequence)
    return calls


def _batches(
    wanted: list[int],
    hosts: dict[Role, Rows],
    around: dict[Role, Indices],
    threads: NDArray[np.int64],
    launched: Floats,
) -> dict[int, list[tuple[int, ...]]]:
    """For kernels launched outside any call, the marks of the calls that they ran together.

    Those are the calls on the same thread since its last launch, which launched nothing.
    """
    wanted = [index for index in wanted if around[Role.CALL][index] < 0]
    calls = hosts[Role.CALL]
    if not wanted or not len(calls):
        return {}
    inner = []
    for role in (Role.PARAMETERS, Role.NCCL):
        rows = hosts[role]
        call = enclosing(calls, rows["thread"], rows["start"])
        marks = np.full(len(calls), -1)
        marks[call[call >= 0][::-1]] = rows["mark"][call >= 0][::-1]  # The first is written last.
        inner.append(marks)
    described = np.column_stack((*inner, calls["mark"]))

    batches: dict[int, list[tuple[int, ...]]] = {}
    for thread in {int(threads[index]) for index in wanted}:
        own = (calls["thread"] == thread).nonzero()[0]
        starts, launches = calls["start"][own], np.sort(launched[threads == thread])
        for index in wanted:
            if threads[index] == thread:
                earlier = launches.searchsorted(launched[index])
                first = starts.searchsorted(launches[earlier - 1], "right") if earlier else 0
                batch = own[first : starts.searchsorted(launched[index])]
                batches[index] = list(map(tuple, described[batch].tolist()))
    return batches


def _take(rows: Rows, column: str, indices: Indices) -> NDArray[Any]:
    """A column's values at `indices`, and -1 at an index of -1."""
    return np.append(rows[column], -1)[indices]
