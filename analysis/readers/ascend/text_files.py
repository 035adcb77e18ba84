"""The export type `text`: JSON and CSV files. Each function adds one file to the recording."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from operator import itemgetter
from typing import Any

import msgspec

from ....common.errors import InputError
from ..kineto.arguments import count, label, mapping
from ..kineto.names import STEP_NAME, Role, role_of
from ..kineto.repair import DECODE_ERRORS
from ..kineto.stream import TraceStream
from ..source import ChunkFile, read_text
from .recording import (
    CALL_NAME,
    HcclCall,
    MatrixCell,
    Recording,
    StepTotals,
    nanoseconds,
    step_number,
)

LARGEST_JSON_BYTES = 1 << 30  # The timeline is read in a stream, and has no such limit.
_COMMUNICATION_CORES = ("COMMUNICATION", "HCCL")


class _CallTimes(msgspec.Struct):
    start: float | None = msgspec.field(default=None, name="Start Timestamp(us)")
    milliseconds: float = msgspec.field(default=0.0, name="Elapse Time(ms)")


class _CallEntry(msgspec.Struct):
    times: _CallTimes = msgspec.field(name="Communication Time Info")


class _MatrixEntry(msgspec.Struct):
    megabytes: float = msgspec.field(name="Transit Size(MB)")
    milliseconds: float = msgspec.field(name="Transit Time(ms)")
    transport: str = msgspec.field(default="", name="Transport Type")


class _TimelineEvent(msgspec.Struct, gc=False):
    name: str = ""
    cat: str | None = None
    ts: str | float = ""
    dur: str | float | None = None  # Only complete events have one.
    args: msgspec.Raw = msgspec.Raw(b"{}")


def add_info(recording: Recording, path: str) -> None:
    recording.name_rank(mapping(_decode(path, Any)).get("rank_id"))


def add_metadata(recording: Recording, path: str) -> None:
    recording.add_metadata(_decode(path, Any))


def add_communication(recording: Recording, path: str) -> None:
    calls = []
    for step, name, group, entry in _entries(path, _CallEntry):
        if entry.times.start is not None:  # The sums have no start.
            start, length = map(nanoseconds, (entry.times.start, entry.times.milliseconds * 1000))
            calls.append(HcclCall(name, start, start + length, group or None, step_number(step)))
    recording.calls.append(calls)


def add_matrix(recording: Recording, path: str) -> None:
    recording.matrix = [
        MatrixCell(
            name,
            group,
            int(ends.partition("-")[0]),
            int(ends.partition("-")[2]),
            cell.transport,
            cell.megabytes,
            cell.milliseconds,
        )
        for _, name, group, cells in _entries(path, dict[str, _MatrixEntry])
        for ends, cell in cells.items()
    ]


def add_step_totals(recording: Recording, path: str) -> None:
    columns = ("Computing", "Overlapped", "Communication(Not Overlapped)", "Free")
    rows, totals = list(_rows(path, columns, "Step")), {}
    for *times, step in rows:
        if (number := step_number(step)) is None and len(rows) > 1:
            raise ValueError(f"the step {step!r} is not a number")
        computing, overlapped, exposed, free = (nanoseconds(time) / 1000 for time in times)
        totals[number] = StepTotals(computing, overlapped, computing + exposed + free)
    recording.totals |= totals


def add_kernels(recording: Recording, path: str) -> None:
    steps = recording.device_steps
    number_of = lru_cache(step_number)
    columns = ("Name", "Accelerator Core", "Start Time(us)", "Duration(us)")
    recording.calls.append(calls := list[HcclCall]())
    for name, core, began, lasted, step in _rows(path, columns, "Step Id", "Step ID"):
        start, number = nanoseconds(began), number_of(step)
        end = start + nanoseconds(lasted)
        if number is not None:
            first, last = steps.get(number, (start, end))
            steps[number] = min(first, start), max(last, end)
        if name.endswith("AicpuKernel"):  # It only drives a call that has a row of its own.
            continue
        if core in _COMMUNICATION_CORES or CALL_NAME.search(name):
            calls.append(HcclCall(name, start, end, step=number))
        else:
            recording.kernels.add(name, start, end)


def add_timeline(recording: Recording, path: str) -> None:
    """Events are told by their names, since the names of their layers may come last."""
    recording.calls.append(calls := list[HcclCall]())
    decode = msgspec.json.Decoder(list[_TimelineEvent]).decode
    with closing(TraceStream(path)) as stream:
        for events, _ in stream.blocks(decode):
            for event in events:
                if event.dur is None or not (kind := _kind(event.cat or "", event.name)):
                    continue
                start = nanoseconds(event.ts)
                end = start + nanoseconds(event.dur)
                if kind == "call":
                    arguments = mapping(msgspec.json.decode(event.args))
                    size = count(arguments.get("count")), label(arguments.get("data_type"))
                    calls.append(HcclCall(event.name, start, end, None, None, *size))
                else:
                    kept = recording.host if kind == "host" else recording.computing
                    kept.add(event.name, start, end)
    recording.notes += [f"trace_view.json: {note}" for note in sorted(+stream.notes)]


@lru_cache(maxsize=1 << 14)
def _kind(category: str, name: str) -> str | None:
    if category in ("cpu_op", "user_annotation") or STEP_NAME.match(name):
        return "host" if says_what_the_host_does(name) else None
    if category:
        return None
    # The CANN layer has the launches, as HCCL@hcom_allReduce_.
    is_call = CALL_NAME.search(name) and "@" not in name
    return "call" if is_call else "computing" if name == "Computing" else None


def says_what_the_host_does(name: str) -> bool:
    return Role.ANNOTATION <= role_of("cpu_op", name) <= Role.STEP


def _entries(path: str, shape: Any) -> Iterator[tuple[str, str, str, Any]]:
    """Both communication files go by step, then by `p2p` or `collective`, then by name@group."""
    for step, kinds in _decode(path, dict[str, dict[str, dict[str, shape]]]).items():
        for entries in kinds.values():
            for key, entry in entries.items():
                name, _, group = key.partition("@")
                yield step, name, group, entry


def _decode(path: str, shape: Any) -> Any:
    text = bytearray()
    for chunk in read_text(path, Counter()):
        text += chunk
        if len(text) > LARGEST_JSON_BYTES:
            raise InputError(f"{path}: larger than the limit of {LARGEST_JSON_BYTES >> 30} GiB")
    try:
        return msgspec.json.decode(text, type=shape, strict=False)
    except DECODE_ERRORS as error:
        raise ValueError(error) from None


def _rows(path: str, columns: tuple[str, ...], *step_columns: str) -> Iterator[tuple[str, ...]]:
    """The cells of `columns`, and then the step's, which is empty if the file has none."""
    chunks = ChunkFile(read_text(path, Counter()))
    with io.TextIOWrapper(io.BufferedReader(chunks), "utf-8", "replace", newline="") as file:
        rows = (row for row in csv.reader(file) if "".join(row).strip())
        header = [name.strip() for name in next(rows, [])]
        if missing := [name for name in columns if name not in header]:
            raise ValueError(f"its first line has no column {missing[0]!r}")
        step = next((header.index(name) for name in step_columns if name in header), -1)
        cells = itemgetter(*map(header.index, columns), step)
        for number, row in enumerate(rows, 2):
            if len(row) != len(header):
                raise ValueError(f"row {number} has {len(row)} cells, not {len(header)}")
            yield cells([*row, ""])
