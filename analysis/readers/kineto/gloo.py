"""Collectives on gloo: each worker's annotation, joined to the call that queued it.

No id links the two. Workers take calls from a queue but may start them out of order, and the
annotation of a call near the end of a trace can be missing. So an annotation is only ever paired
with a call of its own operation and size that came before it.
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from msgspec.structs import replace

from ....common.grouping import group_by
from ...summary import POINT_TO_POINT, Call
from .describe import describe
from .events import EventMark, Events
from .job import JobInfo
from .kernels import ToMicroseconds, enclosing, timed_marks
from .names import Role, operation_in

_WORKERS_PER_GROUP = 2
_LIST_REDUCE_SCATTER = "c10d::reduce_scatter_"


@dataclass(eq=False, slots=True)
class _Request:
    mark: int
    start: float
    end: float
    operation: str  # What gloo runs for it: a reduce_scatter is an all_reduce.
    elements: int | None
    blocks: bool
    has_parts: bool  # Whether gloo may run it as several annotations.


@dataclass(eq=False, slots=True)
class _Work:
    mark: int
    start: float
    end: float
    lane: str
    operation: str
    elements: int | None
    group: str | None
    sequence: int | None
    call: _Request | None = None


def gloo_collectives(events: Events, job: JobInfo, micros: ToMicroseconds) -> list[Call]:
    annotations, rows = events.rows(Role.GLOO), events.rows(Role.CALL)
    if not len(annotations):
        return []
    marks, lanes = events.marks, list(map(str, events.threads))
    call_facts = cache(lambda mark: _call_facts(marks[mark]))
    work_facts = cache(lambda i: (operation_in(marks[i].name), marks[i].arguments.elements()))
    calls = [_Request(i, start, end, *call_facts(i)) for i, start, end in timed_marks(rows, micros)]
    works = [
        _Work(*row, lanes[thread], *work_facts(row[0]), *job.recorded.get(key, (None, None)))
        for row, thread, key in zip(
            timed_marks(annotations, micros),
            annotations["thread"].tolist(),
            annotations["id"].tolist(),
            strict=True,
        )
    ]

    # Sends and receives, also those of a monitored barrier, start inside their call.
    inside = enclosing(rows, annotations["thread"], annotations["start"]).tolist()
    for work, index in zip(works, inside, strict=True):
        if work.operation in POINT_TO_POINT and index >= 0:
            work.call = calls[index]
    queued = [work for work in works if work.operation not in POINT_TO_POINT]
    nccl = events.rows(Role.NCCL)
    on_gpu = set(enclosing(rows, nccl["thread"], nccl["start"]).tolist())
    _pair([call for index, call in enumerate(calls) if index not in on_gpu], queued)

    @cache
    def describe_once(group: str | None, *indices: int) -> Call:
        return describe([marks[index] for index in indices], "gloo", job, group)

    def described(work: _Work) -> Call:
        return describe_once(work.group, work.mark, *([work.call.mark] if work.call else []))

    _infer_groups(queued, job, described)
    by_call = group_by(works, lambda work: work.call or work).values()
    return [_collective(parts, described(parts[0]), marks) for parts in by_call]


def _call_facts(mark: EventMark) -> tuple[str, int | None, bool, bool]:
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
    return operation, elements, blocks, has_parts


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


def _pair(calls: list[_Request], works: list[_Work]) -> None:
    # Sizes tell the calls of an operation apart only if both sides always have them.
    unsized = {each.operation for side in (calls, works) for each in side if each.elements is None}

    def kind(each: _Request | _Work) -> tuple[str, int | None]:
        return each.operation, None if each.operation in unsized else each.elements

    calls_by_kind = group_by(calls, kind)
    for key, alike in group_by(works, kind).items():
        _pair_alike(calls_by_kind[key], _in_recorded_order(alike))


def _in_recorded_order(works: list[_Work]) -> list[_Work]:
    """Keep each group's places in the list, but fill them by sequence number."""
    known = (work for work in works if work.sequence is not None)
    numbered = group_by(sorted(known, key=lambda w: -(w.sequence or 0)), lambda work: work.group)
    return [work if work.sequence is None else numbered[work.group].pop() for work in works]


def _pair_alike(calls: list[_Request], works: list[_Work]) -> None:
    """First come, first served; but pass over calls whose annotation is evidently missing."""
    starts = [call.start for call in calls]
    issued = [bisect_right(starts, work.start) for work in works]  # Calls made before each.
    # Find the latest call that a work can take and still leave one for each later work.
    latest, bound = [], len(calls)
    for count in reversed(issued):
        bound = min(bound, count) - 1
        latest.append(bound)
    latest.reverse()

    in_parts = sum(call.has_parts for call in calls)
    usual_parts = (len(works) - len(calls)) / max(in_parts, 1) + 1
    waiting, parts, idle_since = 0, 0, float("-inf")
    for work, count, last in zip(works, issued, latest, strict=True):
        previous = calls[waiting - 1] if waiting else None
        if (
            previous
            and previous.has_parts
            and (
                waiting >= count  # The next call has not been made.
                or (parts < round(usual_parts) and idle_since > calls[waiting].start)
            )
        ):
            work.call = previous
            parts += 1
        elif waiting < count:
            while waiting < last and _was_missed(calls, waiting, work, idle_since):
                waiting += 1
            work.call = calls[waiting]
            waiting, parts = waiting + 1, 1
        idle_since = max(idle_since, work.end)


def _was_missed(calls: list[_Request], waiting: int, work: _Work, idle_since: float) -> bool:
    """Whether `work`, which started after the next two calls, belongs to the later one."""
    call, following = calls[waiting : waiting + 2]
    ignored_for = following.start - max(call.start, idle_since)
    return call.blocks or ignored_for > max(1000.0, 10 * (work.start - following.start))


def _collective(parts: list[_Work], description: Call, marks: list[EventMark]) -> Call:
    first = parts[0]
    numbers = [part.sequence for part in parts if part.sequence is not None]
    return replace(
        description,
        start=first.start,
        end=max(part.end for part in parts),
        issued=first.call.start if first.call else None,
        sequence=None if description.operation in POINT_TO_POINT else min(numbers, default=None),
        lane=first.lane,
        finished=all(marks[part.mark].arguments.finished is not False for part in parts),
    )
