"""Reduce one rank's recording to a RankSummary."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any, Literal

import numpy as np

from ....common.grouping import group_by
from ...call_table import Call, CallTable, Transfer
from ...intervals import Floats, Intervals, intersect, join, length, no_intervals, subtract, union
from ...summary import (
    POINT_TO_POINT,
    MeasuredTraffic,
    NamedSpan,
    RankSummary,
    StepSpan,
)
from ..kineto.events import Events, TraceEvent
from ..kineto.host import phase_times, read_steps
from ..kineto.names import operation_in
from ..kineto.timeline import Longest
from .recording import CALL_NAME, HcclCall, NamedTimes, Recording, StepTotals

ONLY_TOTALS = (
    "the profile has compute only as a total for each step, so the timeline leaves it out, and "
    "any overlap is shared evenly among the calls"
)
_SAMPLE = re.compile(r"-(top\d*|middle|bottom\d*)\Z|^Total")
_BITS = re.compile(r"(?:U?INT|B?FP|BF|HIF)(\d{1,3})", re.ASCII)
# For these HCCL's count is this rank's input. For reduce_scatter it is the output.
_COUNTS_INPUT = {"all_reduce", "all_gather", "broadcast", "reduce", "send", "recv"}


def summary_of(path: str, recording: Recording) -> RankSummary:
    found = _distinct_calls(recording)
    tasks = recording.computing if recording.computing.names else recording.kernels
    starts = [min(each.starts) for each in (tasks, recording.host) if each.names]
    origin = min(starts + [call.start for call in found[:1]])
    # A step of which only the length is known can begin before all that has a time.
    for number, own in group_by(() if tasks.names else found, lambda call: call.step).items():
        if totals := recording.totals.get(number):
            origin = min(origin, max(call.end for call in own) - round(1000 * totals.duration))
    origin -= origin % 1000

    host = Events()
    host.reference_us = 0
    host.add(
        [TraceEvent("cpu_op", n, 0, s, e - s) for n, s, e in _rows(recording.host, origin)], []
    )
    steps, _, _ = read_steps(host, lambda times: times / 1000)
    names, sizes = _group_names(recording), _group_sizes(recording)
    calls = [_call(each, origin, recording, names, sizes) for each in found]
    steps = sorted(steps or _device_steps(recording, calls, origin), key=lambda step: step.start)
    _number_steps(calls, steps)

    table, notes = CallTable.of(calls), list(recording.notes)
    source: Literal["kernels", "totals"] | None = "kernels" if tasks.names else None
    compute = union(*_micros(tasks, origin))
    if source is None and recording.totals and calls:
        source, compute = "totals", _spread(recording.totals, steps, table)
        notes.append(ONLY_TOTALS)
    if not recording.least_world_size and not sizes and calls:
        notes.append("the profile does not say how many ranks the job has: some may be missing")
    ends = [each.end for each in steps] + [each.end for each in calls] + compute[-1:, 1].tolist()
    return RankSummary(
        path=path,
        rank=recording.rank,
        least_world_size=max([recording.least_world_size, *sizes.values()]),
        host=recording.host_name,
        backend="hccl",
        device="npu",
        origin_ns=origin,
        file_origin_us=origin / 1000,
        duration=max(ends, default=0.0),
        groups={names[key]: ranks for key, (_, ranks) in recording.groups.items()},
        group_descriptions={names[key]: role for key, (role, _) in recording.groups.items()},
        group_aliases=names,
        steps=steps,
        collectives=table,
        compute=compute,
        compute_source=source,
        phases={name: times / 1000 for name, times in phase_times(host).items()},
        spans=_spans(recording.kernels, origin, host),
        traffic=_traffic(recording, names),
        warnings=notes,
    )


def chrome_events(recording: Recording) -> Iterator[list[dict[str, Any]]]:
    """For a profile without a timeline of its own."""
    layers = {"Host": _rows(recording.host, 0), "Ascend Hardware": _rows(recording.kernels, 0)}
    for group, calls in group_by(_distinct_calls(recording), lambda call: call.group).items():
        layers[f"HCCL {group}"] = iter([(c.name, c.start / 1e3, c.end / 1e3) for c in calls])
    for layer, rows in layers.items():
        common = {"ph": "X", "pid": layer.partition(" ")[0], "tid": layer}
        while batch := list(islice(rows, 4096)):
            yield [{**common, "name": name, "ts": ts, "dur": end - ts} for name, ts, end in batch]


def _micros(events: NamedTimes, origin: int) -> tuple[Floats, Floats]:
    starts, ends = (np.array(each, np.int64) - origin for each in (events.starts, events.ends))
    return starts / 1000, ends / 1000


def _rows(events: NamedTimes, origin: int) -> Iterator[tuple[str, float, float]]:
    return zip(events.names, *(each.tolist() for each in _micros(events, origin)), strict=True)


def _distinct_calls(recording: Recording) -> list[HcclCall]:
    """Each call once, by start: with the times of the best file, and what the others add."""
    known: dict[str, list[HcclCall]] = {}
    for calls in recording.calls:
        is_first = not known
        for key, alike in group_by(sorted(calls, key=lambda call: call.start), _identity).items():
            # A call has a row for each layer or stream that it ran on.
            distinct = alike[:1]
            for call in alike[1:]:
                if call.start < distinct[-1].end or call.start == distinct[-1].start:
                    _fill(distinct[-1], call)
                else:
                    distinct.append(call)
            if key not in known and (is_first or CALL_NAME.fullmatch(key)):
                known[key] = distinct
            elif len(known.get(key, ())) == len(distinct):
                for call, other in zip(known[key], distinct, strict=True):
                    _fill(call, other)
    return sorted((call for alike in known.values() for call in alike), key=lambda call: call.start)


def _identity(call: HcclCall) -> str:
    found = CALL_NAME.search(call.name)
    return found[0] if found else call.name


def _fill(call: HcclCall, other: HcclCall) -> None:
    for field in ("group", "step", "elements", "dtype"):
        if getattr(call, field) is None:
            setattr(call, field, getattr(other, field))


def _group_names(recording: Recording) -> dict[str, str]:
    """By id, and by the three digits of it that a call's name has, where those are enough."""
    ids = {call.group for calls in recording.calls for call in calls if call.group}
    names = {key: key for key in ids}
    names |= {key: f"{role}_{key[-3:]}" for key, (role, _) in recording.groups.items()}
    for ending, keys in group_by(list(names), lambda key: key[-3:]).items():
        if len(keys) == 1:
            names[ending] = names[keys[0]]
        elif len({names[key] for key in keys}) < len(keys):
            names |= {key: key for key in keys}
    return names


