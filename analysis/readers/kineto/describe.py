"""Piece together what a collective was from the events that speak of it."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from ...call_table import Call, Transfer
from ...summary import POINT_TO_POINT
from .arguments import count, counts, label, size_in_bytes
from .events import EventMark
from .job import JobInfo
from .names import Role, operation_in

_PEER_IN_NAME = re.compile(r"nccl:(?:send|recv) \d+(?:->|<-)(\d{1,9})\Z", re.ASCII)
_OUTPUT_COMES_FIRST = {"all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"}
# The place of the peer or root among the inputs of a c10d operator.
_PEER_INPUT = {"send": 2, "recv": 2, "broadcast": 2, "reduce": 3, "gather": 3, "scatter": 3}
_SPLIT_INPUT = 4


def describe(
    marks: Sequence[EventMark], backend: str, job: JobInfo, group: str | None = None
) -> Call:
    """A collective without its times. Where `marks` disagree, the earlier one is believed."""
    operation = _operation(marks)
    elements_in, elements_out = _elements(marks, operation)
    dtype = next(filter(None, (mark.arguments.element_type() for mark in marks)), None)

    group = group or next(filter(None, (job.group_of(mark.arguments) for mark in marks)), None)
    size = next(filter(None, (count(mark.arguments.group_size) for mark in marks)), None)
    size = job.size_of(group) or size or _implied_size(operation, elements_in, elements_out)
    if group is None and len(groups := job.candidates(backend, size)) == 1:
        group = groups[0]
        size = job.size_of(group) or size

    whole = _whole_buffer(operation, elements_in, elements_out, size)
    return Call(
        operation,
        0.0,
        0.0,
        bytes=0 if operation == "barrier" else count(size_in_bytes(whole, dtype)),
        input_bytes=0 if operation == "barrier" else size_in_bytes(elements_in, dtype),
        group=group,
        group_size=size,
        peer=_peer(marks, operation, job.groups.get(group or "")),
        backend=backend,
        split_bytes=_split(marks, dtype, elements_in) if operation == "all_to_all" else None,
    )


def combine(kernel: Call, parts: Sequence[Call]) -> Call:
    """Describe a kernel that ran a batch of calls, as batch_isend_irecv's does."""
    if len(parts) == 1:
        return parts[0]
    operations = {part.operation for part in parts}
    if operations <= POINT_TO_POINT:
        transfers = tuple(Transfer(part.operation, part.peer, part.bytes) for part in parts)
        kernel = replace(parts[0], operation="send_recv", peer=None, transfers=transfers)
    elif len(operations) == 1:
        kernel = replace(parts[0], split_bytes=None)
    else:
        return kernel
    kernel.bytes = _total([part.bytes for part in parts])
    kernel.input_bytes = _total([part.input_bytes for part in parts])
    return kernel


def _total(sizes: list[int | None]) -> int | None:
    return None if None in sizes else count(sum(filter(None, sizes)))


def _operation(marks: Sequence[EventMark]) -> str:
    # The call knows best: gloo runs reduce_scatter, and NCCL a barrier, as an all_reduce.
    names = [mark.name for mark in marks if mark.role is Role.CALL]
    names += [label(mark.arguments.collective) or "" for mark in marks]
    names += [mark.name for mark in marks if mark.role in (Role.NCCL, Role.GLOO)]
    names += [mark.name for mark in marks if mark.role is Role.COLLECTIVE_KERNEL]
    return next((found for found in map(operation_in, names) if found != "unknown"), "unknown")


def _elements(marks: Sequence[EventMark], operation: str) -> tuple[int | None, int | None]:
    """The elements that this rank puts in, and those that it gets out."""
    ins = [count(mark.arguments.elements_in) for mark in marks]
    outs = [count(mark.arguments.elements_out) for mark in marks]
    for mark in marks:
        if mark.role is Role.CALL:
            output_first = operation in _OUTPUT_COMES_FIRST and mark.name.startswith("c10d::")
            ins.append(mark.arguments.elements(1 if output_first else 0))
            outs.append(mark.arguments.elements(0) if output_first else None)
    ins += [mark.arguments.elements() for mark in marks if mark.role in (Role.NCCL, Role.GLOO)]
    return _first_known(ins), _first_known(outs)


def _first_known(numbers: list[int | None]) -> int | None:
    return next((number for number in numbers if number is not None), None)


def _implied_size(operation: str, elements_in: int | None, elements_out: int | None) -> int | None:
    if not elements_in or not elements_out or operation not in ("all_gather", "reduce_scatter"):
        return None
    size, rest = divmod(max(elements_in, elements_out), min(elements_in, elements_out))
    return size if size > 1 and not rest else None


def _whole_buffer(
    operation: str, elements_in: int | None, elements_out: int | None, size: int | None
) -> int | None:
    if operation in ("all_gather", "gather"):
        share, whole = elements_in, elements_out
    elif operation in ("reduce_scatter", "scatter"):
        share, whole = elements_out, elements_in
    else:
        return elements_in
    if share is not None and size:
        return share * size
    return whole if whole != share else None


def _peer(
    marks: Sequence[EventMark], operation: str, members: tuple[int, ...] | None
) -> int | None:
    if operation not in _PEER_INPUT:
        return None
    places = []
    for mark in marks:
        stated = mark.arguments.destination if operation == "send" else mark.arguments.source
        if (peer := count(stated)) is not None:
            return peer
        if match := _PEER_IN_NAME.match(mark.name):
            places.append(count(match[1]))
        elif mark.name.startswith("c10d::") and "any_source" not in mark.name:
            places.append(count(mark.arguments.value(_PEER_INPUT[operation])))
    if (place := _first_known(places)) is None or members is None:
        return place
    return members[place] if place < len(members) else None


def _split(
    marks: Sequence[EventMark], dtype: str | None, total: int | None
) -> tuple[int, ...] | None:
    """The bytes for each member of an uneven all_to_all. Splits count rows, not elements."""
    splits = [counts(mark.arguments.split) for mark in marks]
    splits += [counts(m.arguments.value(_SPLIT_INPUT)) for m in marks if m.role is Role.CALL]
    rows = next(filter(None, splits), None)
    size = size_in_bytes(total, dtype)
    if not rows or not sum(rows) or size is None:
        return None
    return tuple(size * share // sum(rows) for share in rows)
