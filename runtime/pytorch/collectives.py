"""The call that this rank waits in, read from a thread while the training thread blocks."""

import dis
import os
import re
import sys
import threading
from contextlib import suppress
from types import FrameType
from typing import Any

from ...analysis.hangs.calls import SOME_MESSAGE, UNNAMED, Calendar, CommCall, as_members
from ...analysis.hangs.dumps import RecordedCalls
from ...analysis.hangs.lines import OWN_FOLDERS
from ...formats.stall_report import Collective
from ..ranks.backend import Collectives
from . import flight_recorder
from .flight_recorder import GLOO, NCCL, Pending, pending_collectives, process_groups

_C10D_FILE = os.path.join("torch", "distributed", "distributed_c10d.py")
_TORCH_FOLDER = f"{os.sep}torch{os.sep}"
_STANDARD_FOLDER = os.path.dirname(threading.__file__)
_MAY_BLOCK = re.compile(
    r"[/\\]torch[/\\](distributed|autograd|nn.parallel|futures|_ops|_tensor|cuda|accelerator)"
)


def glance(frames: list[FrameType]) -> Collectives:
    """From the training thread's frames, innermost first, and counters. It makes no full dump."""
    frames = [frame for frame in frames if not frame.f_code.co_filename.startswith(OWN_FOLDERS)]
    frame, counted = _blocking_call(frames), pending_collectives()
    is_at_a_wait = frame is None and bool(frames) and _calls_wait(frames[0])
    is_in_torch = bool(frames and _MAY_BLOCK.search(frames[0].f_code.co_filename))
    blocks_host = frame is not None or is_at_a_wait or is_in_torch
    # Where a wait blocks the host, the counters alone can be wrong, so the stack must agree.
    host_runs_on = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") != "1"
    pending = [
        each for each in counted or () if blocks_host or (each.recorder == NCCL and host_runs_on)
    ]
    call = _call_in(frame) if frame else CommCall(SOME_MESSAGE) if is_at_a_wait else None
    is_on_cpu = flight_recorder.backends_in_use() <= {GLOO}
    if call is None and not pending and not (is_on_cpu and counted is None and is_in_torch):
        # A GPU's host can block in any line, behind a CUDA graph or with the recorder off.
        return Collectives(Collective(UNNAMED, finished=True), certain=is_on_cpu)
    timeout = min(filter(None, map(_timeout_of, _groups_of(frame, pending))), default=None)
    number = pending[0].enqueued if pending else _issued_so_far()
    last = Collective(call.operation if call else UNNAMED, number)
    return Collectives(last, timeout=timeout, blocks_host=blocks_host, on_stack=call)


def recorded_calls(thread: str | None, calendar: Calendar) -> RecordedCalls | None:
    """None if nothing is recorded. A full dump holds the GIL, and can hang in the driver."""
    if not (groups := process_groups()):
        return None
    ranks_in = sys.modules["torch.distributed"].get_process_group_ranks
    members = {group.group_name: as_members(ranks_in(group)) for group in groups}
    recorded = RecordedCalls(flight_recorder.dumps(), members, thread, calendar)
    return recorded if recorded.entries else None


def _blocking_call(frames: list[FrameType]) -> FrameType | None:
    """The innermost public function of torch.distributed, if only torch's frames follow it."""
    for frame in frames:
        code = frame.f_code
        if code.co_filename.endswith(_C10D_FILE) and not code.co_name.startswith("_"):
            return frame
        if _TORCH_FOLDER not in code.co_filename:
            break
    return None


def _call_in(frame: FrameType) -> CommCall:
    """Gloo records no send or recv, but their arguments say the same."""
    operation, given = frame.f_code.co_name, frame.f_locals
    if operation not in ("send", "recv"):
        return CommCall(operation)
    dist, end = sys.modules["torch.distributed"], "dst" if operation == "send" else "src"
    group, peer = given.get("group") or dist.group.WORLD, given.get(end)
    if peer is None and (place := given.get(f"group_{end}")) is not None:
        peer = dist.get_global_rank(group, place)
    return CommCall(operation, GLOO, group.group_name, peer=peer)


def _calls_wait(frame: FrameType) -> bool:
    """Whether its line calls a native method `wait`, as that of a send's or a recv's handle is."""
    code, line = frame.f_code, frame.f_lineno
    if os.path.dirname(code.co_filename) == _STANDARD_FOLDER:
        return False
    offsets = {at for start, end, on in code.co_lines() if on == line for at in range(start, end)}
    return any(
        each.offset in offsets and each.opcode in dis.hasname and each.argval == "wait"
        for each in dis.get_instructions(code)
    )


def _groups_of(call: FrameType | None, pending: list[Pending]) -> list[Any]:
    """The status names no group, but its number is that group's count of calls."""
    groups, named = process_groups(), call.f_locals.get("group") if call else None
    numbers = {each.enqueued for each in pending}
    found = [g for g in groups if g is named] or [g for g in groups if _issued_in(g) in numbers]
    return found or groups[:1]


def _timeout_of(group: Any) -> float | None:
    for device in group._device_types:
        with suppress(AttributeError, RuntimeError):
            return float(group._get_backend(device).options._timeout.total_seconds())
    return None


def _issued_so_far() -> int | None:
    """It tells one wait from the next where no recorder does."""
    return sum(filter(None, map(_issued_in, process_groups()))) or None


def _issued_in(group: Any) -> int | None:
    with suppress(AttributeError, RuntimeError):  # Not every backend counts.
        return int(group._get_sequence_number_for_group())
    return None