def _group_sizes(recording: Recording) -> dict[str, int]:
    """The matrix names places in a group, so the group has at least as many."""
    sizes: dict[str, int] = defaultdict(int)
    for cell in recording.matrix:
        if max(cell.source, cell.target) < 1 << 20:  # HCCL has 2^32 - 1 for no rank.
            sizes[cell.group] = max(sizes[cell.group], cell.source + 1, cell.target + 1)
    return sizes


def _call(
    found: HcclCall, origin: int, recording: Recording, names: dict[str, str], sizes: dict[str, int]
) -> Call:
    name = _identity(found).rpartition("/")[2].lower()
    operation = "send_recv" if "sendrecv" in name else operation_in(name.replace("receive", "recv"))
    numbers = CALL_NAME.search(found.name)
    key = found.group or (numbers[1].zfill(3) if numbers else "")
    members = recording.groups[key][1] if key in recording.groups else ()
    call = Call(operation, (found.start - origin) / 1000, (found.end - origin) / 1000)
    call.backend, call.step, call.lane = "hccl", found.step, key
    call.group, call.group_size = names.get(key, key or None), len(members) or sizes.get(key)

    bits = _BITS.match(found.dtype or "")
    size = found.elements * int(bits[1]) // 8 if bits and found.elements else None
    if operation in _COUNTS_INPUT:
        call.input_bytes = size
        call.bytes = None if operation == "all_gather" else size
    elif operation == "reduce_scatter" and size and members:
        call.bytes = call.input_bytes = size * len(members)
    if operation not in POINT_TO_POINT:
        call.sequence = int(numbers[2]) + (int(numbers[3] or 1) - 1 << 30) if numbers else None
    elif len(members) == 2 and recording.rank in members:
        peer = members[members[0] == recording.rank]
        if operation == "send_recv":  # The profile does not say which way a batch's messages go.
            call.transfers = Transfer("send", peer, None), Transfer("recv", peer, None)
        else:
            call.peer = peer
    return call


