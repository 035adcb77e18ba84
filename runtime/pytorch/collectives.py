"""The collective that this rank waits in, read from a thread while the training thread blocks."""

import dis
import os
import re
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from types import FrameType
from typing import Any

from ...formats.stall_report import Collective
from ..ranks.backend import UNNAMED, Collectives
from .flight_recorder import GLOO, NCCL, Entry, Pending, pending_collectives, recorded_entries

_C10D_FILE = os.path.join("torch", "distributed", "distributed_c10d.py")
_TORCH_FOLDER = f"{os.sep}torch{os.sep}"
_COMMUNICATING_CODE = re.compile(
    r"[/\\]torch[/\\](distributed|autograd|nn.parallel|futures|_ops|_tensor)"
)
_POINT_TO_POINT = ("send", "recv")


def glance(dist: Any, frames: list[FrameType]) -> Collectives:
    """From the training thread's frames, innermost first, and counters. It makes no full dump."""
    call, counted = _blocking_call(frames), pending_collectives()
    blocks_host = call is not None or _is_at_a_wait(frames)
    # Where a wait blocks the host, the counters alone can be wrong, so the stack must agree.
    host_runs_on = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") != "1"
    pending = [
        each for each in counted or () if blocks_host or (each.recorder == NCCL and host_runs_on)
    ]
    number = None if counted is not None else _issued_in(dist.group.WORLD)
    if call is None and not pending:
        return Collectives(Collective(UNNAMED, number, finished=True), counted is not None)
    operation = call.f_code.co_name if call else UNNAMED
    groups = _groups_of(dist, call, pending)
    timeout = min(filter(None, map(_timeout_of, groups)), default=None)
    last = Collective(operation, pending[0].enqueued if pending else number)
    return Collectives(last, timeout=timeout, blocks_host=blocks_host)


def examine(seen: Collectives) -> Collectives:
    """Add what a full dump tells. That holds the GIL for tens of ms, and can hang in the driver."""
    if seen.last is None or not (entries := recorded_entries(NCCL, GLOO)):
        return seen
    if seen.waiting and seen.last.operation in _POINT_TO_POINT:
        return replace(seen, last=Collective(seen.last.operation))  # Gloo records none of these.
    if pending := next((entry for entry in entries if not entry.retired), None):
        return replace(seen, last=_from_entry(pending, entries))
    if seen.waiting and seen.last.operation != UNNAMED:
        return replace(seen, last=Collective(seen.last.operation))  # It waits on the store.
    return replace(seen, last=_from_entry(entries[-1], []))


def _from_entry(entry: Entry, history: list[Entry]) -> Collective:
    group = entry.process_group[0]
    earlier = (each.retired and _likeness(each) == _likeness(entry) for each in history)
    return Collective(
        operation=re.sub(r"^\w+:_?", "", entry.profiling_name) or UNNAMED,
        number=entry.collective_seq_id,
        group=group,
        group_size=_group_size(group),
        sizes=entry.input_sizes[:4],
        finished=entry.retired,
        seen_before=None if entry.retired else any(earlier),
    )


def _likeness(entry: Entry) -> object:
    return entry.profiling_name, entry.process_group, entry.input_sizes


def _blocking_call(frames: list[FrameType]) -> FrameType | None:
    """The innermost function of torch.distributed, if only torch's frames follow it."""
    for frame in frames:
        if frame.f_code.co_filename.endswith(_C10D_FILE):
            return frame
        if _TORCH_FOLDER not in frame.f_code.co_filename:
            break
    return None


def _is_at_a_wait(frames: list[FrameType]) -> bool:
    """Whether the innermost frame is torch's own, or its line calls something like `work.wait`."""
    if not frames:
        return False
    code, line = frames[0].f_code, frames[0].f_lineno
    if _COMMUNICATING_CODE.search(code.co_filename):
        return True
    offsets = {at for start, end, on in code.co_lines() if on == line for at in range(start, end)}
    return code.co_filename != threading.__file__ and any(
        each.offset in offsets and each.opcode in dis.hasname and "wait" in each.argval
        for each in dis.get_instructions(code)
    )


def _groups_of(dist: Any, call: FrameType | None, pending: list[Pending]) -> list[Any]:
    """The status names no group, but its number is that group's count of calls."""
    named = call.f_locals.get("group") if call else None
    if isinstance(named, dist.ProcessGroup):
        return [named]
    numbers = {each.enqueued for each in pending}
    known = list(getattr(getattr(dist.distributed_c10d, "_world", None), "pg_map", ()))
    return [group for group in known if _issued_in(group) in numbers] or [dist.group.WORLD]


def _timeout_of(group: Any) -> float | None:
    for device in group._device_types:
        with suppress(AttributeError, RuntimeError):
            return float(group._get_backend(device).options._timeout.total_seconds())
    return None


def _issued_in(group: Any) -> int | None:
    with suppress(AttributeError, RuntimeError):  # Not every backend counts.
        return int(group._get_sequence_number_for_group())
    return None


def _group_size(name: str) -> int | None:
    with suppress(AttributeError, RuntimeError, TypeError):
        c10d = sys.modules["torch.distributed"].distributed_c10d
        return int(c10d._resolve_process_group(name).size())
    return None
