"""Collectives on gloo: each worker's annotation, joined to the call that queued it.

No id links the two. Workers take calls from a queue but may start them out of order, and the
annotation of a call near the end of a trace can be missing. So an annotation is only ever paired
with a call of its own operation and size that came before it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ...arrays import labels, least_by, split_by, sum_by
from ...call_table import UNKNOWN, Call, CallTable, number_or_unknown
from ...intervals import Ints
from ...summary import POINT_TO_POINT
from .describe import describe
from .events import EventMark, Events, Rows
from .job import JobInfo
from .kernels import ToMicroseconds, enclosing
from .names import Role, operation_in

_WORKERS_PER_GROUP = 2
_LIST_REDUCE_SCATTER = "c10d::reduce_scatter_"


class _Facts(NamedTuple):
    operation: str  # What gloo runs: a reduce_scatter is an all_reduce.
    elements: int | None
    blocks: bool = False
    has_parts: bool = False  # Whether gloo may run the call as several annotations.


class _Requests(NamedTuple):
    """The calls of one operation and size, as columns."""

    start: Sequence[float]
    blocks: Sequence[int]
    has_parts: Sequence[int]


@dataclass
class _Work:
    """Stands for all annotations that are alike, and whose calls are."""

    marks: tuple[int, ...]
    lane: str
    group: str | None
    is_queued: bool


def gloo_collectives(events: Events, job: JobInfo, micros: ToMicroseconds) -> CallTable:
    works, calls = events.rows(Role.GLOO), events.rows(Role.CALL)
    if not len(works):
        return CallTable.of()
    marks, lanes = events.marks, list(map(str, events.threads))
    groups, group, sequence = _recorded(works, job)
    direct = events.column(works, lambda mark: operation_in(mark.name) in POINT_TO_POINT, bool)
    # Sends and receives, also those of a monitored barrier, start inside their call.
    call = np.full(len(works), UNKNOWN)
    call[direct] = enclosing(calls, works["thread"][direct], works["start"][direct])
    for requests, own in _alike(events, np.flatnonzero(~direct)):
        own = _in_recorded_order(own, group, sequence)
        found = _pair(events, calls[requests], works[own], micros)
        call[own] = np.append(requests, UNKNOWN)[found]

    call_mark = np.append(calls["mark"], UNKNOWN)[call]
    kind = labels(works["mark"], call_mark, works["thread"], group)
    last = least_by(kind, -works["start"])
    samples = [
        _Work(
            tuple(int(each) for each in (works["mark"][row], call_mark[row]) if each >= 0),
            lanes[works["thread"][row]],
            groups[group[row]],
            not direct[row],
        )
        for row in last.tolist()
    ]

    @cache
    def describe_once(group: str | None, indices: tuple[int, ...]) -> Call:
        return describe([marks[index] for index in indices], "gloo", job, group)

    def described(work: _Work) -> Call:
        return describe_once(work.group, work.marks)

    in_order = [samples[at] for at in np.argsort(last).tolist()]
    _infer_groups([work for work in in_order if work.is_queued], job, described)
    kinds = [
        replace(described(work), lane=work.lane, finished=finished)
        for work in samples
        for finished in (True, False)
    ]

    # The annotations of one call are one collective.
    whole = labels(np.where(call >= 0, call, len(calls) + np.arange(len(works))))
    first = least_by(whole, works["start"])
    cut_short = events.column(works, lambda mark: mark.arguments.finished is False, np.int64)
    table = CallTable.timed(
        kinds,
        2 * kind[first] + (sum_by(whole, cut_short) > 0),
        micros(works["start"][first]),
        micros(works["end"][least_by(whole, -works["end"])]),
    )
    table.rows["issued"] = micros(np.append(calls["start"], np.nan)[call[first]])
    sequence[direct] = UNKNOWN
    table.rows["sequence"] = sequence[least_by(whole, np.where(sequence < 0, np.inf, sequence))]
    return table


def _recorded(works: Rows, job: JobInfo) -> tuple[list[str | None], Ints, Ints]:
    """What our own profiler noted: the groups, and each annotation's group and sequence number."""
    groups: dict[str | None, int] = {None: 0}
    group, sequence = np.zeros(len(works), np.int64), np.full(len(works), UNKNOWN)
    for row, key in enumerate(works["id"].tolist() if job.recorded else ()):
        name, number = job.recorded.get(key, (None, None))
        group[row], sequence[row] = groups.setdefault(name, len(groups)), number_or_unknown(number)
    return list(groups), group, sequence


def _call_facts(mark: EventMark) -> _Facts:
    operation, arguments = operation_in(mark.name), mark.arguments
    elements = arguments.elements(0)
    if operation in ("all_gather", "gather", "all_to_all", "reduce_scatter"):
        elements = elements if mark.name == _LIST_REDUCE_SCATTER else arguments.elements(1)
    has_parts = False
    if operation == "reduce_scatter":  # One all_reduce for each tensor.
        inputs: object = [*arguments.shapes(), [], []][1]
        several = "coalesced" in mark.name and (not isinstance(inputs, list) or len(inputs) != 1)
        operation, has_parts = "all_reduce", several or mark.name == _LIST_REDUCE_SCATTER
        elements = None if several else elements
    elif operation in ("barrier", "scatter"):
        operation, elements = ("none" if "monitored" in mark.name else operation), None
    blocks = isinstance(arguments.values, list) and "False" in arguments.values  # async_op=False
    return _Facts(operation, elements, blocks, has_parts)