def _device_steps(recording: Recording, calls: list[Call], origin: int) -> list[StepSpan]:
    """Without the host's markers, a step is the device's work for it."""
    if recording.device_steps:
        steps = recording.device_steps.items()
        return [
            StepSpan(n, (low - origin) / 1000, (high - origin) / 1000) for n, (low, high) in steps
        ]
    spans: list[StepSpan] = []
    for number, own in group_by(calls, lambda call: call.step).items():
        if number is not None:
            start, end = own[0].start, max(call.end for call in own)
            if totals := recording.totals.get(number):
                start = min(start, max(end - totals.duration, spans[-1].end if spans else 0.0))
            spans.append(StepSpan(number, start, end))
    return spans


def _number_steps(calls: list[Call], steps: list[StepSpan]) -> None:
    starts = [step.start for step in steps]
    for call in calls:
        if call.step is None and (index := bisect_right(starts, call.start)):
            call.step = steps[index - 1].number


def _spread(
    totals: dict[int | None, StepTotals], steps: list[StepSpan], calls: CallTable
) -> Intervals:
    """Intervals of the right total length beside each step's calls, and between them."""
    communication = union(*calls.extents().T)
    bounds = {step.number: (step.start, step.end) for step in steps if step.number in totals}
    last, parts = float(communication[-1, 1]) if len(communication) else 0.0, [no_intervals()]
    for number, own in totals.items():
        if bounds and number not in bounds:
            continue
        whole = np.array([(last - own.duration, last) if not bounds else bounds[number or 0]])
        beside, between = intersect(whole, communication), subtract(whole, communication)
        for room, time in ((beside, own.overlapped), (between, own.computing - own.overlapped)):
            share = min(time / length(room), 1.0) if len(room) else 0.0
            parts.append(union(room[:, 0], room[:, 0] + share * (room[:, 1] - room[:, 0])))
    return join(*parts)


def _spans(kernels: NamedTimes, origin: int, host: Events) -> list[NamedSpan]:
    longest = Longest()
    starts, ends = _micros(kernels, origin)
    longest.add(starts * 1000, ends * 1000, np.arange(len(starts)), kernels.names.__getitem__)
    spans = [
        NamedSpan("compute" if kept is longest else "host", name, start / 1000, end / 1000)
        for kept in (longest, *host.longest.values())
        for names, starts, ends in [kept.events()]
        for name, start, end in zip(names, starts.tolist(), ends.tolist(), strict=True)
    ]
    return sorted(spans, key=lambda span: (span.start, -span.end))


def _traffic(recording: Recording, names: dict[str, str]) -> list[MeasuredTraffic]:
    """The matrix has sums by operation beside samples of them, or else each call on its own."""
    cells = [cell for cell in recording.matrix if not _SAMPLE.search(cell.operation)]
    return [
        MeasuredTraffic(
            names.get(group, group),
            source,
            target,
            transport,
            round(sum(cell.megabytes for cell in own) * 1e6),
            sum(cell.milliseconds for cell in own) * 1000,
        )
        for (group, source, target, transport), own in group_by(
            cells, lambda cell: (cell.group, cell.source, cell.target, cell.transport)
        ).items()
    ]
