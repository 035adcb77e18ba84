"""The collective that this rank waits in, read from a thread while the training thread blocks."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..flight_recorder import GLOO, NCCL, Entry, recorded_entries
from ..log import warn_once
from .report import Collective, Frame

UNNAMED = "collective"

_C10D_FILE = os.path.join("torch", "distributed", "distributed_c10d.py")
_TORCH_FOLDER = f"{os.sep}torch{os.sep}"
_POINT_TO_POINT = ("send", "recv")


@dataclass(frozen=True)
class Collectives:
    """`certain` is false without a flight recorder: the rank may then be waiting unseen."""

    last: Collective | None = None
    certain: bool = True

    @property
    def waiting(self) -> bool:
        return self.last is not None and not self.last.finished


def read_collectives(stack: Sequence[Frame]) -> Collectives:
    """`stack` is the training thread's. This holds the GIL for tens of milliseconds."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (dist.is_available() and dist.is_initialized()):
        return Collectives()
    entries = recorded_entries(NCCL, GLOO)
    pending = next((entry for entry in entries if not entry.retired), None)
    called = _blocking_call(stack)
    if pending and called not in _POINT_TO_POINT:
        return Collectives(_from_entry(pending, entries, dist))
    if entries:
        # The recorder misses gloo's send and recv, and calls that wait on the store.
        return Collectives(Collective(called) if called else _from_entry(entries[-1], [], dist))
    number = _issued_in_default_group(dist)
    return Collectives(Collective(called or UNNAMED, number, finished=not called), bool(called))


def _from_entry(entry: Entry, history: list[Entry], dist: Any) -> Collective:
    group = entry.process_group[0]
    earlier = (each.retired and _likeness(each) == _likeness(entry) for each in history)
    return Collective(
        operation=re.sub(r"^\w+:_?", "", entry.profiling_name) or UNNAMED,
        number=entry.collective_seq_id,
        group=group,
        group_size=_group_size(dist, group),
        sizes=entry.input_sizes[:4],
        finished=entry.retired,
        seen_before=None if entry.retired else any(earlier),
    )


def _likeness(entry: Entry) -> object:
    return entry.profiling_name, entry.process_group, entry.input_sizes


def _blocking_call(stack: Sequence[Frame]) -> str | None:
    """The innermost function of torch.distributed, if only torch's frames follow it."""
    for frame in reversed(stack):
        if frame.file.endswith(_C10D_FILE):
            return frame.function
        if _TORCH_FOLDER not in frame.file:
            break
    return None


def _issued_in_default_group(dist: Any) -> int | None:
    try:
        return int(dist.group.WORLD._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        warn_once("this backend does not count its collectives; stalls are judged by stacks")
        return None


def _group_size(dist: Any, name: str) -> int | None:
    try:
        return int(dist.distributed_c10d._resolve_process_group(name).size())
    except (AttributeError, RuntimeError, TypeError):
        return None
