"""Makes the file that torch exported into ours: valid JSON, with our metadata, compressed."""

import json
import math
import re
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from isal import igzip

from ...analysis.readers.kineto.names import AFTER_LAST_STEP, LEFT_OUT
from ...analysis.readers.kineto.repair import (
    BeyondRepairError,
    IncompleteError,
    Repair,
    TooDeepError,
    is_json,
)
from ...analysis.readers.reader import summarize
from ...formats.trace import TraceMetadata
from .pairing import GlooCalls, GlooEvent, label_events

_BLOCK_BYTES = 4 << 20
_EVENT_START = b"\n  {\n"
_AFTER_LAST_STEP = f'"{AFTER_LAST_STEP}"'.encode()
_BASE_TIME = re.compile(rb'"baseTimeNanoseconds": (\d+)')
_GLOO_EVENT = re.compile(
    rb'"cat": "user_annotation",\s*"name": "(gloo:\w+)",\s*"pid": \d+,\s*"tid": (\d+),'
    rb'\s*"ts": ([\d.]+),[^{]*(\{[^}]*\})'
)
_OPERATOR_SHAPES = re.compile(
    rb'("name": "aten::[^{]*\{\s*[^\n\[]*)"Concrete Inputs": [^\n]*("Ev Idx")'
)
_GAP = re.compile(
    rb'"user_annotation",\s*"name": "(?:%b|%b)",[^{]*"ts": ([\d.]+),\s*"dur": ([\d.]+)'
    % (LEFT_OUT.encode(), AFTER_LAST_STEP.encode())
)
# What torch goes on recording while operators are left out.
_UNPAUSED = re.compile(
    rb'"cat": "(?:cuda_runtime|cuda_driver|python_function|cpu_instant_event)",'
    rb'.*?"ts": ([\d.]+)(?:,\s*"dur": ([\d.]+))?',
    re.DOTALL,
)
_LAUNCH_ID = re.compile(rb'"correlation": (\d+)|"id": (\d+),(?=[^{]*"cat": "ac2g")')


def finish_trace(
    source: str,
    target: str,
    metadata: TraceMetadata,
    calls: GlooCalls,
    unfinished_step: int | None,
    operator_shapes: bool,
) -> None:
    """Write `target` from `source`, a block at a time."""
    events, last_block, names_rank = [], b"", False
    base_ns = 0
    gaps: list[tuple[float, float]] = []
    for block in _blocks(source):
        if base := _BASE_TIME.search(block):
            base_ns = int(base[1])
        names_rank = names_rank or b'"distributedInfo"' in block
        events += [_event(found, base_ns) for found in _GLOO_EVENT.finditer(block)]
        gaps += [(float(ts), float(ts) + float(dur)) for ts, dur in _GAP.findall(block)]
        last_block = block
    if b'"traceName"' not in last_block or not last_block.rstrip().endswith(b"}"):
        raise OSError(f"{source} is cut off; is that disk full?")

    head: dict[str, Any] = {}
    if not names_rank:  # HolisticTraceAnalysis finds the rank in the first line that names one.
        head["distributedInfo"] = {"rank": metadata.rank, "world_size": metadata.world_size}
    head["stepwatch"] = msgspec.structs.replace(metadata, collectives=label_events(events, calls))
    opening = json.dumps(msgspec.to_builtins(head)).encode()[:-1] + b",\n"
    with igzip.open(target, "wb", compresslevel=2) as file:  # type: ignore[no-untyped-call]
        for index, block in enumerate(_without(sorted(gaps), source) if gaps else _blocks(source)):
            if not operator_shapes:
                block = _OPERATOR_SHAPES.sub(rb"\1\2", block)
            if unfinished_step is not None:
                block = block.replace(b'"ProfilerStep#%d"' % unfinished_step, _AFTER_LAST_STEP)
            block = _repaired(block)
            file.write(block.replace(b"{", opening, 1).lstrip() if index == 0 else block)


def packed_summary(path: str, final_location: str) -> bytes:
    summary = summarize(path)
    summary.path = final_location
    return zlib.compress(summary.to_bytes(), 1)


def _blocks(path: str) -> Iterator[bytes]:
    """Pieces of the file that hold whole events."""
    rest = b""
    with open(path, "rb") as file:
        while more := file.read(_BLOCK_BYTES):
            rest += more
            cut = rest.rfind(_EVENT_START)
            if cut > 0:
                yield rest[:cut]
                rest = rest[cut:]
    yield rest


def _without(gaps: list[tuple[float, float]], path: str) -> Iterator[bytes]:
    """The file's blocks without the host's events in `gaps`, and the kernels that they launched."""

    def is_in_gap(event: bytes) -> bool:
        if not (found := _UNPAUSED.search(event)):
            return False
        start = float(found[1])
        index = bisect_right(gaps, (start, math.inf))
        return index > 0 and start + float(found[2] or 0) <= gaps[index - 1][1]

    def launch(event: bytes) -> bytes | None:
        found = _LAUNCH_ID.search(event)
        return (found[1] or found[2]) if found else None

    events = (event for block in _blocks(path) for event in block.split(_EVENT_START))
    launches = {launch(event) for event in events if is_in_gap(event)} - {None}
    for block in _blocks(path):
        parts = block.split(_EVENT_START)
        yield _EVENT_START.join(e for e in parts if not (is_in_gap(e) or launch(e) in launches))


def _event(found: re.Match[bytes], base_ns: int) -> GlooEvent:
    name, thread, micros, arguments = found.groups()
    details = msgspec.json.decode(arguments)
    sizes = details.get("Input Dims")
    elements = None if sizes is None else sum(map(_elements, sizes))
    time_ns = base_ns + round(float(micros) * 1000)
    return GlooEvent(details.get("External id", -1), int(thread), name.decode(), elements, time_ns)


def _elements(shape: list[Any]) -> int:
    is_list_of_shapes = bool(shape) and isinstance(shape[0], list)
    return sum(map(_elements, shape)) if is_list_of_shapes else int(math.prod(shape))


def _repaired(block: bytes) -> bytes:
    """torch writes names as they are, so a quote or a backslash would spoil the whole file."""
    before, *events = block.split(_EVENT_START)
    return _EVENT_START.join([before, *map(_repaired_event, events)])


def _repaired_event(rest: bytes) -> bytes:
    """`rest` follows an event's opening brace, up to the next event or the end of the file."""
    event = b"{" + rest
    if event.isascii() and is_json(event.removesuffix(b",")):
        return rest
    repair = Repair(event)
    with suppress(BeyondRepairError, IncompleteError, TooDeepError):  # The reader reports these.
        mended = repair.value()
        if repair.repairs:
            return mended[1:] + event[repair.position :]
    return rest