def _infer_groups(works: list[_Work], job: JobInfo, described: Callable[[_Work], Call]) -> None:
    """Each group has workers of its own, and those of a newer group have higher thread ids."""
    known = {work.lane: group for work in works if (group := described(work).group)}
    known.update((work.lane, work.group) for work in works if work.group)
    lanes = sorted({work.lane for work in works}, key=lambda lane: (len(lane), lane))
    seats = [group for group in job.candidates("gloo") for _ in range(_WORKERS_PER_GROUP)]

    def first_fit(lanes: list[str], seats: list[str]) -> dict[str, str | None]:
        free = iter(seats)
        return {lane: next((g for g in free if known.get(lane, g) == g), None) for lane in lanes}

    earliest, latest = first_fit(lanes, seats), first_fit(lanes[::-1], seats[::-1])
    fits = None not in earliest.values()
    for work in works:
        certain = fits and earliest[work.lane] == latest[work.lane]
        work.group = work.group or (earliest[work.lane] if certain else known.get(work.lane))


def _work_facts(mark: EventMark) -> _Facts:
    return _Facts(operation_in(mark.name), mark.arguments.elements())


def _alike(events: Events, queued: Ints) -> list[tuple[Ints, Ints]]:
    """For each operation and size, the places of its calls and of its annotations."""
    works, calls, nccl = map(events.rows, (Role.GLOO, Role.CALL, Role.NCCL))
    on_host = np.ones(len(calls) + 1, bool)
    on_host[enclosing(calls, nccl["thread"], nccl["start"])] = False
    asked = np.flatnonzero(on_host[:-1])
    facts = {
        mark: facts_of(events.marks[mark])
        for marks, facts_of in ((calls["mark"][asked], _call_facts), (works["mark"], _work_facts))
        for mark in np.flatnonzero(np.bincount(marks)).tolist()
    }
    # Sizes tell the calls of an operation apart only if both sides always have them.
    unsized = {each.operation for each in facts.values() if each.elements is None}
    kinds: dict[tuple[str, int | None], int] = {}
    kind = np.zeros(len(events.marks), np.int64)
    for mark, (operation, elements, *_) in facts.items():
        key = operation, None if operation in unsized else elements
        kind[mark] = kinds.setdefault(key, len(kinds))
    of_call, of_work = kind[calls["mark"]], kind[works["mark"]]
    requests = {of_call[rows[0]]: rows for rows in split_by(asked, of_call)}
    return [(requests.get(of_work[own[0]], asked[:0]), own) for own in split_by(queued, of_work)]


def _in_recorded_order(works: Ints, group: Ints, sequence: Ints) -> Ints:
    """Keep each group's places in the list, but fill them by sequence number."""
    ordered, numbers = works.copy(), sequence[works]
    for places in split_by(np.flatnonzero(numbers >= 0), group[works]):
        ordered[places] = works[places[np.argsort(numbers[places], kind="stable")]]
    return ordered


def _pair(events: Events, requests: Rows, works: Rows, micros: ToMicroseconds) -> Ints:
    """Each work's call, or UNKNOWN.

    First come, first served; but pass over calls whose annotation is evidently missing.
    """
    asked, starts = micros(requests["start"]), micros(works["start"])
    in_parts = events.column(requests, lambda mark: _call_facts(mark).has_parts, bool)
    blocks = events.column(requests, lambda mark: _call_facts(mark).blocks, bool)
    calls = _Requests(_items(asked), _items(blocks), _items(in_parts))
    issued, place = np.searchsorted(asked, starts, "right"), np.arange(len(works))
    # Find the latest call that a work can take and still leave one for each later work.
    latest = np.minimum.accumulate((issued - place)[::-1])[::-1] + place - 1

    usual_parts = round((len(works) - len(requests)) / max(int(in_parts.sum()), 1) + 1)
    found, waiting, parts, idle_since = np.full(len(works), UNKNOWN), 0, 0, float("-inf")
    columns = map(_items, (starts, micros(works["end"]), issued, latest))
    for row, (start, end, count, last) in enumerate(zip(*columns, strict=True)):
        if (
            waiting
            and calls.has_parts[waiting - 1]
            and (
                waiting >= count  # The next call has not been made.
                or (parts < usual_parts and idle_since > calls.start[waiting])
            )
        ):
            found[row], parts = waiting - 1, parts + 1
        elif waiting < count:
            while waiting < last and _was_missed(calls, waiting, start, idle_since):
                waiting += 1
            found[row], waiting, parts = waiting, waiting + 1, 1
        idle_since = max(idle_since, end)
    return found


def _items(column: NDArray[Any]) -> Sequence[Any]:
    """As quick to index as a list, without an object for each item."""
    return column.data


def _was_missed(calls: _Requests, waiting: int, start: float, idle_since: float) -> bool:
    """Whether a work that started after the next two calls belongs to the later one."""
    following = calls.start[waiting + 1]
    ignored_for = following - max(calls.start[waiting], idle_since)
    return bool(calls.blocks[waiting]) or ignored_for > max(1000.0, 10 * (start - following))
